"""Milliseconds per training step on one GPU, ours beside PyTorch's. All compile in parallel, and are timed in turn."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from benchmarks.measuring import REPOSITORY_ROOT, TORCH_PYTHON

EPOCH_STEPS = {"wrn-16-4": 390, "wrn-22-4": 390, "densenet-40-12": 781}
BASELINE_STEPS = 100


def list_commands() -> list[tuple[str, list[object]]]:
    commands = []
    for architecture, step_count in EPOCH_STEPS.items():
        baseline = [TORCH_PYTHON, "benchmarks/torch_baselines.py", architecture, BASELINE_STEPS]
        ours = [sys.executable, "-m", "benchmarks.step_timer", architecture, step_count, "standard"]
        commands += [
            (architecture, command) for command in (ours, [*baseline, "usual", "torchensemble"], [*baseline, "best"])
        ]
    return commands


def time_commands(commands: list[tuple[str, list[object]]]) -> pd.DataFrame:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": REPOSITORY_ROOT}
    start = time.perf_counter()
    processes = [subprocess.Popen(list(map(str, command)), **pipes) for _, command in commands]
    with ThreadPoolExecutor(len(processes)) as pool:
        ready_times = list(pool.map(lambda process: process.stdout.readline() and time.perf_counter(), processes))
    rows = []
    for (architecture, _), process, ready_time in zip(commands, processes, ready_times, strict=True):
        for name, milliseconds in json.loads(process.communicate("\n")[0] or "{}").items():
            rows.append((architecture, name, milliseconds, ready_time - start))
            print(*rows[-1], file=sys.stderr, flush=True)
    return pd.DataFrame(rows, columns=["architecture", "loop", "ms per step", "warm-up seconds"])


def main() -> None:
    from snapens.backend import find_device

    if not find_device().is_gpu:
        sys.exit("The gpu benchmark needs a GPU.")
    table = time_commands(list_commands())
    ours = table[table["loop"] == "ours"].set_index("architecture")["ms per step"]
    table["times ours"] = table["ms per step"] / table["architecture"].map(ours)
    print(table.round(2).to_markdown(index=False))
