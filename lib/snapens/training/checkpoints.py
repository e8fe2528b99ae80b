"""Saving and restoring everything that the next epoch depends on."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from snapens.backend import keras
from snapens.models.keras_internals import get_learning_rate_source
from snapens.runs import Run, RunWriter

CHECKPOINT_INTERVAL_SECONDS = 15


def _list_state_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the weights, the dropout seeds and the optimizer's slots. The schedule sets the learning rate."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    learning_rate = get_learning_rate_source(model.optimizer)
    return [variable for variable in (*model.variables, *model.optimizer.variables) if variable is not learning_rate]


class Checkpointer(keras.callbacks.Callback):
    """Writes a checkpoint, in a background thread, after the first epoch and then at intervals.

    `components` are callbacks with `get_state` and `set_state`.
    """

    def __init__(self, writer: RunWriter, components: Sequence[Any]) -> None:
        super().__init__()
        self.writer, self.components = writer, components
        self._start_time, self._write_time = time.perf_counter(), -float("inf")
        self._pending: Future[None] | None = None

    @property
    def elapsed_seconds(self) -> float:
        """Wall time, including that of the attempts before a resume."""
        return time.perf_counter() - self._start_time

    def restore_checkpoint(self, model: keras.Model) -> int:
        """Restore `model` and the components, and return the number of completed epochs."""
        run = Run(self.writer.directory)
        if not (checkpoint := run.read_checkpoint()):
            return 0
        values, progress = checkpoint
        for index in range(progress["snapshots"]):
            run.read_snapshot(index)  # reports a corrupt file now, not after days of training
        for variable, value in zip(_list_state_variables(model), values, strict=True):
            variable.assign(value)
        for component in self.components:
            component.set_state(progress)
        self._start_time -= progress["seconds"]
        return len(progress["history"])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if epoch + 1 == self.params["epochs"] or time.perf_counter() - self._write_time < CHECKPOINT_INTERVAL_SECONDS:
            return
        self.wait_for_write()
        progress = {name: value for component in self.components for name, value in component.get_state().items()}
        values = [variable.numpy() for variable in _list_state_variables(self.model)]
        pool = ThreadPoolExecutor(1)
        self._pending = pool.submit(self.writer.write_checkpoint, values, progress | {"seconds": self.elapsed_seconds})
        pool.shutdown(wait=False)
        self._write_time = time.perf_counter()

    def wait_for_write(self) -> None:
        """Block until the pending checkpoint is on disk, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
