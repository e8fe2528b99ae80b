"""The report's tables. Errors are in percent, and differences in points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from snapens.analysis.intervals import Interval
from snapens.report import reference_results
from snapens.report.claims import ClaimResult, find_baseline
from snapens.report.experiments import (
    DATASET_TITLES,
    PAPER_REGIMES,
    Experiment,
    average_array,
    combine_seeds,
    compute_interval,
    find_variants,
    has_method,
    list_methods,
    list_regimes,
    select_primary_experiments,
)
from snapens.report.text import describe_training, format_count

METHOD_TITLES = {
    "best_on_test": "Best snapshot",
    "best": "Best snapshot",
    "average": "Average",
    "weighted": "Weighted",
    "local": "Locally weighted",
}
METRIC_TITLES = {
    "log_loss": "Log-loss",
    "calibrated_log_loss": "Calibrated log-loss",
    "brier": "Brier",
    "calibration_error": "Calibration error",
    "hit_rate": "Bucket hits, %",
}


def _identify_experiment(experiment: Experiment, seed_count: int | None = None) -> dict[str, Any]:
    return {"Experiment": experiment.title, "Training": describe_training(experiment, seed_count)}


def _get_bounds(interval: Interval, name: str = "Difference") -> dict[str, float]:
    return {name: interval.mean, "Low": interval.low, "High": interval.high}


def list_table_errors(experiments: pd.DataFrame) -> pd.DataFrame:
    """Return Tables 1-3 in long form: `table`, `experiment`, `source`, `method` and `error`.

    With any run in the paper's setting, the experiments are the paper's, and a missing run is NaN. Otherwise they are
    the study's own, and the paper's figures are left out.
    """
    rows = []
    for number, figures in reference_results.TABLES.items():
        columns: list[tuple[str, str, Any]] = []
        if list_regimes(experiments)[0] not in PAPER_REGIMES.values():
            columns = [
                (row.title, describe_training(row), row)
                for _, row in select_primary_experiments(experiments).iterrows()
            ]
        for index, (dataset, architecture) in enumerate([] if columns else reference_results.EXPERIMENTS):
            paper = {key: values[index] for key, values in figures.items()}
            title = f"{DATASET_TITLES[dataset]} / {architecture}"
            if None not in paper.values():
                ours = experiments[(experiments["title"] == title) & (experiments["strategy"] == "snapshot")].set_index(
                    "regime", drop=False
                )
                columns.append((title, "Li and Xi", paper))
                columns += [
                    (title, recipe, ours.loc[regime] if regime in ours.index else {})
                    for recipe, regime in PAPER_REGIMES.items()
                ]
        rows += [
            (
                number,
                title,
                source + " †" * bool(set(figures) & errors.get("stale", set())),
                METHOD_TITLES[key.partition(".")[2]],
                errors.get(key, np.nan),
            )
            for title, source, errors in columns
            for key in figures
        ]
    return pd.DataFrame(rows, columns=["table", "experiment", "source", "method", "error"])


def tabulate_verdicts(results: Sequence[ClaimResult]) -> pd.DataFrame:
    """Return a row per claim and a column per regime."""
    rows: dict[str, dict[str, str]] = {}
    for result in results:
        run_count = sum(one.seed_count for one in result.evidence)
        details = (
            f": {result.interval}, {format_count(run_count, 'pair' if result.claim.strategy else 'run')}"
            if result.interval
            else ""
        )
        stale_mark = " †" * any(one.is_stale for one in result.evidence)
        rows.setdefault(f"{result.claim.number}. {result.claim.statement}", {})[result.regime] = (
            result.verdict + details + stale_mark
        )
    return pd.DataFrame(rows).T.reset_index(names="Claim")


def tabulate_evidence(results: Sequence[ClaimResult]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Claim": claim.number,
            "Contrast": f"{claim.method} minus {claim.baseline}" + f" of {claim.strategy}" * bool(claim.strategy),
        }
        | _identify_experiment(one.experiment, one.seed_count)
        | _get_bounds(one.interval)
        for claim, *_, evidence in results
        for one in evidence
    )


def tabulate_huang_errors(experiments: pd.DataFrame) -> pd.DataFrame:
    """Return our errors in the paper's setting beside Huang et al.'s, on all test images."""
    rows = []
    for _, row in experiments[
        (experiments["regime"] == PAPER_REGIMES["standard"]) & (experiments["strategy"] == "snapshot")
    ].iterrows():
        single, independent = (find_baseline(experiments, row, strategy) for strategy in ("single", "independent"))
        errors = (
            None if single is None else single["train.last"],
            row["train.average"],
            None if independent is None else independent["train.average"],
        )
        rows.append((row.data, "ours", row.architecture, *errors))
    rows += [
        (DATASET_TITLES[dataset], "Huang et al.", network, *errors)
        for (network, dataset), errors in reference_results.HUANG_ERRORS.items()
        if rows
    ]
    table = pd.DataFrame(
        rows, columns=["Data", "Source", "Network", "One model", "Snapshots", "Short independent runs"]
    )
    return table.astype(dict.fromkeys(table.columns[3:], float)).sort_values("Data", kind="stable")


def tabulate_methods(experiment: Experiment, protocol: str = "validation") -> pd.DataFrame:
    rows = []
    for method in list_methods(experiment, protocol):
        scores = experiment.scores.sort_index().loc[protocol, method]
        row = {
            "Method": method + " †" * (f"{protocol}.{method}" in experiment.stale),
            "Error": scores.loc["error"].mean(),
            "Std over seeds": scores.loc["error"].std(),
        }
        if method not in ("average", "oracle") and has_method(experiment, protocol, "average"):
            row |= _get_bounds(compute_interval(experiment, protocol, method, "average"), "Minus average")
        rows.append(
            row
            | {title: scores.loc[metric].mean() for metric, title in METRIC_TITLES.items() if metric in scores.index}
        )
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def tabulate_contrasts(
    experiments: pd.DataFrame, contrasts: Sequence[tuple[str, str]], protocol: str = "validation"
) -> pd.DataFrame:
    """Return, for each experiment, each method's error minus its baseline's."""
    return pd.DataFrame(
        _identify_experiment(row)
        | {
            f"{method} minus {baseline}": str(compute_interval(row, protocol, method, baseline))
            for method, baseline in contrasts
            if has_method(row, protocol, method) and has_method(row, protocol, baseline)
        }
        for _, row in experiments.iterrows()
    )


def tabulate_strategies(experiments: pd.DataFrame, protocol: str = "validation") -> pd.DataFrame:
    """Return each other use of a budget against snapshots, both combined by `pooled`, on shared seeds and folds."""
    rows, candidates = [], experiments.loc[[has_method(row, protocol, "pooled") for _, row in experiments.iterrows()]]
    for index, experiment in candidates.query("strategy == 'snapshot'").iterrows():
        others = find_variants(candidates, experiment, "strategy").drop(index).sort_values("strategy")
        for row in [experiment, *(row for _, row in others.iterrows())] if len(others) else ():
            errors = {method: row.get(f"{protocol}.{method}") for method in ("last", "average", "pooled")}
            if row is not experiment and row.runs.keys() & experiment.runs:
                errors |= _get_bounds(compute_interval(row, protocol, "pooled", "pooled", experiment), "Minus snapshot")
            rows.append(_identify_experiment(row) | errors)
    return pd.DataFrame(rows)


def tabulate_combined_seeds(experiments: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        _identify_experiment(experiment)
        | {"Budget": f"{row['members']} times", "Method": row["method"], "Error": row["error"]}
        | {"Minus average": row["vs_average"], "Low": row["low"], "High": row["high"], "Log-loss": row["log_loss"]}
        for _, experiment in experiments.query("strategy == 'single'").iterrows()
        for row in combine_seeds(experiment).to_dict("records")
    )


def tabulate_experiments(experiments: pd.DataFrame) -> pd.DataFrame:
    def average_pairs(experiment: Experiment, key: str) -> float:
        pairs = average_array(experiment, key)
        return float(pairs[np.triu_indices(len(pairs), 1)].mean()) if len(pairs) > 1 else np.nan

    return pd.DataFrame(
        _identify_experiment(row)
        | {"Training error": average_array(row, "members.train_error")[-1]}
        | {method: row.get(f"validation.{method}", np.nan) for method in ("last", "average", "pooled", "swa_all")}
        | {name.title(): average_pairs(row, f"members.{name}") for name in ("disagreement", "correlation")}
        for _, row in experiments.iterrows()
    )


def tabulate_provenance(experiments: pd.DataFrame) -> pd.DataFrame:
    """A format 1 run records no driver, since all of them ran `model.fit` on batches from the host."""
    return pd.DataFrame(
        {"Run": run.name}
        | {name.title(): run.info.get(name, "host, model.fit") for name in ("device", "backend", "driver", "precision")}
        | {"Minutes": run.info["seconds"] / 60}
        for runs in experiments["runs"]
        for run in runs.values()
    )
