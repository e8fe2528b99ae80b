"""Driving the learning rate of a user's optimizer."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from snapens.backend import keras
from snapens.errors import SnapensError
from snapens.models.keras_internals import get_learning_rate_source, make_learning_rate_setter, unwrap_optimizer
from snapens.schedules import Plan, make_schedule
from snapens.training.callbacks import ScheduleCallback
from snapens.training.cyclic_cosine import CyclicCosine

DEFAULT_CYCLES = 5
# [compiled value, last assigned value]. Keras calls no hook on an interrupt, so the next fit restores the first.
_assignments: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def restore_learning_rate(optimizer: keras.Optimizer) -> float | None:
    """Undo our assignments, and return the optimizer's own learning rate, or None if it has a schedule."""
    source = get_learning_rate_source(optimizer)
    if not isinstance(source, keras.Variable):
        return None
    compiled_value, last_value = _assignments.pop(optimizer, (None, None))
    if np.float32(source.numpy()) == last_value:
        source.assign(compiled_value)
    return float(str(source.numpy()))  # 0.1, not 0.10000000149


def resolve_schedule(
    model: keras.Model, batch_count: int, cycles: int | None, alpha0: float | None, strategy: str
) -> Plan:
    """Return the schedule in batches: the optimizer's CyclicCosine if it has one, or else a new one."""
    source = get_learning_rate_source(model.optimizer)
    if isinstance(source, keras.Variable):
        return make_schedule(strategy, batch_count, DEFAULT_CYCLES if cycles is None else cycles, alpha0 or 0)
    if not isinstance(source, CyclicCosine):
        raise SnapensError("The optimizer has its own schedule. Give it a plain learning rate, or a CyclicCosine.")
    schedule, batches_per_step = source.schedule, unwrap_optimizer(model.optimizer).gradient_accumulation_steps or 1
    if len(schedule.rates) != batch_count // batches_per_step:
        raise SnapensError(
            f"The schedule has total_steps={len(schedule.rates)}, but fit will make {batch_count // batches_per_step}."
        )
    if (
        cycles not in (None, len(schedule.snapshots))
        or alpha0 not in (None, schedule.rates[0])
        or strategy != "snapshot"
    ):
        raise SnapensError("The optimizer's schedule has other cycles or another alpha0. Set them only once.")
    if source.batches_per_step != batches_per_step:
        source.batches_per_step = batches_per_step
        model.make_train_function(force=True)
    steps = np.minimum(np.arange(batch_count) // batches_per_step, len(schedule.rates) - 1)
    return Plan(schedule.rates[steps], np.append(schedule.snapshots[:-1] * batches_per_step, batch_count))


class LearningRateSetter(ScheduleCallback):
    """Assigns a plain learning rate before each batch, and raises if another callback changes it."""

    def __init__(self, schedule: Plan, initial_epoch: int, model: keras.Model, compiled_value: float) -> None:
        super().__init__(schedule, initial_epoch)
        self._learning_rates, self._assign = np.asarray(schedule.rates, np.float32), make_learning_rate_setter(model)
        self._values = _assignments[model.optimizer] = [compiled_value, np.float32(compiled_value)]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch < 2 and np.float32(get_learning_rate_source(self.model.optimizer).numpy()) != self._values[1]:
            raise SnapensError(
                "Another callback, such as LearningRateScheduler or ReduceLROnPlateau, changed the learning rate. "
                "Remove it: Snapshots sets the learning rate at every step."
            )
        self._values[1] = self._learning_rates[self.epoch_start + batch]
        self._assign(self._values[1])
