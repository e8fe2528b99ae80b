"""What a CIFAR-sized run costs besides its training steps."""

from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import measure_peak_gibibytes, run_snapens, time_call, write_noise
from snapens.datasets import load_dataset
from snapens.runs import find_runs
from snapens.settings import Settings


def train_short_run() -> None:
    """All the data is in memory, but only a part is trained on and scored."""
    from snapens import build_model
    from snapens.training.batches import Batches
    from snapens.training.loop import train

    complete = load_dataset("noise.npz")
    data = replace(complete, splits={name: split.select_ranks(slice(640)) for name, split in complete.splits.items()})
    settings = Settings.parse({"architecture": "wrn-22-4", "epochs": 2, "cycles": 2})
    model = build_model("wrn-22-4", classes=100, pixel_statistics=complete.pixel_statistics)
    train(model, Batches.for_settings(data, settings), settings.plan(640), "wide", settings)


def main() -> None:
    dataset = write_noise("noise.npz", 50_000, 10_000, classes=100)
    print(
        f"Peak memory, wrn-22-4 with CIFAR-100's size: {measure_peak_gibibytes('overhead', 'train_short_run'):.2f} GiB"
    )
    settings = {"dataset": dataset, "architecture": "wrn-16-1", "epochs": 1, "cycles": 5}
    command = time_call(lambda: run_snapens("run", **settings))
    (run,) = find_runs(Path("runs"))
    epoch = run.history["seconds"][0]
    for scope, total in (("the run's own seconds", run.info["seconds"]), ("the whole command", command)):
        rest = total - epoch
        print(f"Not steps, of {scope}: {rest:.0f} s, or {rest / (rest + 50 * epoch):.1%} extrapolated to 50 epochs")
