"""Small data, runs and commands that several test files use."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from snapens.datasets import load_dataset
from snapens.predictions import softmax
from snapens.runs import Run
from snapens.settings import Settings

REPOSITORY_ROOT = Path(__file__).parents[1]
FIXTURE = REPOSITORY_ROOT / "tests" / "fixtures" / "format-1"
# 6 steps an epoch, so the first of the 2 snapshots falls in the middle of one.
TINY = {"architecture": "densenet-7-2", "epochs": 3, "cycles": 2, "batch_size": 16, "precision": "float32", "splits": 2}


def make_tiny_arrays(train=100, test=30, seed=0):
    """Noisy images with one bright channel, which is their class."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        y = np.arange(count) % 3
        x = rng.integers(0, 200, (count, 8, 8, 3)) + 40 * np.eye(3, dtype=int)[y][:, None, None]
        arrays |= {f"x_{split}": x.astype(np.uint8), f"y_{split}": y}
    return arrays


def write_tiny(path, **changes):
    np.savez(path, **{**make_tiny_arrays(), **changes})
    return str(path)


def prepare_run(output_directory, **arguments):
    """The arguments of `train`, made as 01_train makes them."""
    from snapens import build_model
    from snapens.training.batches import Batches

    settings = Settings.parse({**TINY, **arguments})
    data = load_dataset(settings.dataset, settings.holdout)
    options = {"recipe": settings.recipe, "pixel_statistics": data.pixel_statistics, "seed": settings.seed}
    options["images"] = data.train.x
    return {
        "model": build_model(settings.architecture, data.input_shape, len(data.classes), **options),
        "batches": Batches.for_settings(data, settings),
        "plan": settings.plan(len(data.train)),
        "folder": Run.locate(output_directory, settings, data.fingerprint).folder,
        "settings": settings,
    }


def train_tiny(output_directory, **arguments):
    from snapens.training.loop import train

    return train(**prepare_run(output_directory, **arguments))


def interrupt_after_epoch(epoch, output_directory, **arguments):
    """Leave a run as a crash just after that epoch's checkpoint would, with a checkpoint in every epoch."""
    from snapens.training.checkpoints import Checkpointer
    from snapens.training.loop import train

    original = Checkpointer.on_epoch_end

    def save_and_interrupt(checkpointer, index, logs=None):
        original(checkpointer, index, logs)
        if index + 1 == epoch:
            raise KeyboardInterrupt

    prepared = prepare_run(output_directory, **arguments)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("snapens.training.checkpoints.CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(Checkpointer, "on_epoch_end", save_and_interrupt)
        train(**prepared)
    return Run(prepared["folder"])


def make_noisy_members(examples=200, members=3, classes=4, seed=0, skill=1.5):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    signal = np.eye(classes)[labels][:, None] * np.reshape(skill, (-1, 1))
    return softmax(signal + rng.normal(size=(examples, members, classes))), labels


def format_options(**settings):
    return [word for name, value in settings.items() for word in ("-p", name, str(value))]


def start_command(*arguments, **popen):
    command = [sys.executable, "-m", "snapens", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen)


def wait_for_command(process):
    stdout, stderr = process.communicate(timeout=400)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (actual := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return actual


def assert_same_run(run, other):
    for split in other.splits:
        np.testing.assert_array_equal(run.logits(split), other.logits(split))
    columns = ["epoch", "loss", "accuracy", "first_rate", "last_rate"]
    assert run.history[columns].equals(other.history[columns])
