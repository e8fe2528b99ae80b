"""An ensemble as one model of stock Keras operations, in .keras, SavedModel or ONNX format."""

import json
import shutil
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.errors import SnapensError
from snapens.files import write_atomically, write_text
from snapens.own_model.graph import MemberGraph
from snapens.own_model.inputs import call_model, make_synthetic_inputs
from snapens.own_model.tasks import Task
from snapens.predictions import FLOOR

ops = keras.ops


def _convert_outputs(outputs: Any, task: Task) -> Any:
    """The graph of `Task.convert_outputs`."""
    outputs = ops.cast(outputs, "float32")
    if task.name == "regression":
        return outputs
    # The symbolic rank can be wrong: after TextVectorization on shape (1,), it has an axis that the real output lacks.
    outputs = ops.reshape(outputs, (-1, int(np.prod(outputs.shape[1:]))))
    if task.name == "classification" and outputs.shape[1] > 1:
        return ops.softmax(outputs) if task.outputs == "logits" else outputs
    positive = ops.sigmoid(outputs) if task.outputs == "logits" else outputs
    negative = ops.sigmoid(-outputs) if task.outputs == "logits" else 1 - outputs
    return (
        ops.concatenate([negative, positive], axis=1)
        if task.name == "classification"
        else ops.stack([negative, positive], axis=2)
    )


def build_export_model(
    graph: MemberGraph, task: Task, member_weights: np.ndarray, space: str, name: str
) -> keras.Model:
    """The graph of `ensemblers.base.apply_weights`."""
    terms = []
    for outputs, weight in zip(graph.outputs, member_weights.tolist(), strict=True):
        probs = _convert_outputs(outputs, task)
        terms.append(weight * (ops.log(ops.maximum(probs, FLOOR)) if space == "log" else probs))
    combined = sum(terms[1:], terms[0])
    combined = ops.softmax(combined) if space == "log" else combined
    return keras.Model(
        graph.inputs, ops.take(combined, 1, axis=2) if task.name == "multilabel" else combined, name=name
    )


def validate_export_path(path: Path) -> None:
    if path.suffix not in (".keras", ".onnx", ""):
        raise SnapensError(f"The path must end in .keras or .onnx, or have no suffix for a SavedModel; got {path}.")
    if (
        not path.suffix
        and path.exists()
        and not (path / "saved_model.pb").exists()
        and (path.is_file() or any(path.iterdir()))
    ):
        raise SnapensError(f"{path} exists and is not a SavedModel, so it is not replaced. Choose another path.")
    if path.suffix == ".onnx" and not find_spec("tf2onnx"):
        raise SnapensError("ONNX export needs the onnx extra: pip install tf2onnx")


def write_export(model: keras.Model, path: Path, class_names: list[Any]) -> None:
    names = json.dumps(class_names, ensure_ascii=False)
    if path.suffix == ".keras":
        with write_atomically(path) as temporary:
            model.save(temporary)
            with zipfile.ZipFile(temporary, "a") as archive:
                archive.writestr("class_names.json", names)
        return
    call_model(model, make_synthetic_inputs(model))  # Keras's exporters require a model that has been called
    if path.suffix == ".onnx":
        import onnx

        with write_atomically(path) as temporary:
            model.export(str(temporary), format="onnx", verbose=False)
            proto = onnx.load(temporary)
            onnx.helper.set_model_props(proto, {"class_names": names})
            onnx.save(proto, temporary)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        model.export(f"{scratch}/new", format="tf_saved_model", verbose=False)
        write_text(Path(scratch, "new/assets.extra/class_names.json"), names)
        shutil.copytree(f"{scratch}/new", path, dirs_exist_ok=True, copy_function=shutil.move)
