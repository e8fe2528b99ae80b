"""`snapens combine` on large inputs."""

import io
from contextlib import redirect_stdout

import numpy as np
import pandas as pd

from benchmarks.measuring import (
    compare_timings,
    format_spread,
    make_confident_predictions,
    measure_peak_gibibytes,
    run_snapens,
    time_call,
)
from snapens.cli import main as run_command

ROW_COUNT = 1_000_000


def combine_large_arrays() -> None:
    with redirect_stdout(io.StringIO()):
        if run_command(["combine", *(f"{member}.npy" for member in range(5)), "--labels", "labels.npy"]):
            raise SystemExit(1)


def time_large_arrays() -> None:
    members = make_confident_predictions(50_000, 5, 1000)
    np.save("labels.npy", members.labels)
    for member in range(5):
        np.save(f"{member}.npy", members.probs[:, member])
    peaks: list[float] = []
    seconds = time_call(lambda: peaks.append(measure_peak_gibibytes("blending", "combine_large_arrays")))
    print(f"50,000 examples, 5 members, 1,000 classes: {seconds:.0f} s, {peaks[0]:.2f} GiB")
    np.lib.format.open_memmap("huge.npy", "w+", np.float32, (10**7, 5000))  # a sparse file
    print(f"Rejecting 186 GiB: {time_call(lambda: run_snapens('combine', 'huge.npy', check=False)):.1f} s")


def time_apply() -> None:
    rng = np.random.default_rng(0)
    for name, row_count in (("fit", 10_000), ("new", ROW_COUNT)):
        labels, ids = rng.integers(2, size=row_count), rng.permutation(10 * row_count)[:row_count]
        for member in range(5):
            target = 1 / (1 + np.exp(rng.normal(1 - 2 * labels)))
            pd.DataFrame({"id": ids, "target": target}).to_csv(f"{name}{member}.csv", index=False)
        pd.DataFrame({"id": ids, "target": labels}).to_csv(f"{name}-labels.csv", index=False)
    fit_paths, new_paths = ([f"{name}{member}.csv" for member in range(5)] for name in ("fit", "new"))

    def read_and_write(write_count: int) -> None:
        for table in list(map(pd.read_csv, new_paths))[:write_count]:
            table.to_csv("copy.csv", index=False)

    arguments = ["combine", *fit_paths, "--labels", "fit-labels.csv", "--apply", *new_paths, "--output", "blend.csv"]
    *baselines, ours = compare_timings(
        lambda: read_and_write(5), lambda: read_and_write(1), lambda: run_snapens(*arguments)
    )
    print(f"--apply, start-up included: {np.median(ours):.1f} s")
    for name, seconds in zip(("all five", "one"), baselines, strict=True):
        print(f"Against pandas reading five files and writing {name}: {format_spread(ours / seconds)}")


def main() -> None:
    time_apply()
    time_large_arrays()
