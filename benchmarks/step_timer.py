"""Our side of the training benchmarks: `python -m benchmarks.step_timer ARCHITECTURE STEPS RECIPE`.

It prints milliseconds per step over whole epochs of STEPS steps, with augmentation and history, as JSON. It follows
the protocol of torch_baselines.py: "ready" after the first epoch, and then it reads a line.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import write_noise
from snapens import build_model
from snapens.backend import find_device, keras
from snapens.datasets import load_dataset
from snapens.runs import RunWriter
from snapens.settings import Settings
from snapens.training import callbacks, driver
from snapens.training.batches import Batches
from snapens.training.loop import compile_training_model


def wait_for_turn(epoch: int, logs: object) -> None:
    if epoch == 0:
        print("ready", flush=True)
        sys.stdin.readline()


def time_epochs(architecture: str, step_count: int, recipe: str, directory: Path) -> float:
    options = {"architecture": architecture, "recipe": recipe, "epochs": 2 + find_device().is_gpu, "cycles": 1}
    settings = Settings.parse({**options, "mirror": recipe == "standard"})
    data = load_dataset(write_noise(str(directory / "noise.npz"), step_count * settings.batch_size))
    batches, schedule = Batches.for_settings(data, settings), settings.plan(len(data.train))
    network = build_model(architecture, recipe=recipe, pixel_statistics=data.pixel_statistics, seed=0)
    history = callbacks.HistoryLogger(schedule, RunWriter(directory), batches.batch_size)
    callback_list = [history, keras.callbacks.LambdaCallback(on_epoch_end=wait_for_turn)]
    model, steps_per_call = compile_training_model(network, settings), driver.choose_steps_per_call(batches)
    driver.run_epochs(model, batches, schedule, range(settings.epochs), callback_list, steps_per_call)
    return 1000 * min(row["seconds"] for row in history.rows[1:]) / step_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(
            json.dumps({"ours": time_epochs(sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(temporary))}), flush=True
        )
