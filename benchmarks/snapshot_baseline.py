"""The CIFAR-10 error that torchensemble reaches in twice the time of params/fast.yaml.

Its network and rate are chosen on held-out training images, in trials of two epochs. All this takes 40 minutes, so
each trial's result is kept in runs/snapshot-peer.
"""

import math
import subprocess
from collections.abc import Sequence

import numpy as np

from benchmarks.measuring import REPOSITORY_ROOT
from benchmarks.time_to_error import run_fast_study
from snapens import build_model, compare, files
from snapens.datasets import load_dataset

RATES = {"cnn-8-16": (0.05, 0.1, 0.2), "wrn-16-1": (0.1,)}


def run_trial(network: str, learning_rate: float, epochs: int, split: str) -> Sequence[float]:
    """Its seconds, and the lower error of its own averaging and our `pooled`."""
    kept = REPOSITORY_ROOT / "runs/snapshot-peer" / f"{network}-{learning_rate}-{epochs}-{split}.json"
    if not kept.exists():
        data = load_dataset("cifar10", holdout=5000 if split == "holdout" else 0)
        train, scored = data.train, data.splits[split]
        kernel, bias = build_model("cnn-8-16", images=train.x[train.order]).get_weights()[:2]
        np.savez("task.npz", x=train.x, y=train.y, scored=scored.x, kernel=kernel, bias=bias)
        command = [
            REPOSITORY_ROOT / ".venv-torch/bin/python",
            REPOSITORY_ROOT / "benchmarks/torch_snapshots.py",
            "task.npz",
            network,
        ]
        seconds = float(subprocess.check_output([*command, str(learning_rate), str(epochs)], stderr=subprocess.DEVNULL))
        errors = compare(np.load("members.npy"), "pooled", labels=scored.y)["error"]
        files.write_json(kept, {"seconds": seconds, "error": errors[["average", "pooled"]].min()})
    result = files.read_json(kept, "Delete it.")
    print(
        f"{network}, rate {learning_rate}, {epochs} epochs: {result['error']:.2f}% {split} error in "
        f"{result['seconds']:.0f} s"
    )
    return result["seconds"], result["error"]


def main() -> None:
    ours = run_fast_study("cifar10", [0, 1, 2])
    seconds = np.mean([run.info["seconds"] for run in ours.runs.values()])
    network, learning_rate = min(
        ((network, learning_rate) for network, rates in RATES.items() for learning_rate in rates),
        key=lambda choice: run_trial(*choice, 2, "holdout")[1],
    )
    images_per_second = 2 * 45_000 / run_trial(network, learning_rate, 2, "holdout")[0]
    run_trial(network, learning_rate, 2 * math.ceil(seconds * images_per_second / 50_000), "test")
    print(f"Ours: {ours['validation.pooled']:.2f}% in {seconds:.0f} s")
