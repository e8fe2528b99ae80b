"""Scored runs as one DataFrame. An experiment, one row, is the runs that differ only in their seed."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snapens.analysis.comparison import summarize_results
from snapens.analysis.intervals import Interval, compute_error_differences, compute_paired_interval
from snapens.analysis.protocols import cross_validate_ensemblers, fitting_masks
from snapens.analysis.scoring import predictions_of
from snapens.analysis.versions import find_stale_scores
from snapens.datasets.cifar import RELEASES
from snapens.ensemblers import ensembler
from snapens.errors import SnapensError
from snapens.files import PathLike
from snapens.predictions import Predictions
from snapens.report import reference_results
from snapens.runs import Run, find_runs
from snapens.settings import Settings, get_hashed_settings
from snapens.studies import list_requested_runs, read_manifest

Experiment = Any  # a row of the DataFrame, as a Series
DATASET_TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
PAPER_REGIMES = {"standard": "Paper's setting", "reference": "Paper's setting, reference recipe"}
SHORT_CYCLES, EXPLORATORY, SUPERSEDED = "Short cycles", "Exploratory", "Superseded data"
FITTED_METHODS = ("local", "buckets", "gaussian", "weighted", "pooled")


def _find_regime(run: Run, cifar_name: str | None) -> str:
    """Regimes follow from settings and data. No verdict averages across them."""
    settings, data = run.definition.settings, run.definition.data
    if cifar_name is None:
        current = read_manifest(run.folder.parent)["fingerprints"].get(settings["dataset"], [data.fingerprint])
        return (
            f"{Path(settings['dataset']).name} ({str(data.fingerprint)[:6]})"
            if data.fingerprint in current
            else SUPERSEDED
        )
    free = {name: settings[name] for name in ("architecture", "recipe", "strategy", "epochs", "cycles", "seed")}
    defaults = Settings(**free).model_dump() | {"mirror": settings["recipe"] == "standard"}
    is_default = get_hashed_settings(defaults) == get_hashed_settings(settings)
    has_paper_budget = (settings["epochs"], settings["cycles"]) == (reference_results.EPOCHS, reference_results.CYCLES)
    if is_default and has_paper_budget and (cifar_name, settings["architecture"]) in reference_results.EXPERIMENTS:
        return EXPLORATORY if _has_unclipped_loss(run) else PAPER_REGIMES[settings["recipe"]]
    is_short = is_default and settings["recipe"] == "standard" and 8 <= settings["epochs"] / settings["cycles"] <= 10
    return SHORT_CYCLES if is_short else EXPLORATORY


def _has_unclipped_loss(run: Run) -> bool:
    return run.definition.settings["recipe"] == "reference" and not run.definition.clipped_loss


def _make_key(run: Run, *ignored: str) -> str:
    settings = {
        name: value for name, value in get_hashed_settings(run.definition.settings).items() if name not in ignored
    }
    return json.dumps([run.definition.data.fingerprint, _has_unclipped_loss(run), settings], sort_keys=True)


def _describe_experiment(runs: dict[int, Run]) -> dict[str, Any]:
    first = next(iter(runs.values()))
    settings, fingerprint = first.definition.settings, first.definition.data.fingerprint
    cifar_name = next((name for name, release in RELEASES.items() if release.fingerprint == fingerprint), None)
    data_title = DATASET_TITLES[cifar_name] if cifar_name else Path(settings["dataset"]).name
    scores = pd.concat([run.scores.assign(seed=seed) for seed, run in runs.items()])
    scores = (
        scores.groupby(["protocol", "method", "metric", "seed"], sort=False)["value"].mean().unstack("seed").dropna()
    )
    errors = scores.xs("error", level="metric").mean(axis=1)
    return {
        **{name: value for name, value in settings.items() if name != "seed"},
        "fingerprint": fingerprint,
        "cifar": cifar_name or "",
        "data": data_title,
        "title": f"{data_title} / {settings['architecture']}",
        "regime": _find_regime(first, cifar_name),
        "cycle_length": settings["epochs"] / first.info["snapshots"],
        "unclipped_loss": _has_unclipped_loss(first),
        "seed_count": len(runs),
        "run": first,
        "runs": runs,
        "analyses": {seed: run.analysis for seed, run in runs.items()},
        "scores": scores,  # (protocol, method, metric) by seed
        "stale": {key for run in runs.values() for key in find_stale_scores(run.scoring or {}, errors.index)},
        **{f"{protocol}.{method}": error for (protocol, method), error in errors.items()},
    }


def _list_notes(experiments: pd.DataFrame) -> list[list[str]]:
    """Return the settings that distinguish each experiment from those with the same title, recipe and budget."""
    names = ["alpha0", "batch_size", "weight_decay", "augment", "mirror", "holdout", "fingerprint"]
    is_varying = experiments.groupby(["title", "recipe", "epochs"])[names].transform("nunique") > 1
    is_varying["holdout"] |= experiments["holdout"] > 0
    return [
        [row.label] * bool(row.label)
        + [f"{name} {str(row[name])[:6]}" for name in names if is_varying.loc[index, name]]
        + ["unclipped loss"] * row.unclipped_loss
        + ["flip averaging"] * (row.recipe == "fast" and row.mirror)
        + ["a short run"] * bool(row.cifar and row.epochs < 5)
        for index, row in experiments.iterrows()
    ]


def load_experiments(folder: PathLike) -> pd.DataFrame:
    """Return a row for each experiment at or below `folder`, with its settings, `regime`, `runs` and errors.

    A column such as "validation.average" holds that protocol's and method's error, averaged over folds and seeds.
    """
    runs = [run for run in find_runs(Path(folder).expanduser()) if run.is_trained and run.info and run.scoring]
    if not runs:
        raise SnapensError(f"There is no scored run in {folder}. Run 01_train and 02_ensemble first, or `snapens run`.")
    groups: dict[str, dict[int, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (run.definition.settings["seed"], len(run.splits))):
        groups[_make_key(run, "seed")][run.definition.settings["seed"]] = run
    experiments = pd.DataFrame([_describe_experiment(groups[key]) for key in sorted(groups)])
    experiments = experiments.sort_values(
        ["data", "architecture", "epochs", "recipe", "cycles"], kind="stable", ignore_index=True
    )
    return experiments.assign(notes=_list_notes(experiments))


def find_missing_runs(folder: PathLike) -> list[str]:
    """Return the runs that were requested or started, but have no scores."""
    root = Path(folder).expanduser()
    runs = {
        *list_requested_runs(root),
        *(run for run in find_runs(root) if not run.is_trained or "train" in run.splits),
    }
    return sorted(run.folder.relative_to(root).as_posix() for run in runs if not (run.is_trained and run.scoring))


def list_regimes(experiments: pd.DataFrame) -> list[str]:
    """Return the regimes that get verdicts, the paper's setting first. Exploratory runs get them only on their own."""
    present = set(experiments.query("strategy == 'snapshot'")["regime"]) or set(experiments["regime"])
    fixed = [*PAPER_REGIMES.values(), SHORT_CYCLES]
    regimes = [regime for regime in fixed if regime in present] or [EXPLORATORY] * (EXPLORATORY in present)
    return regimes + sorted(present - {*fixed, EXPLORATORY, SUPERSEDED}) or [SUPERSEDED]


