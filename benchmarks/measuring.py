"""Clocks and synthetic inputs that the benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from snapens.predictions import Predictions, softmax

REPOSITORY_ROOT = Path(__file__).parents[1]
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", REPOSITORY_ROOT / ".venv-torch/bin/python")


def time_call(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_timings(*candidates: Callable[[], object], rounds: int = 3) -> np.ndarray:
    """(candidates, rounds) of seconds."""
    return np.array([[time_call(candidate) for candidate in candidates] for _ in range(rounds)]).T


def format_spread(values: Sequence[float] | np.ndarray) -> str:
    return f"{np.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def run_snapens(*arguments: object, check: bool = True, **settings: object) -> None:
    options = [word for name, value in settings.items() for word in ("-p", name, str(value))]
    done = subprocess.run(
        [sys.executable, "-m", "snapens", *map(str, arguments), *options], capture_output=True, text=True, check=False
    )
    if check and done.returncode:
        sys.exit(done.stderr)


def measure_peak_gibibytes(module: str, function: str) -> float:
    """Of a fresh process that calls one of the benchmarks' functions."""
    code = f"from benchmarks.{module} import {function}; {function}(); print(open('/proc/self/status').read())"
    status = subprocess.check_output(
        [sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT)}, text=True
    )
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**20


def write_noise(path: str, train: int, test: int = 10, classes: int = 10, image_size: int = 32) -> str:
    """Speed does not depend on what the images show."""
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", train), ("test", test)):
        arrays[f"x_{split}"] = rng.integers(256, size=(count, image_size, image_size, 3), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % classes
    np.savez(path, **arrays)
    return path


def make_confident_logits(
    examples: int, members: int = 5, classes: int = 100, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Sharp enough that their softmax holds denormal numbers, and wrong about a quarter of the time."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    logits = rng.standard_normal((examples, members, classes), np.float32)
    logits += 2 * rng.standard_normal((examples, 1, classes), np.float32)
    logits[np.arange(examples), :, labels] += 7
    logits *= 6
    return logits, labels


def make_confident_predictions(examples: int, members: int = 5, classes: int = 100, seed: int = 0) -> Predictions:
    logits, labels = make_confident_logits(examples, members, classes, seed)
    return Predictions(softmax(logits), labels)
