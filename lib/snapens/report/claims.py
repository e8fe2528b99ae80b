"""The six claims, which were fixed before any run, and their verdict in each regime."""

from collections import defaultdict
from typing import NamedTuple

import pandas as pd

from snapens.analysis.intervals import Interval, compute_mean_interval, compute_paired_interval, decide_verdict
from snapens.report.experiments import Experiment, compute_differences, find_variants, has_method, list_regimes

BETTER, WORSE = -1, 1


class Claim(NamedTuple):
    number: int
    statement: str
    protocol: str
    method: str
    baseline: str
    expected_sign: int
    strategy: str | None = None  # of the baseline's run, if it is another run


CLAIMS = [
    Claim(1, "The ensemble beats its best snapshot", "validation", "average", "best", BETTER),
    Claim(2, "Weights fitted on training data do worse than averaging", "train", "weighted", "average", WORSE),
    Claim(3, "Weights fitted on held-out data beat averaging", "validation", "weighted", "average", BETTER),
    Claim(4, "Local weighting beats averaging", "train", "local", "average", BETTER),
    Claim(5, "Snapshots beat one model trained for the same budget", "train", "average", "last", BETTER, "single"),
    Claim(6, "Snapshots beat short independent runs", "train", "average", "average", BETTER, "independent"),
]
# Separates the source of claim 2's fitting data from its amount.
TRAIN_SUBSET_CLAIM = CLAIMS[1]._replace(method="weighted_2000")


class Evidence(NamedTuple):
    experiment: Experiment
    seed_count: int  # of the pairs
    interval: Interval
    is_stale: bool
    baseline: Experiment


class ClaimResult(NamedTuple):
    claim: Claim
    regime: str
    verdict: str
    interval: Interval | None  # the mean over the evidence
    evidence: list[Evidence]


def find_baseline(experiments: pd.DataFrame, experiment: Experiment, strategy: str) -> Experiment:
    """Return the experiment that spends the same budget by `strategy` and shares a seed, or None."""
    varied = ("strategy", "cycles") if strategy == "single" else ("strategy",)  # its last model ignores `cycles`
    candidates = (row for _, row in find_variants(experiments, experiment, *varied).iterrows())
    return next((row for row in candidates if row.strategy == strategy and row.runs.keys() & experiment.runs), None)


def evaluate_claim(experiments: pd.DataFrame, claim: Claim, regime: str) -> ClaimResult:
    evidence, differences_by_dataset = [], defaultdict(list)
    for _, experiment in experiments[
        (experiments["regime"] == regime) & (experiments["strategy"] == "snapshot")
    ].iterrows():
        other = find_baseline(experiments, experiment, claim.strategy) if claim.strategy else experiment
        sides = ((experiment, claim.method), (other, claim.baseline))
        if other is not None and all(has_method(row, claim.protocol, method) for row, method in sides):
            differences = compute_differences(experiment, claim.protocol, claim.method, claim.baseline, other)
            differences_by_dataset[experiment.fingerprint].append(differences)
            is_stale = any(f"{claim.protocol}.{method}" in row.stale for row, method in sides)
            evidence.append(
                Evidence(experiment, len(differences), compute_paired_interval(differences), is_stale, other)
            )
    if not evidence:
        return ClaimResult(claim, regime, "not tested", None, [])
    interval = compute_mean_interval(differences_by_dataset)
    verdict = decide_verdict(interval, [one.interval for one in evidence], claim.expected_sign)
    return ClaimResult(claim, regime, verdict, interval, evidence)


def evaluate_claims(experiments: pd.DataFrame) -> list[ClaimResult]:
    return [evaluate_claim(experiments, claim, regime) for claim in CLAIMS for regime in list_regimes(experiments)]
