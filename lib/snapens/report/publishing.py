"""Copying the small part of runs into results/, and loading the published predictions."""

from collections import defaultdict
from pathlib import Path

from snapens import files
from snapens.analysis.scoring import predictions_of, score_run
from snapens.errors import SnapensError
from snapens.predictions import Predictions, quantize_logits
from snapens.runs import Run, RunWriter, find_runs
from snapens.studies import MANIFEST, read_manifest, update_manifest


def publish_runs(directory: Path, destination: Path, with_logits: bool = False) -> list[Run]:
    from snapens.report.experiments import combine_seeds, load_experiments

    runs = [run for run in find_runs(directory) if run.is_trained and run.scoring]
    if not runs:
        raise SnapensError(f"{directory} holds no scored run.")
    for run in runs:
        if Run(destination / run.name).snapshot_count:
            raise SnapensError(f"{destination / run.name} is a complete run, which its copy would overwrite.")
    copies = [publish_run(run, destination / run.name, with_logits) for run in runs]
    for _, experiment in load_experiments(directory).query("strategy == 'single'").iterrows():
        if not (table := combine_seeds(experiment)).empty:
            RunWriter(destination / next(iter(experiment.runs.values())).name).write_table("seeds.csv", table)
    names, fingerprints = [], defaultdict[str, list[str]](list)
    for manifest in (read_manifest(path.parent) for path in sorted(directory.rglob(MANIFEST))):
        names += manifest["runs"]
        for dataset, values in manifest["fingerprints"].items():
            fingerprints[dataset] += values
    update_manifest(destination, [*names, *(run.name for run in runs)], fingerprints)
    return copies


def publish_run(run: Run, directory: Path, with_logits: bool) -> Run:
    writer, copy, scoring = RunWriter(directory), Run(directory), run.scoring or {}
    writer.copy_files(run)
    writer.write_scores(run.scores, run.analysis, scoring)
    if "test" in run.splits and (with_logits or copy.splits):
        if "train" not in run.splits:  # already a published copy
            writer.copy_files(run, ["logits/test.npz"])
        else:
            test = run.split("test")
            arrays = {"gaps": quantize_logits(test["logits"]), "labels": test["labels"], "rows": test["rows"]}
            writer.write_split("test", arrays, compress=True)
            score_run(copy, splits=scoring["splits"])  # so that the validation scores follow from the published logits
    return copy


def find_published_runs(results: files.PathLike | None = None) -> list[Run]:
    directory = Path(results).expanduser() if results else files.BUNDLED / "results"
    runs = (run for run in find_runs(directory) if run.is_trained and "test" in run.splits)
    return [run for run in runs if run.info["settings"]["strategy"] == "snapshot"]


def published(results: files.PathLike | None = None) -> dict[str, Predictions]:
    """Return the test probabilities and labels of each published snapshot run, by name.

    Args:
        results: The results/ directory of a checkout. It is needed only outside a checkout.
    """
    if not (runs := find_published_runs(results)):
        raise SnapensError("There are no published logits. Pass the path of a checkout's results/ directory.")
    return {f"{run.folder.parent.name}/{run.name}": predictions_of(run.split("test")) for run in runs}
