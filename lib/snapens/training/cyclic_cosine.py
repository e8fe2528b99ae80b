"""The cyclic cosine schedule as a Keras learning rate schedule."""

from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.schedules import make_schedule


@keras.saving.register_keras_serializable("snapens")
class CyclicCosine(keras.optimizers.schedules.LearningRateSchedule):
    """The cyclic cosine learning rate, for any Keras optimizer.

    Args:
        total_steps: The number of optimizer updates in the whole run.
        cycles: The number of cosine cycles.
        alpha0: The learning rate at the start of each cycle.
    """

    def __init__(self, total_steps: int, cycles: int = 5, alpha0: float = 0.1) -> None:
        self.schedule = make_schedule("snapshot", total_steps, cycles, alpha0)
        self.batches_per_step = 1  # Keras passes the batch count; with gradient accumulation, Snapshots sets this
        self._learning_rates = keras.ops.convert_to_tensor(np.asarray(self.schedule.rates, np.float32))
        self._config = {"total_steps": total_steps, "cycles": cycles, "alpha0": alpha0}

    def __call__(self, step: Any) -> Any:
        index = keras.ops.cast(step, "int32") // self.batches_per_step
        return keras.ops.take(self._learning_rates, keras.ops.minimum(index, len(self.schedule.rates) - 1))

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)
