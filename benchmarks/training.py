"""Our images per second on the CPU, as a multiple of each baseline's. They take turns within each round."""

import json
import os
import subprocess
import sys

import pandas as pd

from benchmarks.measuring import REPOSITORY_ROOT, TORCH_PYTHON, format_spread

ROUND_COUNT = 2
STEP_COUNTS = {"wrn-16-1": 24, "wrn-16-2": 10, "wrn-16-4": 4}  # about five seconds each
TORCH_BASELINES = ("usual", "channels-last", "best", "torchensemble")


def time_script(*command: object) -> dict[str, float]:
    output = subprocess.check_output(list(map(str, command)), input="\n", text=True, cwd=REPOSITORY_ROOT)
    return {name: 128_000 / milliseconds for name, milliseconds in json.loads(output.splitlines()[-1]).items()}


def time_plain_keras(architecture: str, step_count: int) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "TF_ENABLE_ONEDNN_OPTS"}
    command = [sys.executable, "-m", "benchmarks.keras_baseline", architecture, str(step_count)]
    return float(subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment, stderr=subprocess.DEVNULL))


def time_round(architecture: str, step_count: int) -> dict[str, float]:
    return {
        **time_script(sys.executable, "-m", "benchmarks.step_timer", architecture, step_count, "standard"),
        **time_script(TORCH_PYTHON, "benchmarks/torch_baselines.py", architecture, step_count, *TORCH_BASELINES),
        "plain Keras, reference network": time_plain_keras(architecture, step_count),
    }


def main() -> None:
    table = {}
    for architecture, step_count in STEP_COUNTS.items():
        rounds = pd.DataFrame([time_round(architecture, step_count) for _ in range(ROUND_COUNT)])
        ratios = {name: format_spread(rounds["ours"] / rounds[name]) for name in rounds.columns.drop("ours")}
        table[architecture] = {"Ours, images per second": f"{rounds['ours'].median():.0f}", **ratios}
    print(pd.DataFrame(table).to_markdown())
