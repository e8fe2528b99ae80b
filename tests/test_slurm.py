"""Against the real Slurm that `make test-slurm` starts."""

import subprocess
from pathlib import Path

import pytest
from helpers import TINY, assert_same_run, format_options, start_command, train_tiny, wait_for_command, wait_until

from snapens.runs import find_runs

pytestmark = pytest.mark.slurm
ON_SLURM = ["run", "--slurm", "--cpus", 2, "--memory", "2G"]


def read_logs():
    return "".join(path.read_text() for path in Path().rglob("slurm/*.out"))


def test_preempted_job_resumes(tiny_dataset):
    arguments = {"dataset": tiny_dataset, "epochs": 200, "label": "$(touch sprung)"}
    output_directory = Path("a b; $(touch sprung)")
    study = start_command(
        *ON_SLURM,
        "--partition",
        "main",
        "--out",
        output_directory,
        *format_options(**{**TINY, **arguments}, alpha0="[0.1, 1e30]"),
    )
    wait_until(lambda: any(output_directory.rglob("checkpoints/0*.npz")))
    subprocess.run(["srun", "--partition", "urgent", "--cpus-per-task", "2", "true"], check=True)
    result = wait_for_command(study)
    assert (result.returncode, result.stdout) == (1, f"{output_directory}/report.html\n"), result.stderr + read_logs()
    assert "diverged" in result.stderr
    assert "resuming after epoch" in read_logs()
    assert not list(Path().rglob("sprung"))
    (run,) = (run for run in find_runs(output_directory) if run.is_trained)
    assert_same_run(run, train_tiny("whole", **arguments))


def test_timed_out_job_is_requeued(tiny_dataset):
    study = start_command(
        *ON_SLURM, "--time", 2, *format_options(**{**TINY, "dataset": tiny_dataset, "epochs": 100_000})
    )
    try:
        wait_until(lambda: "resuming after epoch" in read_logs(), timeout=400)
    finally:
        study.terminate()
        subprocess.run(["scancel", "--name", "snapens"], check=True)
    assert "scancel" in wait_for_command(study).stderr


def test_slurm_rejection_is_reported(tiny_dataset):
    result = wait_for_command(
        start_command(*ON_SLURM, "--partition", "nowhere", *format_options(**TINY, dataset=tiny_dataset))
    )
    assert result.returncode == 1
    assert "invalid partition" in result.stderr.lower()
    assert "Traceback" not in result.stderr
