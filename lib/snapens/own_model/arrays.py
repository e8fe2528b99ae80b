"""The arrays of `snapens.fit`: splitting them, and encoding their labels and weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from snapens.backend import keras
from snapens.datasets.dataset import fingerprint_splits, validate_class_count, validate_inputs
from snapens.errors import SnapensError
from snapens.labels import encode_labels, find_classes
from snapens.models.inference import count_examples, take_examples
from snapens.own_model import tasks
from snapens.own_model.callback import Snapshots
from snapens.own_model.inputs import convert_inputs, get_column_names, is_stream, unwrap_target
from snapens.runs.definition import hash_arrays


def split_examples(
    train: tuple[Any, Any, Any],
    validation_data: Any,
    validation_split: float,
    model: keras.Model,
    columns: list[str] | None,
) -> dict[str, tuple[Any, Any, Any]]:
    """Return (inputs, labels, sample weights) by split. As in Keras, `validation_split` takes the last examples."""
    if validation_data is None and validation_split:
        boundary = int(count_examples(train[0]) * (1 - validation_split))
        if not 0 < boundary < count_examples(train[0]):
            raise SnapensError(f"validation_split={validation_split} leaves no training or no validation examples.")
        return {
            name: (
                take_examples(train[0], part),
                *(None if one is None else getattr(one, "iloc", one)[part] for one in train[1:]),
            )  # type: ignore[misc]
            for name, part in (("train", slice(boundary)), ("holdout", slice(boundary, None)))
        }
    if validation_data is None or is_stream(validation_data):
        return {"train": train}
    if not isinstance(validation_data, tuple | list) or len(validation_data) not in (2, 3):
        raise SnapensError("validation_data must be (x, y), (x, y, sample_weight) or a stream of batches.")
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(tuple(validation_data))
    return {"train": train, "holdout": (convert_inputs(x, model, columns), *map(unwrap_target, (y, sample_weight)))}


def encode_splits(
    model: keras.Model,
    splits: dict[str, tuple[Any, Any, Any]],
    snapshots: Snapshots,
    width: int,
    class_weight: Mapping[Any, float] | None,
) -> tuple[dict[str, tuple[Any, ...]], np.ndarray]:
    """Return each split as the model takes it, and the training examples' hash order. Completes `snapshots.data`."""
    data, train_labels = snapshots.data, splits["train"][1]
    if is_classifier := data.task is not None and data.task.name == "classification":
        hard_labels = {name: tasks.convert_to_hard_labels(y) for name, (_, y, _) in splits.items()}
        classes = find_classes(hard_labels["train"]) if snapshots.classes is None else np.asarray(snapshots.classes)
        validate_class_count(classes)
        if len(classes) != max(width, 2):
            raise SnapensError(
                f"The model has {width} outputs, but there are {len(classes)} classes in the training labels. If "
                "they lack a class, shuffle them before validation_split, or name all classes with classes=."
            )
        snapshots.classes = classes.tolist()
        labels = {name: encode_labels(y, classes, f"{name} labels") for name, y in hard_labels.items()}
        one_hot = tasks.takes_one_hot_targets(model, width, data.labels)
        targets = {name: tasks.make_targets(indices, width, one_hot) for name, indices in labels.items()}
        for name, (_, y, _) in splits.items():
            if tasks.has_fractions(y):  # soft labels go to the loss as they are
                soft_labels = y[classes] if isinstance(y, pd.DataFrame) and width > 1 else y
                targets[name] = np.asarray(soft_labels, np.float32).reshape(len(y), -1)
                if targets[name].shape[1] != width or not (one_hot or width == 1):
                    raise SnapensError(f"Soft {name} labels need {width} columns, and a loss that is not sparse.")
    else:
        names, classes = get_column_names(train_labels), np.array([])
        if data.task is not None and data.task.name == "multilabel" and snapshots.classes is None:
            snapshots.classes = names
        ordered = {
            name: y.rename(columns=str)[names] if names and hasattr(y, "columns") else y
            for name, (_, y, _) in splits.items()
        }
        labels = targets = {
            name: validate_inputs(y, f"{name} labels").astype(np.float32) for name, y in ordered.items()
        }
    weights = {
        name: None if split[2] is None else validate_inputs(split[2], "sample weights").astype(np.float32)
        for name, split in splits.items()
    }
    if class_weight:
        if not is_classifier:
            raise SnapensError("class_weight needs one class per example. Pass sample_weight instead.")
        table = np.ones(len(classes), np.float32)
        table[encode_labels(list(class_weight), classes, "class_weight keys")] = list(class_weight.values())
        weights["train"] = table[labels["train"]] * (1 if weights["train"] is None else weights["train"])
    hashed = {
        name: (keras.tree.flatten(x), targets[name] if tasks.has_fractions(y) else labels[name])
        for name, (x, y, _) in splits.items()
    }
    data.fingerprint, orders = fingerprint_splits(hashed, classes, hash_class_names=True)
    data.sizes, data.holdout_order = {"train": len(orders["train"])}, orders.get("holdout", ...)
    if (train_weights := weights["train"]) is not None:
        if len(train_weights) != len(orders["train"]):
            raise SnapensError(f"There are {len(orders['train'])} examples but {len(train_weights)} sample weights.")
        data.example_weights = hash_arrays(train_weights[orders["train"]])
    return {
        name: keras.utils.pack_x_y_sample_weight(splits[name][0], targets[name], weights[name]) for name in splits
    }, orders["train"]
