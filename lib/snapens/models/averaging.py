"""Weight-space combinations of snapshots, with recomputed batch normalization statistics (Izmailov et al. 2018)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from snapens.backend import compile_function, keras
from snapens.models.keras_internals import list_layers
from snapens.models.storage import assign_weights

STATISTICS_EXAMPLE_COUNT = 5000


class WeightAverager:
    """Assigns linear combinations of members to `model`. The forward pass is compiled once for all combinations."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        momenta = {
            id(variable): layer.momentum
            for layer in list_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in (layer.moving_mean, layer.moving_variance)
        }
        variables = model.non_trainable_variables
        self._momenta = {index: momenta[id(one)] for index, one in enumerate(variables) if id(one) in momenta}
        self._accumulate = compile_function(self._accumulate_statistics)

    def assign_combination(
        self, members: Sequence[list[np.ndarray]], batches: Iterable[Any], coefficients: Sequence[float] | None = None
    ) -> list[np.ndarray]:
        """Assign and return Σ coefficient · member (by default the mean), with statistics averaged over `batches`."""
        combined = [
            np.average(versions, 0, coefficients).astype(versions[0].dtype)
            if versions[0].dtype.kind == "f" and not all(np.array_equal(one, versions[0]) for one in versions)
            else versions[-1]
            for versions in zip(*members, strict=True)
        ]
        assign_weights(self.model, dict(enumerate(combined)))
        if not self._momenta:
            return combined
        trainable = [keras.ops.convert_to_tensor(variable.value) for variable in self.model.trainable_variables]
        variables = self.model.non_trainable_variables
        state = [keras.ops.convert_to_tensor(variable.value) for variable in variables]
        sums, example_count = [keras.ops.zeros_like(state[index]) for index in self._momenta], 0
        for x in batches:
            sums = self._accumulate(sums, trainable, state, x)
            example_count += len(keras.tree.flatten(x)[0])
        for (index, momentum), total in zip(self._momenta.items(), sums, strict=True):
            variables[index].assign(np.asarray(total) / np.float32(example_count * (1 - momentum)))
        return self.model.get_weights()

    def _accumulate_statistics(self, sums: list[Any], trainable: list[Any], state: list[Any], x: Any) -> list[Any]:
        """Starting from zero, one update leaves (1 - momentum) times the batch's statistics."""
        state = [keras.ops.zeros_like(value) if index in self._momenta else value for index, value in enumerate(state)]
        _, state = self.model.stateless_call(trainable, state, x, training=True)
        batch_size = keras.tree.flatten(x)[0].shape[0]
        return [total + batch_size * state[index] for total, index in zip(sums, self._momenta, strict=True)]
