"""A whole study: its runs, then its report."""

from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from snapens.errors import SnapensError
from snapens.launch.jobs import get_job_status, validate_not_edited
from snapens.progress import logger
from snapens.runs import find_runs
from snapens.settings import Settings
from snapens.studies import Job, update_manifest

Runner = Callable[[Sequence[Job]], list[str | None]]


def run_study(jobs: Sequence[Job], output_directory: Path, runner: Runner) -> int:
    """Return the number of failed runs. One failure does not stop the others."""
    pending, fingerprints = [], dict[str, list[str]]()
    for job in jobs:
        validate_not_edited(job, status := get_job_status(job))
        pending += [job] * (status != "scored")
        fingerprints[job.settings.dataset] = sorted({*fingerprints.get(job.settings.dataset, ()), job.fingerprint})
    update_manifest(output_directory, [job.run.name for job in jobs], fingerprints)
    logger.info("Runs: %d in all, %d to do, in %s", len(jobs), len(pending), output_directory)
    return sum(map(bool, runner(pending))) if pending else 0


def rescore_runs(directory: Path, runner: Runner) -> int:
    """Score each trained run that has test logits and missing or stale scores. Return the number of failures."""
    if not directory.is_dir():
        raise SnapensError(f"There is no directory {directory}.")
    jobs = [
        Job(Settings(splits=(run.scoring or run.info["settings"]).get("splits", 20)), run)
        for run in find_runs(directory)
        if run.is_trained and "test" in run.splits
    ]
    pending = [job for job in jobs if get_job_status(job) != "scored"]
    return sum(map(bool, runner(pending))) if pending else 0


def write_report(directory: Path) -> Path:
    from snapens.launch.kernels import execute_notebook
    from snapens.report.page import write_page

    if not any(run.is_trained and run.scoring for run in find_runs(directory)):
        raise SnapensError(f"{directory} holds no finished run, so there is no report.")
    with FileLock(directory / ".report.lock"):
        parameters = {"folder": str(directory), "export": str(directory / "report")}
        write_page(execute_notebook("03_summary", directory, parameters, {}), directory / "report.html")
    return directory / "report.html"
