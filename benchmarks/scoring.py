"""The ensemblers and the two notebooks that need no training, at CIFAR-100's size."""

import json
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import (
    REPOSITORY_ROOT,
    compare_timings,
    format_spread,
    make_confident_logits,
    make_confident_predictions,
    measure_peak_gibibytes,
    run_snapens,
    time_call,
)
from snapens import ensembler
from snapens.ensemblers import ENSEMBLERS
from snapens.launch.kernels import execute_notebook
from snapens.predictions import Predictions
from snapens.report.publishing import publish_run
from snapens.runs import Run, RunWriter


def run_ensembler(name: str, fit_data: Predictions, queries: Predictions) -> None:
    ensembler(name).fit(fit_data.probs, fit_data.labels).predict_proba(queries.probs)


def run_local() -> None:
    run_ensembler("local", make_confident_predictions(50_000), make_confident_predictions(10_000, seed=1))


def time_local_and_buckets() -> None:
    work = (make_confident_predictions(50_000), make_confident_predictions(10_000, seed=1))
    examples, queries = (np.random.default_rng(0).random((count, 500), np.float32) for count in (50_000, 10_000))
    output_directory = np.empty((1000, 50_000), np.float32)

    def multiply_matrices() -> None:
        for block in np.split(queries, 10):
            np.matmul(block, examples.T, out=output_directory)

    product, local, buckets = compare_timings(
        multiply_matrices, partial(run_ensembler, "local", *work), partial(run_ensembler, "buckets", *work)
    )
    print(f"local: {format_spread(local)} s, {format_spread(local / product)} times its bare matrix product")
    print(f"local, peak memory of the process: {measure_peak_gibibytes('scoring', 'run_local'):.2f} GiB")
    print(f"buckets: {format_spread(local / buckets)} times faster than local")


def time_notebooks() -> None:
    run = Run(shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/format-1", Path("one")))
    info = run.info
    (run.folder / "scoring.json").unlink()
    info["data"]["sizes"] = {"train": 50_000, "test": 10_000}
    (run.folder / "run.json").write_text(json.dumps({**info, "snapshots": 5}))
    for split, size in info["data"]["sizes"].items():
        logits, labels = make_confident_logits(size, seed=size)
        averages = {"swa_last_2": logits[:, -2:].mean(axis=1), "swa_all": logits.mean(axis=1)}
        RunWriter(run.folder).write_split(
            split, {"logits": logits, "labels": labels, "rows": np.arange(size), **averages}
        )
    print(f"02_ensemble: {time_call(lambda: execute_notebook('02_ensemble', run.folder, {'folder': 'one'}, {})):.1f} s")
    for number in range(30):
        strategy = ("snapshot", "single", "independent")[number % 3]
        settings = {**info["settings"], "strategy": strategy, "seed": number // 3 % 2, "epochs": 10 + number // 6}
        copy = publish_run(run, Path("many") / str(number), with_logits=False)
        (copy.folder / "run.json").write_text(json.dumps({**info, "snapshots": 5, "settings": settings}))
    print(f"snapens report on 30 runs: {time_call(lambda: run_snapens('report', 'many')):.1f} s")


def measure_cost(name: str, *shape: int) -> np.ndarray:
    work = partial(run_ensembler, name, make_confident_predictions(*shape), make_confident_predictions(*shape, seed=1))
    tracemalloc.start()
    work()
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([compare_timings(work).min(), memory])


def measure_growth() -> None:
    larger = {"examples": (20_000, 5, 20), "members": (2000, 50, 20), "classes": (2000, 5, 200)}
    table = {
        name: {
            axis: "{:.0f}, {:.0f}".format(*measure_cost(name, *shape) / measure_cost(name, 2000, 5, 20))
            for axis, shape in larger.items()
        }
        for name in ENSEMBLERS
    }
    print("Growth of time, memory with ten times the:\n" + pd.DataFrame(table).T.to_markdown())


def main() -> None:
    time_local_and_buckets()
    time_notebooks()
    measure_growth()
