"""Taking one run from its current status to scored."""

from collections.abc import Mapping

from snapens.analysis.versions import is_scoring_current
from snapens.errors import SnapensError
from snapens.launch.sources import find_notebook, has_code_changed
from snapens.progress import logger
from snapens.runs import RunWriter
from snapens.studies import Job


def get_job_status(job: Job) -> str:
    """Return "new", "resumable", "edited", "trained" or "scored"."""
    run = job.run
    if not run.is_trained:
        return "resumable" if run.is_started else "new"
    if job.fingerprint and has_code_changed("01_train", "train", run.folder):
        return "edited"
    if job.settings.diagnostics and run.info["snapshots"] > 1 and not run.has_file("landscape.csv"):
        return "resumable"
    is_current = run.info and is_scoring_current(run.scoring, job.settings.splits)
    return "scored" if is_current and not has_code_changed("02_ensemble", "score_run", run.folder) else "trained"


def validate_not_edited(job: Job, status: str) -> None:
    if status == "edited":
        raise SnapensError(
            f"The code of {find_notebook('01_train')} has changed since it trained {job.run.folder}. To train the new "
            "code, pass `-p label NAME` or delete that directory. If the change does not affect training, delete "
            "that directory's 01_train.ipynb."
        )


def run_job(job: Job, environment: Mapping[str, str]) -> str | None:
    """Execute the notebooks that the run still needs. Return the error message if it fails."""
    from snapens.launch import kernels

    directory = job.run.folder
    try:
        with RunWriter(directory).hold_lock("notebooks", kernels.stop_event.is_set):
            if get_job_status(job) in ("new", "resumable"):
                parameters = {**job.settings.model_dump(), "out": str(directory.parent)}
                kernels.execute_notebook("01_train", directory, parameters, environment)
                if not job.run.is_trained:
                    raise SnapensError("01_train ended without training this run. Did its data change meanwhile?")
            if get_job_status(job) != "scored":
                parameters = {"folder": str(directory), "splits": job.settings.splits}
                kernels.execute_notebook("02_ensemble", directory, parameters, environment)
    except (SnapensError, OSError) as error:
        if not kernels.stop_event.is_set():
            logger.error("%s failed: %s", job.run.name, error)
        return str(error)
    return None
