"""Callbacks with one job each, for the step driver and for `model.fit`.

Overriding `on_train_batch_end` forces a host-device synchronization at every step, so only `on_train_batch_begin` is
used. On JAX each read of `self.model` reattaches all variables, so it is read only when there is work to do.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from snapens.backend import keras
from snapens.errors import SnapensError
from snapens.models.keras_internals import get_final_weights
from snapens.progress import create_progress_bar
from snapens.runs import RunWriter
from snapens.schedules import Plan

HISTORY_INTERVAL_SECONDS = 1


class ScheduleCallback(keras.callbacks.Callback):
    """Calls `on_step` with the number of completed steps of the schedule, before each batch and after each epoch."""

    def __init__(self, schedule: Plan, initial_epoch: int = 0) -> None:
        super().__init__()
        self.schedule, self.initial_epoch = schedule, initial_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch_start = self.step = (epoch - self.initial_epoch) * self.params["steps"]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.on_step(self.epoch_start + batch)
        self.step = self.epoch_start + batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_step(self.step if self.model.stop_training else self.epoch_start + self.params["steps"])

    def on_step(self, step: int) -> None:
        pass


class SnapshotSaver(ScheduleCallback):
    """Writes a snapshot after each of `schedule.snapshots`, omitting weights that still equal `base_weights`."""

    def __init__(
        self,
        schedule: Plan,
        writer: RunWriter,
        initial_epoch: int = 0,
        base_weights: Mapping[int, np.ndarray] | None = None,
        get_counter: Callable[[keras.Optimizer], int] | None = None,
    ) -> None:
        """`get_counter` returns the optimizer's own step, which lags if float16 steps were skipped."""
        super().__init__(schedule, initial_epoch)
        self.writer, self.base_weights, self.get_counter = writer, base_weights or {}, get_counter
        self.snapshot_count = 0

    def on_step(self, step: int) -> None:
        for due_step in self.schedule.snapshots[self.snapshot_count :]:
            is_last_step = step == len(self.schedule.rates)
            if step < due_step or (
                self.get_counter and not is_last_step and self.get_counter(self.model.optimizer) < due_step
            ):
                return
            self.save_snapshot()

    def save_snapshot(self) -> None:
        arrays = enumerate(variable.numpy() for variable in get_final_weights(self.model))
        changed = {
            index: array for index, array in arrays if not np.array_equal(array, self.base_weights.get(index, []))
        }
        self.writer.write_snapshot(self.snapshot_count, changed)
        self.snapshot_count += 1

    def get_state(self) -> dict[str, Any]:
        return {"snapshots": self.snapshot_count}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.snapshot_count = state["snapshots"]


class Reinitializer(ScheduleCallback):
    """Draws new initial weights, and clears the momentum, before the first step of each later cycle."""

    def __init__(self, schedule: Plan, seed: int) -> None:
        super().__init__(schedule)
        self.seed, self._cycles = seed, {int(step): index + 1 for index, step in enumerate(schedule.snapshots[:-1])}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not (cycle := self._cycles.get(self.epoch_start + batch)):
            return
        model = self.model
        layer_types = {type(layer).__name__: type(layer) for layer in model.layers}
        keras.utils.set_random_seed(int(np.random.SeedSequence([self.seed, cycle]).generate_state(1)[0]))
        initialized = keras.Model.from_config(model.get_config(), layer_types)
        for layer, source in zip(model.layers, initialized.layers, strict=True):
            if layer.trainable_weights:
                layer.set_weights(source.get_weights())
        for momentum in model.optimizer.momentums:
            if momentum is not None:
                momentum.assign(np.zeros(momentum.shape))


class DivergenceCheck(ScheduleCallback):
    def __init__(self, schedule: Plan, initial_epoch: int = 0, max_loss: float = np.inf) -> None:
        super().__init__(schedule, initial_epoch)
        self.max_loss = max_loss

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # The loss precedes each update, so it misses a last step that overflows the weights of a snapshot.
        first, last = np.searchsorted(
            self.schedule.snapshots, self.epoch_start + np.array([0, self.params["steps"]]), "right"
        )
        model_weights = self.model.trainable_weights if last > first else []
        if not (
            abs(logs["loss"]) < self.max_loss and all(np.isfinite(weight.numpy()).all() for weight in model_weights)
        ):
            raise SnapensError(
                f"Training diverged in epoch {epoch + 1}: the loss is {float(logs['loss']):g}, or a weight is not "
                "finite. The learning rate "
                f"({np.max(self.schedule.rates):g}) is probably too high; lower alpha0, or scale very large inputs."
            )


class HistoryLogger(ScheduleCallback):
    """Records a row of history.csv per epoch. The file is written at intervals, and in every epoch with a snapshot."""

    def __init__(self, schedule: Plan, writer: RunWriter, batch_size: int | None, initial_epoch: int = 0) -> None:
        super().__init__(schedule, initial_epoch)
        self.writer, self.batch_size = writer, batch_size
        self.rows: list[dict[str, Any]] = []
        self._write_time = -np.inf

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch)
        self._start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = {name: float(value) for name, value in logs.items() if np.ndim(value) == 0}
        accuracies = (name for name in metrics if name.endswith(("accuracy", "acc")) and "top" not in name)
        seconds, last_step = time.perf_counter() - self._start_time, self.epoch_start + self.params["steps"]
        row = {
            "epoch": epoch + 1,
            "loss": metrics["loss"],
            "accuracy": metrics.get(next(accuracies, ""), np.nan),
            "seconds": seconds,
            "images_per_second": self.params["steps"] * (self.batch_size or np.nan) / seconds,
            "first_rate": float(np.float32(self.schedule.rates[self.epoch_start])),
            "last_rate": float(np.float32(self.schedule.rates[last_step - 1])),
            "precision": get_precision(self.model),
        }
        self.rows.append(row | metrics)
        if last_step in self.schedule.snapshots or time.perf_counter() - self._write_time > HISTORY_INTERVAL_SECONDS:
            self.write_history()

    def write_history(self) -> None:
        self.writer.write_table("history.csv", pd.DataFrame(self.rows))
        self._write_time = time.perf_counter()

    def get_state(self) -> dict[str, Any]:
        return {"history": list(self.rows)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.rows = state["history"]


class ProgressBar(ScheduleCallback):
    def __init__(self, schedule: Plan, description: str, initial_epoch: int = 0) -> None:
        super().__init__(schedule, initial_epoch)
        self.description = description
        self._bar: Any = None

    def on_step(self, step: int) -> None:
        if self._bar is None:
            self._bar = create_progress_bar(self.description, len(self.schedule.rates), initial=step)
        self._bar.update(step - self._bar.n)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._bar.set_postfix_str(f"epoch {epoch + 1} loss {logs['loss']:.3f}", refresh=False)
        super().on_epoch_end(epoch)

    def on_train_end(self, logs: Any = None) -> None:
        if self._bar is not None:
            self._bar.close()


def get_precision(model: keras.Model) -> str:
    return min((layer.compute_dtype for layer in model.layers), default=model.compute_dtype)  # 16-bit names sort first
