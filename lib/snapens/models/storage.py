"""Serializing, restoring and comparing models."""

import json
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.errors import SnapensError
from snapens.files import translate_read_errors
from snapens.models.keras_internals import list_layers
from snapens.runs import Run
from snapens.runs.definition import match_configs
from snapens.runs.reader import RETRAIN_HINT

CustomObjects = Mapping[str, Any] | None
VOLATILE_KEYS = {"name", "shared_object_id", "module", "build_config"}  # these differ between two builds of one network
LAYER_REFERENCES = {"keras_history", "input_layers", "output_layers"}


def serialize_model(model: keras.Model) -> dict[str, Any]:
    try:
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        return json.loads(json.dumps(config))
    except (TypeError, NotImplementedError) as error:
        raise SnapensError(f"The model cannot be stored; give each custom layer a get_config. {error}") from error


@contextmanager
def _translate_restore_errors() -> Iterator[None]:
    """Also preserves Python's random state, from which Keras seeds new layers."""
    random_state = random.getstate()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except (TypeError, ValueError, NotImplementedError) as error:
        cause = str(error).split("Exception encountered: ")[-1].strip().split(". ")[0]
        raise SnapensError(
            f"The model cannot be restored: {cause[:300]}. Pass custom layers and functions as "
            "custom_objects={'Name': Name}. A Python lambda cannot be stored: use a named function."
        ) from error
    finally:
        random.setstate(random_state)


def load_model_file(path: Path, custom_objects: CustomObjects = None) -> keras.Model:
    with translate_read_errors(path, RETRAIN_HINT):
        path.stat()
    with _translate_restore_errors():
        return keras.saving.load_model(path, custom_objects, compile=False)


def load_network(run: Run, custom_objects: CustomObjects = None) -> keras.Model:
    """Return the run's model, ready to take a snapshot through `assign_weights`."""
    if run.definition.model_file == "model.keras":
        return load_model_file(run.folder / "model.keras", custom_objects)
    config = run.model_config
    with _translate_restore_errors():
        return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)


def assign_weights(model: keras.Model, model_weights: Mapping[int, np.ndarray]) -> None:
    """Assign arrays by their index in `model.weights`, and refresh what Normalization layers derive from theirs."""
    variables = model.weights
    for index, array in model_weights.items():
        variables[index].assign(array)
    for layer in list_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def _canonicalize_config(part: Any, indices: Mapping[str, int]) -> Any:
    """Drop the volatile keys, and replace each reference to a layer's name by that layer's index."""
    if isinstance(part, list):
        return [_canonicalize_config(item, indices) for item in part]
    if not isinstance(part, dict):
        return part
    if "output_layers" in part:
        indices = {layer["name"]: index for index, layer in enumerate(part["layers"])}

    def resolve_reference(reference: Any) -> Any:
        if isinstance(reference, dict):
            return {key: resolve_reference(value) for key, value in reference.items()}
        is_list = isinstance(reference, list)
        return list(map(resolve_reference, reference)) if is_list else indices.get(str(reference), reference)

    return {
        key: resolve_reference(value) if key in LAYER_REFERENCES else _canonicalize_config(value, indices)
        for key, value in part.items()
        if key not in VOLATILE_KEYS
    }


def is_same_network(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return match_configs(_canonicalize_config(first, {}), _canonicalize_config(second, {}))
