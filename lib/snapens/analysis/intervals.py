"""Paired 95% intervals on a difference in error, and the verdicts that follow from them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

NEGLIGIBLE_POINTS = 0.1


class Interval(NamedTuple):
    mean: float
    margin: float

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def compute_error_differences(
    correct: np.ndarray, baseline_correct: np.ndarray, evaluation_mask: np.ndarray
) -> np.ndarray:
    """Per example, in points: +100 where only the baseline is correct. NaN where an example is not scored."""
    return np.where(evaluation_mask, 100 * (baseline_correct.astype(np.float32) - correct), np.nan)


def _compute_example_variance(differences: np.ndarray) -> float:
    """The squared standard error, of (folds, examples). Folds reuse examples, so their count is no divisor."""
    counts = np.isfinite(differences).sum(axis=1)
    variances = np.nanvar(differences, axis=1, ddof=1, dtype=float)
    # Methods that differ on no example here may still differ elsewhere, so count at least one.
    return float((np.where(variances > 0, variances, 100**2 / counts) / counts).mean())


def _compute_seed_margin(differences: np.ndarray) -> float:
    means = np.nanmean(differences, axis=2, dtype=float).mean(axis=1)
    seeds = len(means)
    return 0.0 if seeds < 2 else float(stdtrit(seeds - 1, 0.975) * means.std(ddof=1) / np.sqrt(seeds))


def compute_mean_interval(differences_by_dataset: Mapping[str, Sequence[np.ndarray]]) -> Interval:
    """Return the mean over experiments, each of shape (seeds, folds, examples).

    Experiments on one test set are correlated, so they are averaged before the variance is estimated.
    """
    experiments = [experiment for group in differences_by_dataset.values() for experiment in group]
    means, variance = [], 0.0
    for group in differences_by_dataset.values():
        folds = min(experiment.shape[1] for experiment in group)
        pooled = np.mean([experiment[:, :folds].mean(axis=0) for experiment in group], axis=0)
        fraction = len(group) / len(experiments)
        means.append(fraction * np.nanmean(pooled, axis=1, dtype=float).mean())
        variance += fraction**2 * _compute_example_variance(pooled)
    over_seeds = np.linalg.norm([_compute_seed_margin(experiment) for experiment in experiments]) / len(experiments)
    return Interval(float(sum(means)), float(max(ndtri(0.975) * np.sqrt(variance), over_seeds)))


def compute_paired_interval(differences: np.ndarray) -> Interval:
    """Of (seeds, folds, examples): the wider of the intervals over examples and over seeds."""
    return compute_mean_interval({"": [differences]})


def decide_verdict(overall: Interval, experiments: Sequence[Interval], expected_sign: int) -> str:
    if overall.mean * expected_sign > overall.margin:
        return "holds"
    if abs(overall.mean) > overall.margin or max(-overall.low, overall.high) <= NEGLIGIBLE_POINTS:
        return "does not hold"
    disagree = any(experiment.low > 0 for experiment in experiments) and any(
        experiment.high < 0 for experiment in experiments
    )
    return "mixed" if disagree else "too close to call"
