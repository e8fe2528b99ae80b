"""Metrics of predictions, and of the diversity of members."""

import numpy as np

from snapens.predictions import FLOOR, compute_floored_log, select_true_class, softmax

BINS = 15
MAX_INVERSE_TEMPERATURE = 20
_HALVES = ((np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2]))


def compute_reliability_bins(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """For each equal-width bin of confidence: its examples, their summed confidence, and its correct examples."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return np.array([np.bincount(bins, weights, BINS) for weights in (None, confidence, correct)])


def _apply_temperature(gaps: np.ndarray, inverse_temperature: float) -> tuple[np.ndarray, np.ndarray]:
    weights = gaps * gaps.dtype.type(inverse_temperature)
    return np.exp(weights, out=weights), weights @ np.ones(gaps.shape[1], gaps.dtype)


def _fit_inverse_temperature(gaps: np.ndarray, true_gaps: np.ndarray, start: float) -> float:
    """1 / temperature, by Newton's method: the loss is convex in it."""
    inverse_temperature = start
    for _ in range(20):
        weights, totals = _apply_temperature(gaps, inverse_temperature)
        weights *= gaps
        mean, square = weights.sum(axis=1) / totals, np.einsum("ij,ij->i", weights, gaps) / totals
        step = (mean - true_gaps).mean() / max((square - mean**2).mean(), 1e-12)
        previous = inverse_temperature
        inverse_temperature = float(
            np.clip(
                inverse_temperature - step,
                inverse_temperature / 2,
                min(inverse_temperature * 1.5, MAX_INVERSE_TEMPERATURE),
            )
        )
        if abs(inverse_temperature - previous) < 0.01 * previous:
            break
    return inverse_temperature


def compute_calibrated_log_loss(probs: np.ndarray, labels: np.ndarray) -> float:
    """Each half of the examples is scored at the temperature fitted on the other (Ashukha et al. 2020)."""
    gaps = compute_floored_log(probs)
    gaps -= gaps.max(axis=1, keepdims=True)
    true_gaps = select_true_class(gaps, labels)
    total = 0.0
    for fit_half, evaluation_half in _HALVES:
        inverse_temperature = _fit_inverse_temperature(gaps[fit_half], true_gaps[fit_half], 1.0)
        losses = (
            np.log(_apply_temperature(gaps[evaluation_half], inverse_temperature)[1])
            - inverse_temperature * true_gaps[evaluation_half]
        )
        total += np.minimum(losses, -np.log(FLOOR)).sum(dtype=float)
    return total / len(labels)


def compute_metrics(probs: np.ndarray, labels: np.ndarray) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
    """The metrics of (examples, classes) probabilities, which examples are correct, and the reliability bins."""
    predicted = probs.argmax(axis=1)
    correct, likelihood = predicted == labels, select_true_class(probs, labels).astype(float)
    bins = compute_reliability_bins(select_true_class(probs, predicted), correct)
    metrics = {
        "error": 100 * float((~correct).mean()),
        "log_loss": float(-compute_floored_log(likelihood).mean()),
        "calibrated_log_loss": compute_calibrated_log_loss(probs, labels) if len(labels) > 1 else np.nan,
        "brier": float((np.einsum("ij,ij->i", probs, probs) - 2 * likelihood + 1).mean()),
        "calibration_error": 100 * float(np.abs(bins[1] - bins[2]).sum()) / len(labels),
    }
    if probs.shape[1] == 2 and 0 < labels.sum() < len(labels):
        from sklearn.metrics import roc_auc_score  # takes a second to import

        metrics["roc_auc"] = float(roc_auc_score(labels, probs[:, 1]))
    return metrics, correct, bins


def compute_disagreement(probs: np.ndarray) -> np.ndarray:
    """(members, members): the percentage of examples on which two members choose different classes."""
    predicted = probs.argmax(axis=2)
    return 100 * np.array([(predicted != member[:, None]).mean(axis=0) for member in predicted.T])


def compute_correlation(probs: np.ndarray) -> np.ndarray:
    """(members, members): Pearson's, over all of two members' probabilities."""
    with np.errstate(invalid="ignore"):  # undefined for a member that gives every class the same
        return np.atleast_2d(np.corrcoef(probs.transpose(1, 0, 2).reshape(probs.shape[1], -1)))


def scale_temperature(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (examples, classes) probabilities, each half scaled by the temperature fitted on the other half."""
    gaps = compute_floored_log(probs)
    gaps -= gaps.max(axis=1, keepdims=True)
    scaled = np.empty_like(gaps)
    for fit_half, evaluation_half in _HALVES:
        inverse_temperature = _fit_inverse_temperature(gaps[fit_half], select_true_class(gaps, labels)[fit_half], 1.0)
        scaled[evaluation_half] = softmax(inverse_temperature * gaps[evaluation_half])
    return scaled


def compute_risk_coverage(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the error, in percent, on the 1, 2, ... most confident of (examples, classes) predictions."""
    incorrect = (probs.argmax(axis=1) != labels)[np.argsort(-probs.max(axis=1), kind="stable")]
    return 100 * incorrect.cumsum() / np.arange(1, len(labels) + 1)
