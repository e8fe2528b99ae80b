"""Image datasets by name or by path."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snapens.datasets import cifar, directories
from snapens.datasets.dataset import MIN_SCORED, Dataset, hash_examples, make_dataset
from snapens.errors import SnapensError
from snapens.files import read_arrays, translate_read_errors, validate_memory
from snapens.labels import find_classes, flatten_labels
from snapens.settings import NAMED_DATASETS, validate_builtin_name

__all__ = ["Dataset", "load_dataset"]

ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
MAX_SCALE_RATIO = 10
MAX_REPEATED_FRACTION = 0.5


def load_dataset(source: str, holdout: int = 0, image_size: int = 32) -> Dataset:
    """Load a dataset with `train` and `test` splits.

    Args:
        source: "digits", "cifar10", "cifar100", the path of an .npz file, or that of an image directory.
        holdout: The number of training examples that are moved to a `holdout` split.
        image_size: The height and width to which a directory's images are resized.
    """
    if source in NAMED_DATASETS:
        validate_builtin_name(source)
    if source == "digits":
        data = _make_image_dataset(_load_digits(), is_builtin=True)
    elif source in cifar.RELEASES:
        path = cifar.find_local_copy(source) or cifar.download_release(source)
        arrays = _read_npz(path) if path.suffix == ".npz" else cifar.read_official(path, source)
        data = _make_image_dataset(arrays, is_builtin=True)
    else:
        path = Path(source).expanduser()
        data = _make_image_dataset(directories.read_directory(path, image_size) if path.is_dir() else _read_npz(path))
        _validate_test_split(data)
    return data.hold_out(holdout)


def _load_digits() -> dict[str, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = np.round(digits.images * (255 / 16)).astype(np.uint8), digits.target
    # The file groups digits by writer, so most test digits come from writers outside the training set.
    return dict(zip(ARRAY_NAMES, (x[:1297], y[:1297], x[1297:], y[1297:]), strict=True))


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    hint = f"A dataset file is an .npz with {', '.join(ARRAY_NAMES)}."
    with translate_read_errors(path, hint), zipfile.ZipFile(path) as archive:
        validate_memory(sum(entry.file_size for entry in archive.infolist()), path, "Use fewer or smaller images.")
    arrays = {name.lower(): array for name, array in read_arrays(path, hint).items()}
    if missing := [name for name in ARRAY_NAMES if name not in arrays]:
        raise SnapensError(f"{path} lacks {', '.join(missing)}; it has {', '.join(arrays) or 'nothing'}. {hint}")
    return arrays


def _make_image_dataset(arrays: dict[str, Any], is_builtin: bool = False) -> Dataset:
    """Class names are hashed for user data only, since copies of CIFAR spell them differently."""
    names = arrays.get("class_names")
    classes = find_classes(arrays["y_train"]) if names is None else flatten_labels(names, "class_names")
    splits = {}
    for name in ("train", "test"):
        labels = flatten_labels(arrays[f"y_{name}"], f"{name} labels")
        if names is not None and labels.dtype.kind != "U" and set(labels.tolist()) <= set(range(len(classes))):
            labels = classes[labels.astype(int)]
        splits[name] = (_validate_images(arrays[f"x_{name}"], name), labels)
    data = make_dataset(splits, classes, hash_class_names=not is_builtin)
    if len(data.splits["test"]) < MIN_SCORED:
        raise SnapensError(f"There are {len(data.splits['test'])} test images, and scoring needs {MIN_SCORED}.")
    intensity_range = arrays.get("intensity_range")
    return replace(data, intensity_range=None if intensity_range is None else tuple(intensity_range))


def _validate_images(x: np.ndarray, split: str) -> np.ndarray:
    images = x[..., None] if x.ndim == 3 else x
    if images.ndim != 4 or min(images.shape[1:3]) < 4:
        raise SnapensError(
            f"x_{split} must be (examples, height, width, channels) with height and width of at least 4; got shape "
            f"{x.shape}. Move channels to the last axis; for tabular data, use snapens.fit."
        )
    return images


def _validate_test_split(data: Dataset) -> None:
    train, test = data.train, data.splits["test"]
    ranges = [(float(split.x.min()), float(split.x.max())) for split in (train, test)]
    magnitudes = np.abs(ranges).max(axis=1)
    if magnitudes.max() > MAX_SCALE_RATIO * magnitudes.min():
        raise SnapensError(
            "The splits are on different scales: training values span [{:g}, {:g}], and test values [{:g}, {:g}]. "
            "Scale both alike.".format(*ranges[0], *ranges[1])
        )
    train_hashes, test_hashes = (np.unique(hash_examples([split.x], split.y)) for split in (train, test))
    repeated_count = int(np.isin(test_hashes, train_hashes).sum())
    # With fewer distinct images than scoring needs, repeats come from constant images, not from a copied split.
    if len(test_hashes) >= MIN_SCORED and repeated_count > MAX_REPEATED_FRACTION * len(test_hashes):
        raise SnapensError(
            f"The test split repeats the training split: {repeated_count} of its {len(test_hashes)} distinct images "
            "are training images, so its error would be too low. Remove them from one split."
        )
