"""The report's labels and sentences. Every statement of a result is computed from the runs."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from snapens.analysis.metrics import compute_metrics, compute_risk_coverage
from snapens.report import diagnostics
from snapens.report.claims import ClaimResult
from snapens.report.experiments import (
    PAPER_REGIMES,
    SHORT_CYCLES,
    SUPERSEDED,
    Experiment,
    average_array,
    get_size_prefix,
    list_regimes,
)

# Each claim's method and baseline.
SUBJECTS = {
    1: ("averaging the snapshots", "the best snapshot"),
    2: ("weighting fitted on training data", "averaging"),
    3: ("weighting fitted on held-out data", "averaging"),
    4: ("local weighting", "averaging"),
    5: ("averaging the snapshots", "one model on the same budget"),
    6: ("averaging the snapshots", "short independent runs"),
}


def format_count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def format_range(values: Iterable[float], form: str = "g") -> str:
    values = list(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (min(values), max(values))))


def describe_training(experiment: Experiment, seed_count: int | None = None) -> str:
    unit = "cycle" if experiment.strategy == "snapshot" else "member"
    budget = (format_count(experiment.epochs, "epoch"), format_count(experiment.cycles, unit))
    parts = [
        f"{experiment.recipe} recipe",
        *budget,
        *experiment.notes,
        format_count(seed_count or experiment.seed_count, "seed"),
    ]
    return ", ".join(parts if experiment.strategy == "snapshot" else [experiment.strategy, *parts])


def describe_experiment(experiment: Experiment) -> str:
    return f"{experiment.title} ({get_size_prefix(experiment)}{describe_training(experiment)})"


def describe_regime(results: Sequence[ClaimResult], regime: str) -> str:
    rows = {
        one.experiment.name: one.experiment for result in results if result.regime == regime for one in result.evidence
    }.values()
    if not rows:
        return f"{regime}: no snapshot run."
    train_errors = [average_array(row, "members.train_error")[-1] for row in rows]
    return (
        f"{regime}: {', '.join(dict.fromkeys(row.title for row in rows))}. Cycles last "
        f"{format_range(row.cycle_length for row in rows)} "
        f"epochs; the last snapshot has {format_range(train_errors, '.2f')}% training error and "
        f"{format_range((row['train.last'] for row in rows), '.2f')}% test error."
    ) + "".join(
        f" The independent members of {one.baseline.title} stop at "
        f"{average_array(one.baseline, 'members.train_error').mean():.1f}% training error, so claim 6 there also "
        "measures how undertrained they are."
        for result in results
        for one in result.evidence
        if result.regime == regime and result.claim.strategy == "independent"
    )


def _summarize_regime(results: Sequence[ClaimResult], regime: str) -> str:
    tested = [result for result in results if result.regime == regime and result.interval]
    if not tested:
        return f"{regime}: no claim is tested."
    clauses = []
    for result in tested:
        (subject, baseline), (mean, margin) = SUBJECTS[result.claim.number], result.interval or (0, 0)
        relation = "shows no clear difference from" if abs(mean) <= margin else "beats" if mean < 0 else "loses to"
        clauses.append(f"{subject} {relation} {baseline}" + f" by {abs(mean):.2f}" * (abs(mean) > margin))
    rows = [one.experiment for one in tested[0].evidence]
    scope = (
        f"{format_count(len(rows), 'experiment')}, cycles of {format_range(row.cycle_length for row in rows)} epochs"
    )
    return f"{regime} ({scope}): {'; '.join(clauses)}."


def write_abstract(experiments: pd.DataFrame, results: Sequence[ClaimResult]) -> list[str]:
    """Return a lead sentence, then a paragraph per regime. Differences are in points of test error."""
    verdicts = {(result.regime, result.claim.number): result.verdict for result in results if result.interval}
    changed = [
        number
        for (regime, number), verdict in verdicts.items()
        if regime == PAPER_REGIMES["standard"] and verdicts.get((SHORT_CYCLES, number), verdict) != verdict
    ]
    run_count = experiments["seed_count"].sum()
    lead = f"The report rests on {format_count(run_count, 'run')}; differences are in points of test error."
    if changed:
        count = f"{len(changed)} of {len(SUBJECTS)}"
        lead = f"The answers depend on cycle length: with short cycles, {count} verdicts change. {lead}"
    return [lead, *(_summarize_regime(results, regime) for regime in list_regimes(experiments))]


def describe_barriers(diagnosed: pd.DataFrame) -> list[str]:
    return [
        f"{describe_experiment(row)}: along the lines, the error rises {format_range(barriers, '.1f')} points "
        f"above the worse end, and {barriers.iloc[-1]:.1f} between the last two members."
        for _, row in diagnosed.iterrows()
        for barriers in [diagnostics.compute_barriers(row.run.read_table("landscape.csv"))]
    ]


def describe_restart_costs(diagnosed: pd.DataFrame) -> list[str]:
    sentences = []
    for _, row in diagnosed.iterrows():
        costs = diagnostics.compute_restart_costs(
            row.run.history, np.ceil(row.run.rates.query("snapshot")["epoch"]).to_numpy(int)
        )
        if len(costs):
            recovered = costs["epochs"].dropna()
            recovery = f", after {format_range(recovered)} epochs" if len(recovered) else ""
            sentences.append(
                f"{describe_experiment(row)}: a restart raises the error by {format_range(costs['rise'], '.1f')} "
                f"points. {len(recovered)} of {len(costs)} cycles get back to the previous snapshot's error{recovery}."
            )
    return sentences


def describe_changed_errors(predicted: pd.DataFrame) -> list[str]:
    return [
        f"{row.title}: the average fixes {counts['fixed'].sum()} of the last snapshot's errors and introduces "
        f"{counts['introduced'].sum()}; "
        f"{(counts['fixed'] > counts['introduced']).sum()} of {len(counts)} classes gain, and "
        f"{(counts['fixed'] < counts['introduced']).sum()} lose."
        for _, row in predicted.iterrows()
        for counts in [diagnostics.count_changed_errors(row.predictions, row.run.definition.data.classes)]
    ]


def describe_calibration(predicted: pd.DataFrame) -> list[str]:
    sentences = []
    for _, row in predicted.iterrows():
        labels, candidates = row.predictions.labels, diagnostics.list_calibration_candidates(row.predictions)
        pair = (candidates["average"], candidates["last, temperature-scaled"])
        risks = [compute_risk_coverage(probs, labels)[len(labels) * 4 // 5 - 1] for probs in pair]
        errors = [compute_metrics(probs, labels)[0]["calibration_error"] for probs in pair]
        sentences.append(
            "{}: on the most confident 80% of images, the average has {:.2f}% error and the scaled last snapshot "
            "{:.2f}%; their calibration errors are {:.1f} and {:.1f} points.".format(row.title, *risks, *errors)
        )
    return sentences


def describe_cycle_counts(group: pd.DataFrame) -> list[str]:
    if group.empty:
        return []
    gains = ", ".join(f"{row.gain} with {row.cycles}" for _, row in group.iterrows())
    best = group.loc[group["validation.average"].idxmin()]
    return [
        f"The lowest error of the average is {best['validation.average']:.2f}%, on {describe_experiment(best)}. "
        f"The average minus the last snapshot is {gains} cycles."
    ]


def describe_early_exit(predicted: pd.DataFrame) -> list[str]:
    sentences = []
    for _, row in predicted.iterrows():
        points = diagnostics.evaluate_early_exit(row.predictions).groupby("method").last()
        sentences.append(
            "{}: calibrated early exit uses {:.2f} members for {:.2f}% error; all {:.0f} give {:.2f}%.".format(
                row.title, *points.loc["calibrated"], *points.loc["last_k"]
            )
        )
    return sentences


def describe_limits(experiments: pd.DataFrame, missing_runs: Sequence[str]) -> list[str]:
    sentences = []
    if missing_runs:
        sentences.append(f"Not finished: {format_count(len(missing_runs), 'requested run')}, listed in the appendix.")
    if single_seed_count := int((experiments["seed_count"] == 1).sum()):
        sentences.append(
            f"{single_seed_count} of {format_count(len(experiments), 'experiment')} have one seed. Their "
            "intervals cover the choice of "
            "test images, but not the variation between runs."
        )
    if others := sorted(set(experiments.query("cifar == ''")["data"])):
        sentences.append(f"Runs on {' and '.join(others)} are not the paper's experiment, and say nothing about CIFAR.")
    if superseded_count := int((experiments["regime"] == SUPERSEDED).sum()):
        sentences.append(
            f"{format_count(superseded_count, 'experiment')} on an earlier version of the data get no verdict."
        )
    for _, row in experiments[experiments["stale"].map(bool)].iterrows():
        sentences.append(
            f"Stale scores (†) of {describe_experiment(row)}, from an older version of the method: "
            f"{', '.join(sorted(row.stale))}."
        )
    return sentences