def select_primary_experiments(experiments: pd.DataFrame) -> pd.DataFrame:
    """Return the first regime's snapshot experiments, or all of its experiments if it has none."""
    in_regime = experiments[experiments["regime"] == list_regimes(experiments)[0]]
    snapshots = in_regime.query("strategy == 'snapshot'")
    return in_regime if snapshots.empty else snapshots


def find_variants(experiments: pd.DataFrame, experiment: Experiment, *varied: str) -> pd.DataFrame:
    """Return the experiments that differ from `experiment` only in the `varied` settings, including itself."""
    key = _make_key(experiment.run, "seed", *varied)
    return experiments.loc[[_make_key(run, "seed", *varied) == key for run in experiments["run"]]]


def get_size_prefix(experiment: Experiment) -> str:
    """Return the label of a CIFAR experiment with fewer epochs than the paper's, or an empty string."""
    return "a small run: " if experiment.cifar and experiment.epochs < reference_results.EPOCHS else ""


def has_method(experiment: Experiment, protocol: str, method: str) -> bool:
    return pd.notna(experiment.get(f"{protocol}.{method}"))


def list_methods(experiment: Experiment, protocol: str) -> list[str]:
    return list(experiment.scores.loc[protocol].index.unique("method"))


def average_array(experiment: Experiment, key: str) -> np.ndarray:
    """Return an array of analysis.npz, averaged over the seeds."""
    return np.mean([analysis[key] for analysis in experiment.analyses.values()], axis=0)


def compute_differences(
    experiment: Experiment, protocol: str, method: str, baseline: str, other: Experiment = None
) -> np.ndarray:
    """Return (seeds, folds, examples) error differences from the `baseline` of `other`, on shared seeds and folds."""
    other = experiment if other is None else other
    example_count = experiment.run.definition.data.sizes["holdout" if protocol == "holdout" else "test"]
    pairs = [
        (analysis[f"right.{protocol}.{method}"], other.analyses[seed][f"right.{protocol}.{baseline}"])
        for seed, analysis in experiment.analyses.items()
        if seed in other.analyses
    ]
    fold_count = min(len(bits) for pair in pairs for bits in pair)
    mask = True if protocol == "train" else ~fitting_masks(example_count, fold_count)
    correct = np.unpackbits(
        np.array([[bits[:fold_count] for bits in pair] for pair in pairs]), axis=3, count=example_count
    )
    return compute_error_differences(correct[:, 0], correct[:, 1], np.asarray(mask))


def compute_interval(
    experiment: Experiment, protocol: str, method: str, baseline: str, other: Experiment = None
) -> Interval:
    return compute_paired_interval(compute_differences(experiment, protocol, method, baseline, other))


def load_predictions(experiment: Experiment) -> Predictions | None:
    """Return the first seed's test predictions, or None for a published copy without them."""
    return predictions_of(experiment.run.split("test")) if "test" in experiment.run.splits else None


def combine_seeds(experiment: Experiment) -> pd.DataFrame:
    """Return `compare`'s table for the seeds' last models: from their logits, or as it was published, or empty."""
    runs = list(experiment.runs.values())
    if len(runs) < 2 or not all("test" in run.splits for run in runs):
        return experiment.run.read_table("seeds.csv") if experiment.run.has_file("seeds.csv") else pd.DataFrame()
    members = [predictions_of(run.split("test")) for run in runs]
    last_models = Predictions(np.stack([member.probs[:, -1] for member in members], axis=1), members[0].labels)
    methods = {name: ensembler(name) for name in ("average", "best", *FITTED_METHODS)}
    results = cross_validate_ensemblers(methods, last_models, experiment.run.scoring["splits"])
    return summarize_results(results).reset_index(names="method").assign(members=len(runs))
