"""Early exit: members run from the last to the first, until an example's prediction is settled (Wang et al. 2022)."""

from collections.abc import Callable

import numpy as np

from snapens.predictions import FLOOR, compute_floored_log, softmax

MAX_CHANGED_FRACTION = 0.001


def _list_stages(member_weights: np.ndarray) -> np.ndarray:
    """Return the member indices in the order of evaluation. Members with zero weight never run."""
    return np.flatnonzero(member_weights)[::-1] if member_weights.any() else np.array([len(member_weights) - 1])


def _compute_margins(scores: np.ndarray) -> np.ndarray:
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    return first - second


def _normalize_sums(sums: np.ndarray, member_weights: np.ndarray, member: int, space: str) -> np.ndarray:
    """Return the running ensemble's probabilities. Its weights are rescaled to the full ensemble's total."""
    scaled = sums * np.float32(member_weights.sum() / (member_weights[member:].sum() or 1))
    return softmax(scaled) if space == "log" else scaled


def run_early_exit(
    predict_member: Callable[[int, np.ndarray], np.ndarray],
    example_count: int,
    member_weights: np.ndarray,
    space: str,
    threshold: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (examples, classes) probabilities, and the number of members that ran on each example.

    `predict_member(member, indices)` returns one member's probabilities for those examples. An example exits once the
    top-two margin exceeds `threshold`, or once the remaining members cannot change its prediction.
    """
    active, member_counts = np.arange(example_count), np.zeros(example_count, int)
    max_term_range = -np.log(FLOOR) if space == "log" else 1
    sums: np.ndarray = np.zeros((example_count, 1), np.float32)
    for member in _list_stages(member_weights):
        probs = predict_member(member, active)
        sums = sums + np.float32(member_weights[member]) * (compute_floored_log(probs) if space == "log" else probs)
        running = _normalize_sums(sums, member_weights, member, space)
        if not member_counts.any():
            combined = np.empty_like(running)
        combined[active] = running
        member_counts[active] += 1
        is_open = _compute_margins(sums) <= max_term_range * member_weights[:member].sum()
        if threshold is not None:
            is_open &= _compute_margins(running) <= threshold
        active, sums = active[is_open], sums[is_open]
        if not len(active):
            break
    return combined, member_counts


def calibrate_threshold(probs: np.ndarray, member_weights: np.ndarray, space: str) -> float:
    """Return the lowest threshold at which at most 0.1% of the predictions differ from the full ensemble's.

    `probs` has the shape (examples, members, classes). No labels are needed.
    """
    sums, margins, predictions = np.float32(0), [], []
    for member in _list_stages(member_weights):
        terms = compute_floored_log(probs[:, member]) if space == "log" else probs[:, member]
        sums = sums + np.float32(member_weights[member]) * terms
        running = _normalize_sums(sums, member_weights, member, space)
        margins.append(_compute_margins(running))
        predictions.append(running.argmax(axis=1))
    # A stage is an example's exit for the thresholds from the largest earlier margin up to its own margin.
    stops = np.array(margins)
    starts = np.maximum.accumulate(np.vstack([np.zeros_like(stops[0]), stops[:-1]]))
    is_harmful = (np.array(predictions) != predictions[-1]) & (starts < stops)
    starts, stops = np.sort(starts[is_harmful]), np.sort(stops[is_harmful])
    candidates = np.append(np.float32(0), stops)
    changed_counts = np.searchsorted(starts, candidates, "right") - np.searchsorted(stops, candidates, "right")
    return float(candidates[np.argmax(changed_counts <= MAX_CHANGED_FRACTION * len(probs))])
