"""Study files, the runs that they request, and the manifest that records them."""

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from ruamel.yaml import YAML, YAMLError

from snapens import files
from snapens.datasets import cifar, load_dataset
from snapens.errors import SnapensError
from snapens.runs import Run
from snapens.settings import NAMED_DATASETS, Settings

MAX_RUNS = 10_000
MAX_BYTES = 2**18
MANIFEST = "study.json"


class Job(NamedTuple):
    settings: Settings
    run: Run
    fingerprint: str = ""


def parse_yaml(source: str | bytes, origin: object) -> Any:
    """Scalars stay strings, so that `007` or `no` is parsed by the setting that it belongs to."""
    try:
        return YAML(typ="base").load(source)
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{origin}, line {mark.line + 1}" if mark else origin
        raise SnapensError(f"Cannot read {location}: {getattr(error, 'problem', error)}.") from error


def read_study(path: Path, overrides: Sequence[Sequence[str]] = ()) -> list[Settings]:
    """Return each run's settings, in order. A scalar is shared, a list is an axis, and `grids` lists several grids."""
    with files.translate_read_errors(path, "A study is a YAML file, such as params/quick.yaml."):
        if path.stat().st_size > MAX_BYTES:
            raise SnapensError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a study file.")
        shared = _validate_mapping(parse_yaml(path.read_bytes(), path), path)
    grids = shared.pop("grids", [{}])
    if not isinstance(grids, list) or not grids:
        raise SnapensError(f"{path}: grids must be a list of at least one group of settings.")
    pairs = [(name, parse_yaml(value, name) if value[:1] == "[" else value) for name, value in overrides]
    axes = [_parse_axes(shared | _validate_mapping(grid, path) | _normalize_keys(pairs, "-p")) for grid in grids]
    run_count = sum(math.prod(map(len, grid.values())) for grid in axes)
    if run_count > MAX_RUNS:
        raise SnapensError(f"{path} requests {run_count:,} runs, and the limit is {MAX_RUNS:,}.")
    points = (dict(zip(grid, values, strict=True)) for grid in axes for values in itertools.product(*grid.values()))
    return list(dict.fromkeys(map(Settings.parse, points)))


def _validate_mapping(content: object, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise SnapensError(f"{path} must hold lines of `setting: value`, with a space after the colon.")
    return _normalize_keys(list(content.items()), path)


def _normalize_keys(pairs: Sequence[tuple[Any, Any]], origin: object) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        name = re.sub(r"[- ]", "_", str(key).strip().lower())
        if name in values:
            raise SnapensError(f"{origin} gives {name} twice. To run several values, list them: [a, b].")
        values[name] = value
    return values


def _parse_axes(grid: Mapping[str, Any]) -> dict[str, list[str | None]]:
    axes = {name: value if isinstance(value, list) else [value] for name, value in grid.items()}
    for name, values in axes.items():
        if not values:
            raise SnapensError(f"{name} is an empty list. Give it a value, or omit it to get the default.")
        if not all(isinstance(value, str) for value in values):
            raise SnapensError(f"{name} must be one value or a flat list of values.")
    return {name: [None if value in ("null", "~") else value for value in values] for name, values in axes.items()}


def plan_jobs(study: Sequence[Settings], output_directory: Path, download: bool = True) -> list[Job]:
    """Validate every run against its data, and locate its directory. Nothing is written there."""

    load_cached = functools.lru_cache(maxsize=1)(load_dataset)

    @functools.cache
    def describe_dataset(dataset: str, holdout: int, image_size: int) -> tuple[int, str]:
        if not download and dataset in cifar.RELEASES and not cifar.find_local_copy(dataset):
            return cifar.TRAIN_SIZE - holdout, cifar.RELEASES[dataset].fingerprint
        data = load_cached(dataset, image_size=image_size).hold_out(holdout)
        return len(data.train), data.fingerprint

    jobs, validated = {}, set()
    for settings in sorted(study, key=lambda settings: (settings.dataset, settings.image_size)):
        train_size, fingerprint = describe_dataset(settings.dataset, settings.holdout, settings.image_size)
        budget = (train_size, settings.batch_size, settings.epochs, settings.cycles, settings.strategy)
        if budget not in validated:
            settings.plan(train_size)
            validated.add(budget)
        jobs[settings] = Job(settings, locate_run(output_directory, settings, fingerprint), fingerprint)
    by_hash: dict[str, Job] = {}
    for job in map(jobs.__getitem__, study):
        first = by_hash.setdefault(job.run.name.rpartition("-")[2], job)
        for name in ("precision", "splits"):
            if getattr(first.settings, name) != getattr(job.settings, name):
                raise SnapensError(
                    f"Two runs differ only in {name}, so they would share {first.run.folder}. "
                    "Put them in separate grids, each with its own `label`."
                )
    return list(by_hash.values())


def locate_run(output_directory: files.PathLike, settings: Settings, fingerprint: str) -> Run:
    """Like `Run.locate`, but raise rather than retrain where the default of `mirror` used to give another run."""
    run = Run.locate(output_directory, settings, fingerprint)
    is_default = "mirror" not in settings.model_fields_set and settings.dataset not in NAMED_DATASETS
    if is_default and settings.recipe_config.horizontal_flip and not run.is_started:
        flipped = Run.locate(output_directory, settings.model_copy(update={"mirror": True}), fingerprint)
        if flipped.is_started:
            raise SnapensError(
                f"{flipped.folder} is this run with horizontal flips, which are off by default for your own data. "
                "Pass `-p mirror true` to keep it, or `-p mirror false` to train without flips."
            )
    return run


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return `runs`, the requested directory names, and `fingerprints`, the latest requested ones per dataset."""
    path = directory / MANIFEST
    return {"runs": [], "fingerprints": {}} | (files.read_json(path, "Delete it.") if path.exists() else {})


def update_manifest(directory: Path, names: Sequence[str], fingerprints: Mapping[str, Sequence[str]]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".study.lock"):
        manifest = read_manifest(directory)
        runs = list(dict.fromkeys([*manifest["runs"], *names]))
        files.write_json(directory / MANIFEST, {"runs": runs, "fingerprints": manifest["fingerprints"] | fingerprints})


def list_requested_runs(directory: Path) -> list[Run]:
    studies = sorted(path.parent for path in directory.rglob(MANIFEST))
    return [Run(study / name) for study in studies for name in read_manifest(study)["runs"]]
