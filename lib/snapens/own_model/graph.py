"""All members in one Keras graph, in which the layers that they share are stored and run once."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.models.keras_internals import get_symbolic_inputs, is_graph, list_layers, replay_graph
from snapens.models.storage import assign_weights
from snapens.own_model.inputs import get_input_specs

# Stock layers that are the identity in inference. RandomCrop changes the shape, so it stays.
_TRAINING_ONLY = re.compile(r"Random(?!Crop)|RandAugment|AugMix|CutMix|MixUp|GaussianNoise|\w*Dropout")


def _list_tensors(structure: Any) -> list[keras.KerasTensor]:
    return list(filter(keras.backend.is_keras_tensor, keras.tree.flatten(structure)))


class MemberGraph:
    """`inputs` and one entry of `outputs` per member. `networks` are fresh copies, one per member, which it takes over.

    Nested models are inlined. A node is shared if its weights are equal in all members and its inputs are shared.
    """

    def __init__(self, networks: Sequence[keras.Model], members: Sequence[Mapping[int, np.ndarray]]) -> None:
        for network, member in zip(networks, members, strict=True):
            assign_weights(network, member)
        versions = list(zip(*(network.weights for network in networks), strict=True))
        stored = {index for member in members for index in member}
        self._varying = {
            id(variable)
            for index in stored
            if any(not np.array_equal(other.numpy(), versions[index][0].numpy()) for other in versions[index][1:])
            for variable in versions[index]
        }
        # A mask crosses the boundary of a nested model implicitly, so such models are not inlined.
        self._has_masks = any(
            getattr(one, "mask_zero", False) or isinstance(one, keras.layers.Masking)
            for one in list_layers(networks[0])
        )
        specs = get_input_specs(networks[0])
        if isinstance(specs, dict):
            self.inputs = {
                name: keras.Input(spec.shape[1:], dtype=spec.dtype, name=name) for name, spec in specs.items()
            }
        else:
            self.inputs = keras.tree.map_structure(
                lambda spec: keras.Input(spec.shape[1:], dtype=spec.dtype, name=spec.name), specs
            )
        self._shared = {id(tensor): tensor for tensor in _list_tensors(self.inputs)}
        self._features: dict[int, keras.KerasTensor] = {}  # the shared tensors that members' own layers take
        self._first_calls: list[tuple[Any, Any]] = []
        self.has_trunk = False
        self.outputs = [self._add_member(network, index) for index, network in enumerate(networks)]

    @cached_property
    def model(self) -> keras.Model:
        return keras.Model(self.inputs, self.outputs)

    @cached_property
    def trunk(self) -> keras.Model:
        return keras.Model(self.inputs, list(self._features.values()))

    @cached_property
    def heads(self) -> list[keras.Model]:
        """One model per member. They take the outputs of `trunk` if `has_trunk`, or else the inputs."""
        return [
            keras.Model(list(self._features.values()) if self.has_trunk else self.inputs, one) for one in self.outputs
        ]

    def _add_member(self, network: keras.Model, member: int) -> keras.KerasTensor:
        self._member, self._call_index = member, 0
        outputs = (
            replay_graph(network, self.inputs, self._call) if is_graph(network) else self._call(network, self.inputs)
        )
        (output,) = _list_tensors(outputs)
        if id(output) in self._shared:
            self._features[id(output)] = output
        return keras.layers.Identity(dtype=output.dtype)(output)

    def _can_inline(self, operation: Any, args: Sequence[Any]) -> bool:
        if self._has_masks or len(args) != 1 or not isinstance(operation, keras.Model) or not is_graph(operation):
            return False
        structures = (args[0], get_symbolic_inputs(operation))
        actual, expected = (
            [isinstance(one, dict), *((x.dtype, len(x.shape)) for x in _list_tensors(one))] for one in structures
        )
        return actual == expected

    def _call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if self._can_inline(operation, args):
            return replay_graph(operation, args[0], self._call)
        name, tensors = type(operation).__name__, _list_tensors((args, kwargs))
        keeps_training = "Dropout" in name and kwargs.get("training") is True  # Monte Carlo dropout
        is_stock = type(operation).__module__.startswith("keras.")
        if (
            is_stock
            and _TRAINING_ONLY.match(name)
            and not keeps_training
            and tensors[0].dtype == operation.compute_dtype
        ):
            return args[0]
        if "training" in inspect.signature(operation.call).parameters and not keeps_training:
            kwargs["training"] = False
        is_constant = not any(id(weight) in self._varying for weight in getattr(operation, "weights", ()))
        is_shared = is_constant and not keeps_training and all(id(tensor) in self._shared for tensor in tensors)
        self._call_index += 1
        if self._member and is_constant:
            operation, outputs = self._first_calls[self._call_index - 1]
            return outputs if is_shared else operation(*args, **kwargs)
        operation.name = f"snapshot_{self._member + 1}_{self._call_index}_{operation.name}"
        outputs = operation(*args, **kwargs)
        if not self._member:
            self._first_calls.append((operation, outputs))
        if is_shared:
            self._shared |= {id(tensor): tensor for tensor in _list_tensors(outputs)}
            self.has_trunk |= bool(getattr(operation, "weights", ()))
        else:
            self._features |= {id(tensor): tensor for tensor in tensors if id(tensor) in self._shared}
        return outputs
