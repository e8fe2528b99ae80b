"""Deciding what a model predicts, from its loss's config, its last layer and its real outputs."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from snapens.backend import keras
from snapens.errors import SnapensError, make_choice_error
from snapens.labels import is_one_hot
from snapens.predictions import softmax

OUTPUT_KINDS = ("logits", "softmax", "sigmoid", "sigmoid_logits", "regression")
REGRESSION_LOSSES = (
    "mse",
    "mae",
    "mape",
    "msle",
    "meansquared",
    "meanabsolute",
    "huber",
    "logcosh",
    "poisson",
    "cosine",
)
_ACTIVATIONS = {"linear": "logits", "log_softmax": "logits", "softmax": "softmax", "sigmoid": "sigmoid"}
_PASS_THROUGH = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)


class Task(NamedTuple):
    name: str  # "classification", "multilabel" or "regression"
    outputs: str  # "logits", "softmax", "sigmoid", or "values" for regression

    def convert_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return probabilities, in which one unit of a classifier becomes two classes; or regression values."""
        outputs = np.asarray(outputs, np.float32)
        if self.name == "regression":
            return outputs
        outputs = outputs.reshape(len(outputs), -1)
        if self.name == "multilabel":
            return expit(outputs) if self.outputs == "logits" else outputs
        if outputs.shape[1] == 1:
            outputs = np.hstack([1 - outputs if self.outputs == "sigmoid" else np.zeros_like(outputs), outputs])
        return softmax(outputs) if self.outputs == "logits" else outputs / outputs.sum(axis=1, keepdims=True)

    def restore_outputs(self, probs: np.ndarray, width: int) -> np.ndarray:
        """Invert `convert_outputs`, for the model's own metrics."""
        if self.name == "regression":
            return probs
        probs, tiny = probs[:, -width:], np.finfo(np.float32).tiny
        if self.outputs != "logits":
            return probs
        is_binary = width == 1 or self.name == "multilabel"
        return np.log(np.maximum(probs, tiny)) - (np.log(np.maximum(1 - probs, tiny)) if is_binary else 0)


def get_loss(model: keras.Model) -> Any:
    return next(iter(keras.tree.flatten(getattr(model, "loss", None))))


def get_loss_name(model: keras.Model) -> str:
    loss = get_loss(model)
    return (loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)).lower().replace("_", "")


def get_loss_config(model: keras.Model) -> dict[str, Any]:
    loss = get_loss(model)
    return loss.get_config() if isinstance(loss, keras.losses.Loss) else {}


def _find_last_activation(layer: Any) -> str | None:
    if isinstance(layer, keras.Sequential | keras.Function):
        operations = layer.layers if isinstance(layer, keras.Sequential) else layer.operations
        return _find_last_activation([one for one in operations if not isinstance(one, _PASS_THROUGH)][-1])
    if type(layer).__name__ in ("Softmax", "Sigmoid"):  # the layer, or the operation of keras.ops
        return type(layer).__name__.lower()
    if isinstance(layer, keras.layers.Dense | keras.layers.Activation):
        activation = getattr(layer.activation, "__name__", "")
        if activation != "linear" or isinstance(layer, keras.layers.Dense):  # a linear Activation only casts
            return _ACTIVATIONS.get(activation)
    return None


def has_fractions(y: Any) -> bool:
    values = np.asarray(y)
    return values.dtype.kind == "f" and bool((values % 1 > 0).any())


def convert_to_hard_labels(y: Any) -> Any:
    """Return the most probable class of each soft label, in the same shape. Other labels are returned as they are."""
    values = np.asarray(y)
    if not has_fractions(values) or not 0 <= values.min() <= values.max() <= 1:
        return y
    if values.size == len(values):
        return (values > 0.5).astype(int)
    one_hot = np.eye(values.shape[1], dtype=int)[values.argmax(axis=1)]
    return pd.DataFrame(one_hot, columns=y.columns) if isinstance(y, pd.DataFrame) else one_hot


def _describe_labels(y: np.ndarray | None, width: int) -> str | None:
    """Return the task that the labels prove, if any."""
    if y is None:
        return None
    if has_fractions(y):
        return "regression"
    if y.ndim == 2 and y.shape[1] > 1:
        return "classification" if is_one_hot(y) else "multilabel" if np.isin(y, (0, 1)).all() else "regression"
    return "classification" if y.dtype.kind in "OUSTb" or width > 1 or len(set(y.flat)) == 2 else None


