"""Members' probabilities, always of shape (examples, members, classes)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from snapens.errors import SnapensError

FLOOR = 1e-5  # the lower bound inside every logarithm, so that one member's exact zero cannot veto a class
SUM_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class Predictions:
    probs: np.ndarray  # (examples, members, classes)
    labels: np.ndarray  # (examples,) class indices


def compute_floored_log(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, FLOOR))


def softmax(logits: np.ndarray) -> np.ndarray:
    probs = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.result_type(logits, np.float32))
    np.exp(probs, out=probs)
    probs /= probs.sum(axis=-1, keepdims=True)
    return probs


def select_true_class(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Remove the class axis by selecting each example's true class."""
    return probs[np.arange(len(labels)), ..., labels]


def validate_probs(values: Any, tolerance: float = SUM_TOLERANCE) -> np.ndarray:
    """Return a float array of shape (examples, members, classes). A list of DataFrames is matched by name."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "columns"):
        if any(
            set(member.columns) != set(values[0].columns) or not member.index.equals(values[0].index)
            for member in values
        ):
            raise SnapensError("The members' DataFrames must have the same columns and the same index.")
        values = [member[sorted(values[0].columns)].to_numpy() for member in values]
    if isinstance(values, list | tuple) and values and isinstance(values[0], np.ndarray):
        values = np.stack(values, axis=1)
    probs = np.asarray(values)
    if probs.ndim != 3 or not probs.size or probs.shape[2] < 2 or probs.dtype.kind not in "fiub":
        raise SnapensError(
            f"Probabilities must be numbers of shape (examples, members, classes), not {probs.dtype} of shape "
            f"{probs.shape}. Join members with np.stack(members, axis=1)."
        )
    probs = probs.astype(np.result_type(probs, np.float32), copy=False)
    sums = probs.reshape(-1, probs.shape[2]) @ np.ones(probs.shape[2], probs.dtype)
    if not np.isfinite(sums).all():
        raise SnapensError("The probabilities hold NaN or infinite values.")
    if probs.min() < 0 or np.abs(sums - 1).max() > tolerance:
        raise SnapensError(
            f"These are not probabilities: the minimum is {probs.min():.3g}, and their sums over the classes run from "
            f"{sums.min():.3g} to {sums.max():.3g}. If they are logits, apply softmax first; "
            "if the classes are not the last axis, arrange them as (examples, members, classes)."
        )
    return probs


def quantize_logits(logits: np.ndarray) -> np.ndarray:
    """Return round(255 · √(g / G)) as uint8: g is the gap to the row's maximum, capped at G = -ln(FLOOR)."""
    gaps = np.minimum(logits.max(axis=-1, keepdims=True) - logits, -np.log(FLOOR))
    return np.round(255 * np.sqrt(gaps / -np.log(FLOOR))).astype(np.uint8)


def dequantize_logits(codes: np.ndarray) -> np.ndarray:
    return (np.log(FLOOR) * (np.arange(256) / 255) ** 2).astype(np.float32)[codes]
