"""How much sooner params/fast.yaml beats the paper's error than the reference set-up would finish.

Its four runs take an hour, so they stay in runs/fast, and finished ones are not trained again.
"""

import sys

import numpy as np

from benchmarks.measuring import REPOSITORY_ROOT, format_spread, run_snapens
from benchmarks.training import time_plain_keras
from snapens import compare, load_ensemble
from snapens.backend import keras
from snapens.datasets import load_dataset
from snapens.models.inference import predict_outputs
from snapens.models.storage import assign_weights
from snapens.predictions import softmax
from snapens.report.experiments import Experiment, load_experiments
from snapens.runs import Run

REFERENCE_IMAGES = 200 * 50_000
OUTPUT_DIRECTORY = REPOSITORY_ROOT / "runs/fast"
RUNS = [("cifar10", 0), ("cifar10", 1), ("cifar10", 2), ("cifar100", 0)]


def run_fast_study(dataset: str, seeds: int | list[int]) -> Experiment:
    run_snapens("run", REPOSITORY_ROOT / "params/fast.yaml", "--out", OUTPUT_DIRECTORY, dataset=dataset, seed=seeds)
    return load_experiments(OUTPUT_DIRECTORY).set_index("dataset").loc[dataset]


def compute_error_without_flips(run: Run) -> float:
    ensemble, test = load_ensemble(run.folder), load_dataset(run.info["settings"]["dataset"]).splits["test"]
    network, logits = next(layer for layer in ensemble.network.layers if isinstance(layer, keras.Model)), []
    for member in ensemble.members.values():
        assign_weights(network, member)
        logits.append(predict_outputs(network, test.x[test.order]))
    return float(compare(softmax(np.stack(logits, 1)), "pooled", labels=test.y[test.order])["error"]["pooled"])


def main() -> None:
    speeds = []
    for dataset, seed in RUNS:
        run_fast_study(dataset, seed)
        speeds.append(time_plain_keras("wrn-16-4", 4))
        print(f"After {dataset}, seed {seed}: {speeds[-1]:.1f} images per second", file=sys.stderr)
    baseline = REFERENCE_IMAGES / np.median(speeds)
    print(
        f"The reference wrn-16-4: {format_spread(speeds)} images per second; extrapolated to 200 epochs, "
        f"{baseline:.0f} s"
    )
    print("| Data | Seed | `pooled` | Last snapshot | `pooled`, no flips | Seconds | Times sooner |")
    print("|---" * 7 + "|")
    for _, experiment in load_experiments(OUTPUT_DIRECTORY).iterrows():
        for seed, run in experiment.runs.items():
            errors = [experiment.scores[seed]["validation", method, "error"] for method in ("pooled", "last")]
            cells = [f"{error:.2f}" for error in (*errors, compute_error_without_flips(run))]
            cells += [f"{number:.0f}" for number in (run.info["seconds"], baseline / run.info["seconds"])]
            print(f"| {experiment.data} | {seed} | {' | '.join(cells)} |", flush=True)
