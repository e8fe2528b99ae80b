"""Tables of metrics and of uncertainty, from members' predictions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from snapens.analysis.metrics import compute_metrics
from snapens.backend import keras
from snapens.models.storage import CustomObjects
from snapens.own_model.tasks import Task, make_targets
from snapens.progress import logger
from snapens.runs import RunDefinition


def split_labels(probs: np.ndarray) -> np.ndarray:
    """Turn (examples, [members,] labels) sigmoid outputs into (examples * labels, [members,] 2) binary problems."""
    positive = np.moveaxis(probs, -1, 1).reshape(-1, *probs.shape[1:-1])
    return np.stack([1 - positive, positive], axis=-1)


def _restore_metrics(
    definition: RunDefinition, custom_objects: CustomObjects
) -> Callable[[Any, Any], dict[str, float]]:
    """Return a function that computes the metrics that the model was compiled with."""
    holder = keras.Model()
    try:
        metrics = keras.tree.flatten(keras.saving.deserialize_keras_object(definition.metrics, custom_objects))
    except (TypeError, ValueError):
        logger.warning("The model's own metrics are omitted. Pass the custom ones in custom_objects.")
        metrics = []
    holder.compile(None, metrics=[metric for metric in metrics if metric is not None] or None)

    def compute_own_metrics(targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        holder.reset_metrics()
        results = holder.compute_metrics(None, *map(keras.ops.convert_to_tensor, (targets, outputs)))
        return {name: float(np.mean(value)) for name, value in results.items() if name != "loss"}

    return compute_own_metrics


def tabulate_metrics(
    definition: RunDefinition,
    predictions: Mapping[str, np.ndarray],
    labels: np.ndarray,
    width: int,
    custom_objects: CustomObjects,
) -> pd.DataFrame:
    task, compute_own_metrics = Task(definition.task, definition.outputs), _restore_metrics(definition, custom_objects)
    targets = make_targets(labels, width, definition.one_hot_targets) if task.name == "classification" else labels
    rows = {}
    for name, values in predictions.items():
        if task.name == "regression":
            metrics = {
                "rmse": float(np.sqrt(np.mean((values - labels) ** 2))),
                "mae": float(np.abs(values - labels).mean()),
            }
        else:
            is_multilabel = task.name == "multilabel"
            metrics = compute_metrics(split_labels(values) if is_multilabel else values, labels.astype(int).ravel())[0]
        rows[name] = metrics | compute_own_metrics(targets, task.restore_outputs(values, width)) | metrics
    return pd.DataFrame(rows).T


def tabulate_uncertainty(task: Task, members: np.ndarray, combined: np.ndarray, classes: np.ndarray) -> pd.DataFrame:
    """Entropies are in nats. For multi-label outputs, each column is the mean over the labels."""
    example_count = len(members)
    if task.name == "regression":
        parts = {"mean": combined.reshape(example_count, -1), "std": members.std(axis=1).reshape(example_count, -1)}
        suffixes = [""] if parts["mean"].shape[1] == 1 else [f"_{index}" for index in range(parts["mean"].shape[1])]
        return pd.DataFrame(
            {name + suffix: column for name in parts for suffix, column in zip(suffixes, parts[name].T, strict=True)}
        )
    if task.name == "multilabel":
        members, combined = split_labels(members), split_labels(combined)
    predicted = combined.argmax(axis=1)
    columns = {
        "confidence": combined.max(axis=1),
        "entropy": entr(combined).sum(axis=1),
        "mutual_information": np.maximum(
            entr(members.mean(axis=1)).sum(axis=1) - entr(members).sum(axis=2).mean(axis=1), 0
        ),
        "disagreement": (members.argmax(axis=2) != predicted[:, None]).mean(axis=1),
    }
    table = pd.DataFrame({name: values.reshape(example_count, -1).mean(axis=1) for name, values in columns.items()})
    if task.name == "classification":
        table.insert(0, "prediction", classes[predicted])
    return table
