"""Which examples an ensembler is fitted on, and which it is scored on."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from snapens.analysis.metrics import compute_metrics
from snapens.datasets.dataset import MIN_SCORED
from snapens.errors import SnapensError
from snapens.predictions import Predictions, validate_probs
from snapens.progress import create_progress_bar

FOLDS_PER_PARTITION, MAX_FOLDS = 5, 20


def fitting_masks(examples: int, splits: int = MAX_FOLDS) -> np.ndarray:
    """Return a mask of shape (splits, examples), true where a fold fits. Each five folds are one seeded partition."""
    if examples < MIN_SCORED:
        raise SnapensError(f"There are {examples} examples, and a comparison needs at least {MIN_SCORED}.")
    if splits not in range(1, MAX_FOLDS + 1):
        raise SnapensError(f"splits must be from 1 to {MAX_FOLDS}; got {splits}.")
    # RandomState, unlike Generator, guarantees the same numbers in every NumPy version.
    folds = (divmod(fold, FOLDS_PER_PARTITION) for fold in range(splits))
    return np.array(
        [np.random.RandomState(seed).permutation(examples) % FOLDS_PER_PARTITION == part for seed, part in folds]
    )


def fit_and_predict(name: str, method: Any, fit_data: Predictions, probs: np.ndarray) -> tuple[np.ndarray, Any]:
    """Return the combined `probs` and the fitted copy of `method`. The scored labels are never passed in."""
    views = [array.view() for array in (fit_data.probs, fit_data.labels, probs)]
    for view in views:
        view.flags.writeable = False  # all methods share the arrays
    fitted = copy.deepcopy(method)
    fitted.fit(*views[:2])
    combined = np.asarray(fitted.predict_proba(views[2]))
    if combined.shape != probs.shape[::2]:
        raise SnapensError(f"{name} returned shape {combined.shape}, not (examples, classes) = {probs.shape[::2]}.")
    try:
        return validate_probs(combined[:, None])[:, 0], fitted
    except SnapensError as error:
        raise SnapensError(f"The output of {name}: {error}") from None


class FoldResults:
    """Each method's results on each fold. `evaluation_mask` has the shape (folds, examples)."""

    def __init__(self, labels: np.ndarray, evaluation_mask: np.ndarray) -> None:
        self.labels, self.evaluation_mask = labels, evaluation_mask
        self.correct: dict[str, np.ndarray] = defaultdict(lambda: np.zeros_like(evaluation_mask))
        self.bins: dict[str, list[np.ndarray]] = defaultdict(list)
        self.member_weights: dict[str, list[np.ndarray]] = defaultdict(list)
        self._rows: list[tuple[str, int, str, float]] = []

    def add_predictions(self, method: str, fold: int, probs: np.ndarray, fitted: Any = None) -> None:
        metrics, correct, bins = compute_metrics(probs, self.labels[self.evaluation_mask[fold]])
        self.correct[method][fold, self.evaluation_mask[fold]] = correct
        self.bins[method].append(bins)
        if hasattr(fitted, "weights_"):
            self.member_weights[method].append(np.asarray(fitted.weights_, float))
        if hasattr(fitted, "hit_rate_"):
            metrics["hit_rate"] = 100 * fitted.hit_rate_
        self.add_metrics(method, fold, metrics)

    def add_metrics(self, method: str, fold: int, metrics: dict[str, float]) -> None:
        self._rows += [(method, fold, metric, value) for metric, value in metrics.items()]

    def tabulate_scores(self, protocol: str) -> pd.DataFrame:
        scores = pd.DataFrame(self._rows, columns=["method", "split", "metric", "value"])
        scores.insert(1, "protocol", protocol)
        return scores


def cross_validate_ensemblers(methods: Mapping[str, Any], members: Predictions, fold_count: int) -> FoldResults:
    """The `validation` and `holdout` protocols, for runs and files: fit on a fifth, and score on the rest."""
    results = FoldResults(members.labels, ~fitting_masks(len(members.labels), fold_count))
    with create_progress_bar("cross-validation", fold_count * len(methods), delay=5) as bar:
        for fold, mask in enumerate(results.evaluation_mask):
            fit_data, probs = Predictions(members.probs[~mask], members.labels[~mask]), members.probs[mask]
            for name, method in methods.items():
                results.add_predictions(name, fold, *fit_and_predict(name, method, fit_data, probs))
                bar.update()
            del fit_data, probs  # before the next fold's copies are made
    return results
