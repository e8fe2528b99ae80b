import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    REPOSITORY_ROOT,
    TINY,
    assert_same_run,
    format_options,
    start_command,
    train_tiny,
    wait_for_command,
    wait_until,
)

from snapens.runs import find_runs

# The tiny run writes 15 files and makes 18 steps.
_rng = random.Random(0)
MOMENTS = [("write", n) for n in _rng.sample(range(1, 16), 12)] + [("step", n) for n in _rng.sample(range(1, 19), 8)]
_rng.shuffle(MOMENTS)


@pytest.mark.parametrize(
    ("kind", "moment"), [*MOMENTS[:3], *(pytest.param(*moment, marks=pytest.mark.slow) for moment in MOMENTS[3:])]
)
def test_killed_run_resumes_exactly(tiny_dataset, reference_run, kind, moment):
    killed = subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "tests/killed_run.py", tiny_dataset, kind, str(moment)], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    assert_same_run(train_tiny("runs", dataset=tiny_dataset), reference_run)
    assert not list(Path("runs").rglob(".partial*"))


def is_terminated(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop_in_training(arguments, stop):
    before = set(Path().rglob("checkpoints/0*.npz"))
    process = start_command(*arguments)
    wait_until(lambda: set(Path().rglob("checkpoints/0*.npz")) - before)
    children = psutil.Process(process.pid).children(recursive=True)
    assert children
    process.send_signal(stop)
    wait_until(lambda: process.poll() is not None and all(map(is_terminated, children)), timeout=20)
    return wait_for_command(process)


def test_stopped_study_leaves_no_process_and_resumes_once(tiny_dataset):
    settings = {"dataset": tiny_dataset, "epochs": 90}
    arguments = ["run", *format_options(**{**TINY, **settings})]
    for stop in (signal.SIGINT, signal.SIGTERM):
        result = stop_in_training(arguments, stop)
        assert result.returncode == 130
        assert "same command again to resume" in result.stderr
        assert "Traceback" not in result.stderr
    stop_in_training(arguments, signal.SIGKILL)
    (run,) = find_runs(Path("runs"))
    assert run.is_started and not run.is_trained

    results = [wait_for_command(process) for process in [start_command(*arguments), start_command(*arguments)]]
    assert [result.returncode for result in results] == [0, 0], results
    assert sum(result.stderr.count("resuming after epoch") for result in results) == 1
    assert_same_run(run, train_tiny("whole", **settings))


@pytest.mark.slow
def test_eight_jobs_start_at_once(tiny_dataset):
    arguments = {**TINY, "dataset": tiny_dataset, "seed": list(range(8))}
    result = wait_for_command(start_command("run", "--jobs", 8, *format_options(**arguments)))
    assert result.returncode == 0, result.stderr
    assert sum(bool(run.scoring) for run in find_runs(Path("runs"))) == 8
