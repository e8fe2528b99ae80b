"""Every method under every protocol, for one run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from snapens.analysis import metrics
from snapens.analysis.protocols import MAX_FOLDS, FoldResults, cross_validate_ensemblers, fit_and_predict
from snapens.analysis.versions import describe_scoring, find_stale_scores
from snapens.ensemblers import ENSEMBLERS, ensembler
from snapens.ensemblers.base import compute_member_errors
from snapens.ensemblers.selection import sum_last_members
from snapens.predictions import Predictions, softmax
from snapens.runs import Run, RunWriter

Arrays = Mapping[str, np.ndarray]
TRAIN_SUBSET_SIZE = 2000


def all_methods() -> dict[str, Any]:
    """Return a new, unfitted instance of every built-in ensembler, by name."""
    return {name: ensembler(name) for name in ENSEMBLERS}


def predictions_of(arrays: Arrays) -> Predictions:
    """Convert the result of `Run.split` to `probs` of shape (examples, members, classes), and `labels`."""
    return Predictions(softmax(arrays["logits"]), arrays["labels"])


def _add_unfitted_methods(results: FoldResults, members: Predictions, arrays: Arrays) -> None:
    """Add the weight averages and the oracle."""
    averaged = {name: softmax(logits) for name, logits in arrays.items() if name.startswith("swa_")}
    all_incorrect = (members.probs.argmax(axis=2) != members.labels[:, None]).all(axis=1)
    for fold, mask in enumerate(results.evaluation_mask):
        for name, probs in averaged.items():
            results.add_predictions(name, fold, probs[mask])
        results.add_metrics("oracle", fold, {"error": 100 * float(all_incorrect[mask].mean())})


def _run_train_protocol(methods: Mapping[str, Any], train: Predictions, test: Predictions) -> FoldResults:
    results = FoldResults(test.labels, np.ones((1, len(test.labels)), bool))
    subset = Predictions(train.probs[:TRAIN_SUBSET_SIZE], train.labels[:TRAIN_SUBSET_SIZE])
    tasks = [(name, method, train) for name, method in methods.items()]
    # best_on_test alone is fitted on the scored labels, as the paper's "Single Model Best" probably was.
    tasks += [("weighted_2000", ensembler("weighted"), subset), ("best_on_test", ensembler("best"), test)]
    for name, method, fit_data in tasks:
        results.add_predictions(name, 0, *fit_and_predict(name, method, fit_data, test.probs))
    return results


def compute_scores(
    splits: Mapping[str, Arrays], methods: Mapping[str, Any], fold_count: int = MAX_FOLDS
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return long-form scores and the arrays of analysis.npz, for each protocol whose splits are given."""
    members = {name: predictions_of(arrays) for name, arrays in splits.items()}
    test, protocols = members["test"], {}
    analysis = {
        "members.test_error": compute_member_errors(test.probs, test.labels),
        "members.error_of_last": compute_member_errors(sum_last_members(test.probs), test.labels),
        "members.disagreement": metrics.compute_disagreement(test.probs),
        "members.correlation": metrics.compute_correlation(test.probs),
    }
    if "train" in members:
        analysis["members.train_error"] = compute_member_errors(members["train"].probs, members["train"].labels)
        protocols["train"] = _run_train_protocol(methods, members["train"], test)
    protocols["validation"] = cross_validate_ensemblers(methods, test, fold_count)
    if "holdout" in members:
        protocols["holdout"] = cross_validate_ensemblers(methods, members["holdout"], fold_count)
    for protocol, results in protocols.items():
        split = "holdout" if protocol == "holdout" else "test"
        _add_unfitted_methods(results, members[split], splits[split])
        analysis[f"scored.{protocol}"] = mask = np.packbits(results.evaluation_mask, axis=1)
        for name, correct in results.correct.items():
            # Nothing reads the bits of unscored examples. Filled from other folds, the rows repeat and compress well.
            bits = np.packbits(correct, axis=1)
            analysis[f"right.{protocol}.{name}"] = bits | (np.bitwise_or.reduce(bits) & ~mask)
            analysis[f"bins.{protocol}.{name}"] = np.mean(results.bins[name], axis=0)
        analysis |= {f"weights.{protocol}.{name}": np.array(rows) for name, rows in results.member_weights.items()}
    return pd.concat(
        [results.tabulate_scores(name) for name, results in protocols.items()], ignore_index=True
    ), analysis


def score_run(run: Run, methods: Mapping[str, Any] | None = None, splits: int = MAX_FOLDS) -> pd.DataFrame:
    """Score a trained run, store the scores in its directory, and return them in long form.

    Stored scores that are not computed again are kept: those of other methods, and of protocols whose logits a
    published copy lacks.

    Args:
        run: From `load_run`.
        methods: Objects with `fit` and `predict_proba`, by name. The default is `all_methods()`.
        splits: The number of cross-validation folds, up to 20.
    """
    writer = RunWriter(run.folder)
    with writer.hold_lock("scoring"):
        split_names = run.definition.data.sizes if run.snapshot_count else {"test", *run.splits}
        scores, analysis = compute_scores(
            {name: run.split(name) for name in split_names}, methods or all_methods(), splits
        )
        stale = []
        if previous := run.scoring:
            stored = run.scores.set_index(["protocol", "method"])
            kept = stored[~stored.index.isin(scores.set_index(["protocol", "method"]).index)]
            stale = find_stale_scores(previous, set(kept.index))
            scores, analysis = pd.concat([scores, kept.reset_index()], ignore_index=True), run.analysis | analysis
        record = {**describe_scoring(splits), "methods": scores["method"].unique().tolist(), "stale": stale}
        writer.write_scores(scores, analysis, record)
    return scores


def mean_scores(scores: pd.DataFrame, protocol: str) -> pd.DataFrame:
    """Return a row per method and a column per metric of `protocol`, averaged over the folds."""
    selected = scores[scores["protocol"] == protocol]
    return selected.pivot_table("value", "method", "metric", sort=False).rename_axis(columns=None)
