"""Validated examples, with a canonical order that does not depend on how a file lists them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from snapens.errors import SnapensError
from snapens.labels import encode_labels

MIN_SCORED = 10  # five folds of two examples


@dataclass(frozen=True, eq=False)
class Split:
    """Examples in the order of the source data, which is that of `run.probs` and `run.labels`."""

    x: np.ndarray
    y: np.ndarray  # class indices
    rows: np.ndarray  # each example's row in the source
    order: np.ndarray  # the indices that sort the examples by hash: the order of `Run.split`, batches and folds

    def __len__(self) -> int:
        return len(self.y)

    def select_ranks(self, ranks: slice) -> "Split":
        """Return the examples in a range of the hash order."""
        indices = np.sort(self.order[ranks])
        return Split(self.x[indices], self.y[indices], self.rows[indices], np.searchsorted(indices, self.order[ranks]))


class PixelStatistics(tuple[np.ndarray, np.ndarray]):
    """(mean, std) per channel. With `order`, the training split's, whitening samples the same images of any copy."""

    order: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    splits: Mapping[str, Split]
    classes: np.ndarray
    fingerprint: str
    intensity_range: tuple[float, float] | None = None

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @cached_property
    def pixel_statistics(self) -> PixelStatistics:
        x = self.train.x
        parts = (part.reshape(len(part), -1).astype(np.float64) for part in np.array_split(x, len(x) // 256 + 1))
        sums = sum(np.array([part.sum(axis=0), np.einsum("ij,ij->j", part, part)]) for part in parts)
        mean, square = np.reshape(sums, (2, -1, x.shape[-1])).mean(axis=1) / len(x)
        std = np.sqrt(np.maximum(square - mean**2, 0))
        statistics = PixelStatistics((mean, np.where(std > 0, std, 1)))
        statistics.order = self.train.order
        return statistics

    def hold_out(self, count: int) -> "Dataset":
        if not count:
            return self
        max_count = len(self.train) - 2
        if not MIN_SCORED <= count <= max_count:
            raise SnapensError(f"holdout must be 0, or from {MIN_SCORED} to {max_count} for this data; got {count}.")
        parts = {"train": slice(count, None), "holdout": slice(count)}
        return replace(self, splits={**self.splits, **{name: self.train.select_ranks(parts[name]) for name in parts}})

    def describe_data(self) -> dict[str, Any]:
        return {
            "fingerprint": self.fingerprint,
            "sizes": {name: len(split) for name, split in self.splits.items()},
            "classes": self.classes.tolist(),
            "input_shape": list(self.input_shape),
            "raw_pixels": self.intensity_range is not None or holds_raw_pixels(self.train.x),
            "intensity_range": self.intensity_range,
        }


def holds_raw_pixels(x: np.ndarray) -> bool:
    """Whether `x` is a batch of grey or RGB images on the 0-255 scale."""
    is_image = x.ndim in (3, 4) and x.shape[3:] in ((), (1,), (3,)) and x.dtype.kind in "uif"
    return bool(is_image and (x.dtype == np.uint8 or (x.min() >= 0 and 128 < x.max() <= 255)))


def validate_inputs(values: ArrayLike, name: str) -> np.ndarray:
    """Return a non-empty array of integers or finite float32 values."""
    x = np.asarray(values)
    if x.dtype.kind not in "iub":
        try:
            x = x.astype(np.float32, copy=False)
        except (TypeError, ValueError) as error:
            raise SnapensError(f"The {name} must be an array of numbers ({error}).") from error
    if not x.ndim or not x.size:
        raise SnapensError(f"The {name} hold no examples.")
    if not np.isfinite([x.min(), x.max()]).all():
        row = np.argmin(np.isfinite(x).reshape(len(x), -1).all(axis=1))
        raise SnapensError(f"The {name} hold NaN or infinite values, first in row {row}.")
    return x


def hash_examples(arrays: Sequence[np.ndarray], y: np.ndarray) -> np.ndarray:
    """Return the SHA-256 of each example's inputs and label."""

    def encode_rows(array: np.ndarray) -> Any:
        return (
            (repr(row).encode() for row in array.tolist())
            if array.dtype.kind in "OU"
            else map(np.ndarray.tobytes, array.reshape(len(array), -1))
        )

    labels = map(b"%d".__mod__, y.tolist()) if y.ndim == 1 and y.dtype.kind == "i" else encode_rows(y)
    rows = zip(*map(encode_rows, arrays), labels, strict=True)
    return np.array([hashlib.sha256(b"".join(row)).digest() for row in rows], dtype="S32")


def fingerprint_splits(
    splits: Mapping[str, tuple[Sequence[np.ndarray], np.ndarray]], classes: np.ndarray, hash_class_names: bool
) -> tuple[str, dict[str, np.ndarray]]:
    """Return the fingerprint of (input arrays, labels) splits, and each split's hash order."""
    digest, orders = hashlib.sha256(), {}
    for name, (arrays, y) in splits.items():
        if len(arrays[0]) != len(y):
            raise SnapensError(f"There are {len(arrays[0])} {name} inputs but {len(y)} {name} labels.")
        hashes = hash_examples(arrays, y)
        orders[name] = np.argsort(hashes, kind="stable")
        digest.update(
            f"{name} {arrays[0].shape} {arrays[0].dtype} {len(classes)}".encode() + hashes[orders[name]].tobytes()
        )
    if hash_class_names:
        digest = hashlib.sha256(f"{digest.hexdigest()} {classes.tolist()}".encode())
    return digest.hexdigest(), orders


def validate_class_count(classes: np.ndarray) -> None:
    if len(classes) < 2:
        raise SnapensError(f"A classifier needs at least two classes, but the data has only {classes.tolist()}.")


def make_dataset(
    splits: Mapping[str, tuple[ArrayLike, ArrayLike]], classes: np.ndarray, hash_class_names: bool
) -> Dataset:
    validate_class_count(classes)
    x = {name: validate_inputs(inputs, f"{name} inputs") for name, (inputs, _) in splits.items()}
    y = {name: encode_labels(labels, classes, f"{name} labels") for name, (_, labels) in splits.items()}
    for name in x:
        if x[name].shape[1:] != x["train"].shape[1:]:
            raise SnapensError(f"{name} inputs have shape {x[name].shape[1:]}, train inputs {x['train'].shape[1:]}.")
    fingerprint, orders = fingerprint_splits({name: ([x[name]], y[name]) for name in x}, classes, hash_class_names)
    return Dataset(
        {name: Split(x[name], y[name], np.arange(len(y[name])), orders[name]) for name in x}, classes, fingerprint
    )
