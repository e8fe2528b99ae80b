"""The run definition of a user's model, and the check that the model can be restored."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.datasets.dataset import holds_raw_pixels
from snapens.errors import SnapensError
from snapens.files import write_atomically
from snapens.models.keras_internals import detach_optimizer, list_layers, unwrap_optimizer
from snapens.models.storage import CustomObjects, load_model_file, serialize_model
from snapens.own_model import tasks
from snapens.own_model.inputs import call_model, get_input_specs, make_synthetic_inputs
from snapens.runs import DataDefinition, RunDefinition
from snapens.runs.definition import ScheduleSummary, hash_arrays
from snapens.schedules import Plan

SAMPLE_SIZE = 16


@dataclass
class TrainingData:
    """What `snapens.fit` knows about the data. A callback on its own sees none of it."""

    sample: Any = None  # a few inputs
    labels: np.ndarray | None = None
    task: tasks.Task | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: str | None = None
    is_streamed: bool = True
    sizes: dict[str, int] = field(default_factory=dict)
    columns: list[str] | None = None
    example_weights: str | None = None
    holdout_order: Any = ...  # the hash order of validation arrays


def serialize_to_json(value: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about Python lambdas
        return json.loads(json.dumps(keras.saving.serialize_keras_object(value), default=str))


def _describe_compilation(model: keras.Model) -> dict[str, Any]:
    optimizer = unwrap_optimizer(model.optimizer)
    options = optimizer.get_config() | {f"loss.{name}": value for name, value in tasks.get_loss_config(model).items()}
    options = {name: value for name, value in options.items() if name not in ("name", "learning_rate", "loss.name")}
    names = {"optimizer": type(model.optimizer).__name__, "inner_optimizer": type(optimizer).__name__}
    return {**serialize_to_json(options), **names, "loss": tasks.get_loss_name(model)}


def _hash_frozen_state(model: keras.Model) -> str:
    """Hash what training leaves unchanged: frozen weights, adapted statistics and vocabularies."""
    arrays = []
    for layer in list_layers(model):
        if hasattr(layer, "get_vocabulary"):
            arrays.append(np.array(list(map(str, layer.get_vocabulary()))))
        elif (not layer.trainable or isinstance(layer, keras.layers.Normalization)) and not isinstance(
            layer, keras.Model
        ):
            arrays += [weight.numpy() for weight in layer.non_trainable_weights]
    return hash_arrays(*arrays)


def _takes_raw_pixels(model: keras.Model, sample: Any) -> bool:
    """Whether the data shows, or without data the model shows, that inputs are images on the 0-255 scale."""
    if isinstance(sample, np.ndarray):
        return holds_raw_pixels(sample)
    spec = get_input_specs(model)
    if sample is not None or keras.tree.is_nested(spec) or None in spec.shape[1:] or spec.shape[3:] not in ((1,), (3,)):
        return False
    scales = (layer.scale for layer in list_layers(model) if isinstance(layer, keras.layers.Rescaling))
    return spec.dtype == "uint8" or any(np.allclose(scale, 1 / 255) or np.allclose(scale, 2 / 255) for scale in scales)


def define_run(
    model: keras.Model,
    real_sample: Any,
    data: TrainingData,
    schedule: Plan,
    settings: dict[str, Any],
    classes: Sequence[Any] | None,
    outputs: str | None,
) -> RunDefinition:
    sample = make_synthetic_inputs(model) if real_sample is None else real_sample
    sample_outputs = call_model(model, sample)
    task, width = data.task or tasks.infer_task(model, sample_outputs, outputs), int(sample_outputs[0].size)
    class_count = {"classification": max(width, 2), "multilabel": width, "regression": 0}[task.name]
    class_names = list(range(class_count)) if classes is None else np.asarray(classes).tolist()
    if len(class_names) != class_count:
        raise SnapensError(f"The model has {width} outputs, but there are {len(class_names)} classes.")
    compile_config = model.get_compile_config() or {}
    return RunDefinition(
        settings={**settings, "cycles": len(schedule.snapshots), **data.settings},
        data=DataDefinition(
            fingerprint=data.fingerprint,
            sizes=data.sizes,
            classes=class_names,
            input_shape=list(sample.shape[1:]) if isinstance(sample, np.ndarray) else None,
            raw_pixels=_takes_raw_pixels(model, real_sample),
        ),
        plan=ScheduleSummary.from_schedule(schedule),
        outputs=task.outputs,
        task=task.name,
        columns=data.columns,
        compiled=_describe_compilation(model),
        metrics=[serialize_to_json(compile_config.get(key)) for key in ("metrics", "weighted_metrics")],
        one_hot_targets=tasks.takes_one_hot_targets(model, width, data.labels),
        frozen_weights=_hash_frozen_state(model),
        example_weights=data.example_weights,
        model_file="model.keras",
    )


class VerifiedModelFile:
    """A temporary .keras file of `model`, which was loaded back and gave the same outputs on `sample`."""

    def __init__(self, model: keras.Model, sample: Any, custom_objects: CustomObjects) -> None:
        sample = make_synthetic_inputs(model) if sample is None else sample
        self._directory = tempfile.TemporaryDirectory()
        self.path = Path(self._directory.name) / "model.keras"
        with warnings.catch_warnings(action="ignore"), detach_optimizer(model):
            serialize_model(model)
            model.save(self.path)
        expected, restored = call_model(model, sample), call_model(load_model_file(self.path, custom_objects), sample)

        def is_close(actual: np.ndarray) -> bool:
            return actual.shape == expected.shape and np.allclose(
                actual, expected, rtol=1e-3, atol=1e-5, equal_nan=True
            )

        if not is_close(restored) and is_close(call_model(model, sample)):  # a stochastic model cannot be compared
            raise SnapensError(
                "The model cannot be restored: after saving and loading, it gives other outputs. Check that each "
                "custom layer's get_config returns all of its arguments."
            )

    def move_to(self, destination: Path) -> None:
        with self._directory, write_atomically(destination) as temporary:
            shutil.move(self.path, temporary)
