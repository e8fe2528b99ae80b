"""Inputs as `model.fit` takes them: arrays, DataFrames, dicts, lists, and streams of batches."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from snapens.backend import keras
from snapens.datasets.dataset import validate_inputs
from snapens.errors import SnapensError
from snapens.files import validate_memory
from snapens.models.keras_internals import get_symbolic_inputs, is_graph, list_layers

SYNTHETIC_SIZE = 32  # stands in for an unknown dimension


def is_stream(x: Any) -> bool:
    return isinstance(x, keras.utils.PyDataset | Iterator) or hasattr(x, "as_numpy_iterator")


def iterate_stream(stream: Any, step_count: int | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield (x, y) batches. y is None where the stream has no labels."""
    if hasattr(stream, "as_numpy_iterator"):
        if step_count is None and stream.cardinality() == -1:
            raise SnapensError("The dataset repeats indefinitely. Limit it with .take(n), or pass validation_steps.")
        stream = stream.as_numpy_iterator()
    for batch in islice(stream, step_count):
        x, y = keras.utils.unpack_x_y_sample_weight(batch)[:2] if isinstance(batch, tuple) else (batch, None)
        yield x, unwrap_target(y)


def unwrap_target(y: Any) -> Any:
    """Return the value for a model's single output, which Keras also takes in a dict by the output's name."""
    return next(iter(y.values())) if isinstance(y, Mapping) else y


def get_input_specs(model: keras.Model) -> Any:
    """Return KerasTensors, nested as the model takes its inputs, or None if the model has not been built."""
    if is_graph(model):
        specs = get_symbolic_inputs(model)
        return specs[0] if isinstance(specs, list | tuple) and len(specs) == 1 else specs
    config = model.get_build_config() or {}
    shapes = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    return shapes and keras.tree.map_shape_structure(lambda shape: keras.KerasTensor((None, *shape[1:])), shapes)


def get_column_names(x: object) -> list[str] | None:
    return list(map(str, x.columns)) if isinstance(x, pd.DataFrame) else None


def _select_columns(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    if missing := [name for name in columns if name not in map(str, table.columns)]:
        raise SnapensError(f"The table lacks columns that the model was trained on: {', '.join(missing)}.")
    return table.rename(columns=str)[columns]


def _convert_array(values: Any, spec: Any = None) -> np.ndarray:
    if issparse(values):
        validate_memory(4 * int(np.prod(values.shape)), "The sparse inputs, made dense,", "Pass a stream of batches.")
        values = values.astype(np.float32).toarray()
    array = np.asarray(values)
    is_text = array.dtype.kind in "OUST" and array.size > 0 and isinstance(array.flat[0], str | bytes)
    array = (
        array.astype(object)
        if is_text and (spec is None or spec.dtype == "string")
        else validate_inputs(array, "inputs")
    )
    if spec is None:
        return array
    if array.ndim == len(spec.shape) - 1 and spec.shape[-1] == 1:
        array = array[..., None]
    elif array.ndim == len(spec.shape) + 1 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim != len(spec.shape) or any(
        size not in (None, other) for size, other in zip(spec.shape[1:], array.shape[1:], strict=True)
    ):
        raise SnapensError(
            f"The inputs have shape {np.shape(values)}, but the model takes {('examples', *spec.shape[1:])}."
        )
    return array


def convert_inputs(x: Any, model: keras.Model, columns: list[str] | None = None) -> Any:
    """Return validated arrays, nested as `model` takes them. A DataFrame's columns are matched by name."""
    specs = get_input_specs(model) if is_graph(model) else None
    if specs is None:
        is_list = (
            isinstance(x, list | tuple)
            and np.ndim(x[0]) > 1
            and not keras.backend.is_keras_tensor(get_input_specs(model))
        )
        if isinstance(x, Mapping) or is_list:
            return (
                {name: _convert_array(x[name]) for name in x}
                if isinstance(x, Mapping)
                else list(map(_convert_array, x))
            )
    elif keras.tree.is_nested(specs):
        named = specs if isinstance(specs, Mapping) else {spec.name: spec for spec in specs}
        if not isinstance(x, Mapping | pd.DataFrame) and len(x) == len(named):
            x = dict(zip(named if named is not specs else sorted(named), x, strict=True))
        if missing := [name for name in named if not isinstance(x, Mapping | pd.DataFrame) or name not in x]:
            raise SnapensError(f"The model has the inputs {list(named)}, and x lacks {', '.join(missing)}.")
        arrays = {name: _convert_array(x[name], spec) for name, spec in named.items()}
        if len(set(map(len, arrays.values()))) > 1:
            raise SnapensError(
                f"The inputs differ in length: { {name: len(array) for name, array in arrays.items()} }."
            )
        return arrays if named is specs else list(arrays.values())
    if isinstance(x, Mapping) and len(x) == 1:
        (x,) = x.values()
    elif isinstance(x, list | tuple) and len(x) == 1 and specs is not None and np.ndim(x[0]) == len(specs.shape):
        (x,) = x
    return _convert_array(_select_columns(x, columns) if columns and isinstance(x, pd.DataFrame) else x, specs)


def make_synthetic_inputs(model: keras.Model) -> Any:
    """Return two examples. A model with one input and a vocabulary gets a token of it."""
    rng, specs = np.random.default_rng(0), get_input_specs(model)
    lookups = (layer for layer in list_layers(model) if hasattr(layer, "get_vocabulary"))
    token = next((layer.get_vocabulary()[-1] for layer in lookups if not keras.tree.is_nested(specs)), "the")

    def make_array(spec: Any) -> np.ndarray:
        shape = (2, *(size or SYNTHETIC_SIZE for size in spec.shape[1:]))
        if spec.dtype == "string":
            return np.full(shape, str(token), object)
        return (rng.uniform(1, 2, shape) if isinstance(token, str) else np.full(shape, token)).astype(spec.dtype)

    return keras.tree.map_structure(make_array, specs)


def call_model(model: keras.Model, x: Any) -> np.ndarray:
    """Return the single output of an eager call in inference mode."""
    try:
        outputs = keras.tree.flatten(model(keras.tree.map_structure(convert_tensor, x), training=False))
    except Exception as error:  # each backend has its own exception types
        shapes = keras.tree.map_structure(lambda array: str(array.shape[1:]), x)
        raise SnapensError(f"The model does not take examples of shape {shapes}: {error}") from error
    if len(outputs) != 1:
        raise SnapensError(f"The model has {len(outputs)} outputs, and snapens supports one.")
    return np.asarray(keras.ops.convert_to_numpy(outputs[0]), np.float32)


def convert_tensor(array: np.ndarray) -> Any:
    return keras.ops.convert_to_tensor(array, "string" if array.dtype == object else None)
