"""Statistics for the questions that the paper leaves open."""

from itertools import pairwise

import numpy as np
import pandas as pd

from snapens.analysis import metrics
from snapens.analysis.protocols import fitting_masks
from snapens.ensemblers.base import compute_member_errors
from snapens.ensemblers.early_exit import calibrate_threshold, run_early_exit
from snapens.ensemblers.selection import sum_last_members
from snapens.predictions import Predictions
from snapens.report.experiments import compute_interval, find_variants, load_predictions

EXIT_THRESHOLDS = (0, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.99, 0.999)


def attach_predictions(experiments: pd.DataFrame, max_count: int = 4) -> pd.DataFrame:
    """Return the first experiments that have test predictions, with those in a `predictions` column."""
    selected = experiments.loc[["test" in run.splits for run in experiments["run"]]].head(max_count)
    return selected.assign(predictions=[load_predictions(row) for _, row in selected.iterrows()])


def select_diagnosed(experiments: pd.DataFrame, max_count: int = 3) -> pd.DataFrame:
    """Return experiments that ran with `diagnostics`: the longest snapshot one, then one beside its independent run."""
    rows = experiments.loc[[run.has_file("landscape.csv") for run in experiments["run"]]].sort_values(
        "epochs", ascending=False, kind="stable"
    )
    independent = rows.query("strategy == 'independent'").head(1)
    paired = [find_variants(rows, row, "strategy").query("strategy == 'snapshot'") for _, row in independent.iterrows()]
    selected = pd.concat(
        [rows.query("strategy != 'independent'").head(1 if paired else max_count), *paired, independent]
    )
    return selected[~selected.index.duplicated()]


def compute_barriers(landscape: pd.DataFrame) -> pd.Series:
    """Return, by first member, how far the test error on its line to the last rises above the worse end, in points."""
    lines = landscape.query("shape == 'line'").groupby("first")["test_error"]
    return lines.max() - np.maximum(lines.first(), lines.last())


def compute_restart_costs(history: pd.DataFrame, snapshot_epochs: np.ndarray) -> pd.DataFrame:
    """Return, for each restart, the peak rise in test error and the epochs until the previous snapshot is matched."""
    errors, rows = history.set_index("epoch")["test_error"], []
    for start, stop in pairwise(snapshot_epochs):
        if len(cycle := errors.loc[start + 1 : stop]):
            recovered = cycle.index[cycle <= errors[start]]
            rows.append(
                {"rise": cycle.max() - errors[start], "epochs": recovered[0] - start if len(recovered) else np.nan}
            )
    return pd.DataFrame(rows, columns=["rise", "epochs"])


def count_changed_errors(predictions: Predictions, class_names: list[object]) -> pd.DataFrame:
    """Return, per class, the last snapshot's errors that the average fixes, and those that it introduces."""
    last, average = (
        probs.argmax(axis=1) == predictions.labels
        for probs in (predictions.probs[:, -1], predictions.probs.mean(axis=1))
    )
    masks = {"fixed": average & ~last, "introduced": last & ~average}
    counts = {name: np.bincount(predictions.labels[mask], minlength=len(class_names)) for name, mask in masks.items()}
    return pd.DataFrame(counts, index=list(map(str, class_names)))


def list_calibration_candidates(predictions: Predictions) -> dict[str, np.ndarray]:
    last = predictions.probs[:, -1]
    scaled = metrics.scale_temperature(last, predictions.labels)
    return {"last snapshot": last, "last, temperature-scaled": scaled, "average": predictions.probs.mean(axis=1)}


def evaluate_early_exit(predictions: Predictions) -> pd.DataFrame:
    """Return the error against the mean number of members. The threshold is calibrated on a fifth, without labels."""
    fit_mask, member_count = fitting_masks(len(predictions.labels), 1)[0], predictions.probs.shape[1]
    probs, labels = predictions.probs[~fit_mask], predictions.labels[~fit_mask]
    member_weights = np.full(member_count, 1 / member_count)
    rows = [("last_k", k + 1, error) for k, error in enumerate(compute_member_errors(sum_last_members(probs), labels))]
    calibrated = calibrate_threshold(predictions.probs[fit_mask], member_weights, "probability")
    for method, threshold in [*(("early exit", value) for value in EXIT_THRESHOLDS), ("calibrated", calibrated)]:
        combined, counts = run_early_exit(
            lambda member, indices: probs[indices, member], len(probs), member_weights, "probability", threshold
        )
        rows.append((method, counts.mean(), 100 * (combined.argmax(axis=1) != labels).mean()))
    return pd.DataFrame(rows, columns=["method", "members", "error"])


def select_cycle_counts(experiments: pd.DataFrame) -> pd.DataFrame:
    """Return the longest group of snapshot experiments that differ only in their number of cycles."""
    snapshots = experiments.query("strategy == 'snapshot'").sort_values("epochs", ascending=False, kind="stable")
    groups = (find_variants(snapshots, row, "cycles").sort_values("cycles") for _, row in snapshots.iterrows())
    group = next((group for group in groups if len(group) > 1), snapshots.head(0))
    return group.assign(gain=[compute_interval(row, "validation", "average", "last") for _, row in group.iterrows()])
