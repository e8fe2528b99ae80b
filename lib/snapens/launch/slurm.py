"""A study as a Slurm job array."""

import logging
import re
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from snapens.errors import SnapensError
from snapens.launch.local import run_locally
from snapens.progress import logger
from snapens.studies import Job

MAX_TIMEOUTS = 1000
ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001
_FORMS = {"partition": (r"[\w.,-]+", "gpu"), "memory": (r"[1-9]\d*[KMGT]?", "8G")}


@dataclass(frozen=True)
class SlurmOptions:
    log_directory: Path
    partition: str | None
    gpus: int
    cpus: int
    memory: str
    minutes: int
    max_parallel: int | None

    def __post_init__(self) -> None:
        for name, (form, example) in _FORMS.items():  # these go into the job script
            if (value := getattr(self, name)) is not None and not re.fullmatch(form, value):
                raise SnapensError(f"--{name} cannot be {value!r}. It looks like {example}.")
        if re.search(r"[%\\\x00-\x1f]", logs := str(self.log_directory)):
            raise SnapensError(f"Slurm cannot keep logs in {logs!r}. Choose an --out without % or \\ in its path.")
        if self.gpus > 1:
            raise SnapensError(f"--gpus must be 0 or 1, since a run uses one GPU; got {self.gpus}.")
        if not shutil.which("sbatch"):
            raise SnapensError("--slurm needs Slurm's sbatch, which is not on the PATH. On one machine, use --jobs.")


class _Task(submitit.helpers.Checkpointable):
    """submitit requeues this when Slurm pre-empts it or its time is nearly up, and the run then resumes."""

    def __call__(self, job: Job) -> str | None:
        # Slurm's warning reaches every process. The kernel inherits this, or its death would pass for a failed run.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return run_locally([job])[0]


def run_on_slurm(jobs: Sequence[Job], options: SlurmOptions) -> list[str | None]:
    logging.getLogger("submitit").setLevel(logging.ERROR)  # it warns on standard output where sacct is off
    executor = submitit.SlurmExecutor(options.log_directory, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name="snapens",
        partition=options.partition,
        gres=f"gpu:{options.gpus}" if options.gpus else None,
        cpus_per_task=options.cpus,
        mem=options.memory,
        time=options.minutes,
        signal_delay_s=30,
        array_parallelism=options.max_parallel or ARRAY_SIZE,
        stderr_to_stdout=True,
        srun_args=[f"--cpus-per-task={options.cpus}"],  # Slurm 22.05 to 23.02 does not pass it on to srun
        additional_parameters={"requeue": True},
    )
    submitted = []
    try:
        for start in range(0, len(jobs), ARRAY_SIZE):
            submitted += executor.map_array(_Task(), jobs[start : start + ARRAY_SIZE])
        logger.info(
            "Submitted %d runs as job %s; logs are in %s", len(jobs), submitted[0].job_id, options.log_directory
        )
        return [_wait_for_failure(job, task) for job, task in zip(jobs, submitted, strict=True)]
    except (FailedJobError, FailedSubmissionError) as error:
        raise SnapensError(f"Slurm rejected the study: {error}") from error
    except KeyboardInterrupt:
        arrays = " ".join(dict.fromkeys(task.job_id.partition("_")[0] for task in submitted))
        logger.warning("The jobs continue in Slurm. To stop them too: scancel %s", arrays)
        raise


def _wait_for_failure(job: Job, task: submitit.Job[str | None]) -> str | None:
    try:
        # submitit counts a suspended job as finished, and would raise for its missing result.
        while not task.done() or (task.state == "SUSPENDED" and not task.paths.result_pickle.exists()):
            time.sleep(1)
        failure = task.result()
    except UncompletedJobError:
        failure = f"Slurm job {task.job_id} did not complete; see {task.paths.stdout}"
    if failure:
        logger.error("%s failed: %s", job.run.name, failure)
    return failure
