"""The cost of predicting: the choices on one Fashion-MNIST run, a frozen backbone, and a single example."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import snapens
from benchmarks.measuring import REPOSITORY_ROOT, TORCH_PYTHON, compare_timings, format_spread
from benchmarks.members import load_fashion_mnist
from snapens.analysis.metrics import compute_metrics
from snapens.backend import keras
from snapens.own_model.ensemble import Ensemble

layers = keras.layers
RUN_DIRECTORY = REPOSITORY_ROOT / "runs/serving"  # kept, since it trains for minutes


def build_cnn() -> keras.Model:
    stack = [keras.Input((28, 28, 1)), layers.Rescaling(1 / 255)]
    for width in (16, 32):
        stack += [
            layers.Conv2D(width, 3, padding="same"),
            layers.MaxPool2D(),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
        ]
    return keras.Sequential(
        [*stack, layers.Flatten(), layers.Dense(128, "relu"), layers.Dropout(0.3), layers.Dense(10)]
    )


def time_after_warm_up(*candidates: Callable[[], object]) -> np.ndarray:
    return compare_timings(*candidates, rounds=6)[:, 1:]


def measure_megabytes(ensemble: Ensemble) -> float:
    return ensemble.export("export.keras").stat().st_size / 1e6


def compare_choices() -> Ensemble:
    (x, y), (x_test, y_test) = load_fashion_mnist("train"), load_fashion_mnist("t10k")
    keras.utils.set_random_seed(0)
    options = {"epochs": 20, "batch_size": 128, "validation_split": 1 / 12, "folder": RUN_DIRECTORY}
    ensemble = snapens.fit(build_cnn(), x[..., None], y, **options)
    choices = {
        "All 5 members": (ensemble, False),
        "Early exit": (ensemble, True),
        "Last 2": (ensemble.last(2), False),
        "Averaged weights of the last 2": (ensemble.average_weights(x[:55_000], last=2), False),
        "One snapshot": (ensemble.last(1), False),
    }
    calls = [lambda one=one, flag=flag: one.predict_proba(x_test, flag) for one, flag in choices.values()]
    seconds, rows = time_after_warm_up(*calls), {}
    for (name, (one, _)), call, times in zip(choices.items(), calls, seconds, strict=True):
        metrics = compute_metrics(call(), y_test)[0]
        rows[name] = [metrics["error"], metrics["log_loss"], np.median(times), measure_megabytes(one)]
    print(pd.DataFrame(rows, ["Error, %", "Log-loss", "Seconds", "File, MB"]).T.round(3).to_markdown())
    torch_seconds = float(subprocess.check_output([TORCH_PYTHON, REPOSITORY_ROOT / "benchmarks/torch_serving.py"]))
    print(
        f"Early exit is {format_spread(seconds[0] / seconds[1])} times faster than all members, and "
        f"{format_spread(torch_seconds / seconds[1])} than torchensemble"
    )
    return ensemble


def time_single_example(ensemble: Ensemble) -> None:
    x, networks = np.zeros((1, 28, 28, 1), np.float32), [build_cnn() for _ in ensemble.members]
    members, ours = time_after_warm_up(
        lambda: [network.predict_on_batch(x) for network in networks * 100],
        lambda: [ensemble.predict(x) for _ in range(100)],
    )
    print(f"One example: {format_spread(ours / members)} times predict_on_batch on each member")


def compare_frozen_backbone() -> None:
    """The backbone has random weights, on which size and time do not depend."""
    backbone = keras.applications.MobileNetV2((96, 96, 3), include_top=False, weights=None, pooling="avg")
    backbone.trainable = False
    model = keras.Sequential([keras.Input((96, 96, 3)), backbone, layers.Dense(10)])
    model.save("one.keras")
    x = np.random.default_rng(0).random((512, 96, 96, 3), np.float32)
    ensemble = snapens.fit(model, x[:160], np.arange(160) % 10, epochs=5, folder="frozen")
    one, ours = time_after_warm_up(lambda: model.predict(x, verbose=0), lambda: ensemble.predict_proba(x))
    size_ratio = measure_megabytes(ensemble) / (Path("one.keras").stat().st_size / 1e6)
    print(f"Frozen MobileNetV2 against one model: size {size_ratio:.2f}, time {format_spread(ours / one)}")


def main() -> None:
    time_single_example(compare_choices())
    compare_frozen_backbone()
