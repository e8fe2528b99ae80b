"""The recipes' optimizers."""

from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.models.keras_internals import get_momentum
from snapens.settings.recipes import Muon

ops = keras.ops


class CoupledSGD(keras.optimizers.SGD):
    """Weight decay passes through momentum, as in the papers. Keras's own does not, and is ten times weaker."""

    def __init__(self, learning_rate: Any, momentum: float, decay: float) -> None:
        super().__init__(learning_rate, momentum=float(momentum), nesterov=momentum > 0)
        self.coupled_decay = decay

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if self.coupled_decay:
            gradient = ops.convert_to_tensor(gradient, sparse=False) + self.coupled_decay * variable
        super().update_step(gradient, variable, learning_rate)


class MuonAndSGD(CoupledSGD):
    """Muon (Jordan et al. 2024) on the convolutions, which Keras's own Muon leaves to AdamW, and SGD on the rest."""

    def __init__(self, learning_rate: Any, momentum: float, decay: float, muon: Muon) -> None:
        super().__init__(learning_rate, momentum, decay)
        self.muon = muon

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if len(variable.shape) != 4:
            factor = self.muon.head_multiplier if len(variable.shape) == 2 else self.muon.offset_multiplier
            super().update_step(gradient, variable, factor * learning_rate)
            return
        velocity, filters = get_momentum(self, variable), variable.shape[-1]
        new_velocity = self.muon.momentum * velocity + gradient
        step = orthogonalize_matrix(ops.reshape(gradient + self.muon.momentum * new_velocity, (-1, filters)))
        # Under batch normalization a kernel's norm has no effect, so fixing it replaces weight decay.
        kernel = variable * (float(np.sqrt(filters)) * ops.rsqrt(ops.sum(ops.square(variable))))
        self.assign(velocity, new_velocity)
        self.assign(variable, kernel - learning_rate * ops.reshape(step, variable.shape))


def orthogonalize_matrix(matrix: Any) -> Any:
    """Three Newton-Schulz steps, which keep the singular vectors and take all but the least singular values near 1."""
    x = matrix * ops.rsqrt(ops.sum(ops.square(matrix)) + 1e-14)
    for _ in range(3):
        gram = ops.matmul(ops.transpose(x), x)
        x = 3.4445 * x + ops.matmul(x, -4.7750 * gram + 2.0315 * ops.matmul(gram, gram))
    return x