def _infer_output_kind(model: keras.Model, activation: str | None, width: int, label_task: str | None) -> str | None:
    loss, from_logits = get_loss_name(model), get_loss_config(model).get("from_logits")
    if activation == "softmax":
        return activation
    if "crossentropy" in loss:
        is_binary = "binary" in loss or width == 1
        if is_binary and width > 1 and label_task == "regression":  # an autoencoder, or soft multi-label targets
            return None
        if from_logits:
            return "sigmoid" if activation == "sigmoid" else "sigmoid_logits" if is_binary else "logits"
        if activation == "logits":
            raise SnapensError(
                "The model gives logits, but its loss expects probabilities. Compile it with from_logits=True."
            )
        if is_binary or activation is None:
            return "sigmoid" if is_binary else "softmax"
        raise SnapensError(f"sigmoid over {width} units gives no class probabilities. End in logits or softmax.")
    if loss.startswith(REGRESSION_LOSSES) and not (
        label_task == "classification" and (activation == "sigmoid" or width > 1)
    ):
        return "regression"
    if "hinge" in loss:
        return "logits"
    if label_task == "multilabel":
        return {"logits": "sigmoid_logits", "sigmoid": "sigmoid"}.get(activation or "")
    return {"regression": "regression", "classification": activation}.get(
        label_task or "", "sigmoid" if activation == "sigmoid" else None
    )


def infer_task(model: keras.Model, outputs: np.ndarray, requested: str | None, y: np.ndarray | None = None) -> Task:
    """Return the task of `model`, given its `outputs` on a few examples, the user's `outputs=` and any labels."""
    if requested is not None and requested not in OUTPUT_KINDS:
        raise make_choice_error("outputs", requested, OUTPUT_KINDS)
    width, activation = int(np.prod(outputs.shape[1:])), _find_last_activation(model)
    outputs = np.nan_to_num(outputs, nan=1 / width)  # synthetic inputs can be fully masked
    is_distribution = width > 1 and outputs.min() >= 0 and np.allclose(outputs.reshape(-1, width).sum(1), 1, atol=0.02)
    if (
        activation is None
        and is_distribution
        and not get_loss_config(model).get("from_logits")
        and "binary" not in get_loss_name(model)
    ):
        activation = "softmax"
    label_task = _describe_labels(y, width)
    kind = requested or _infer_output_kind(model, activation, width, label_task)
    if kind is None:
        raise SnapensError(f"Cannot tell what the model's outputs mean. Pass outputs= one of {OUTPUT_KINDS}.")
    if kind == "regression":
        return Task("regression", "values")
    if outputs.ndim > 2:
        raise SnapensError(
            f"A classifier's output must have the shape (examples, classes); got {outputs.shape}. To average outputs "
            'of any shape, such as per-pixel probabilities, pass outputs="regression".'
        )
    is_multilabel, kind = kind.startswith("sigmoid") and width > 1, kind.removeprefix("sigmoid_")
    if activation not in (None, kind):
        raise SnapensError(f"outputs={requested!r}, but the model's last layer gives {activation}.")
    is_flat = y is not None and y.size == len(y)
    if (kind == "softmax" and not is_distribution) or (is_multilabel and is_flat):
        raise SnapensError(
            f"{kind} over {width} units gives no class probabilities here. End in logits, softmax or one sigmoid."
        )
    if kind == "sigmoid" and not 0 <= outputs.min() <= outputs.max() <= 1:
        raise SnapensError("The model's outputs are not between 0 and 1. Compile it with from_logits=True.")
    return Task("multilabel" if is_multilabel else "classification", kind)


def takes_one_hot_targets(model: keras.Model, width: int, y: np.ndarray | None) -> bool:
    """A custom loss gets the form that the labels have."""
    name, loss = get_loss_name(model), get_loss(model)
    is_stock = type(loss).__module__.startswith("keras.") or isinstance(loss, str) or "categorical" in name
    return width > 1 and "sparse" not in name and (is_stock or (y is not None and y.size > len(y)))


def make_targets(class_indices: np.ndarray, width: int, one_hot: bool) -> np.ndarray:
    """Return class indices in the form that the model's loss and metrics take."""
    if width == 1:
        return class_indices[:, None].astype(np.float32)
    return np.eye(width, dtype=np.float32)[class_indices] if one_hot else class_indices
