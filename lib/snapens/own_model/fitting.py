"""`snapens.fit`: encodes the labels, and calls `model.fit` with the Snapshots callback."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.datasets.dataset import fingerprint_splits
from snapens.errors import SnapensError
from snapens.files import PathLike
from snapens.models.inference import take_examples
from snapens.models.keras_internals import isolate_step_functions
from snapens.models.storage import CustomObjects
from snapens.own_model import tasks
from snapens.own_model.arrays import encode_splits, split_examples
from snapens.own_model.callback import Snapshots
from snapens.own_model.definition import SAMPLE_SIZE, TrainingData
from snapens.own_model.ensemble import Ensemble, load_ensemble
from snapens.own_model.inputs import (
    call_model,
    convert_inputs,
    convert_tensor,
    get_column_names,
    is_stream,
    unwrap_target,
)
from snapens.own_model.streams import open_stream, stream_arrays
from snapens.schedules import count_epoch_steps
from snapens.settings import Settings
from snapens.training.callbacks import ProgressBar

DEFAULT_BATCH_SIZE = 32


def fit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    folder: PathLike,
    validation_data: Any = None,
    epochs: int = 20,
    cycles: int | None = None,
    alpha0: float | None = None,
    batch_size: int | None = DEFAULT_BATCH_SIZE,
    strategy: str = "snapshot",
    seed: int = 0,
    outputs: str | None = None,
    classes: Sequence[Any] | None = None,
    custom_objects: CustomObjects = None,
    validation_split: float = 0,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: int | str | None = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    **fit_options: Any,
) -> Ensemble:
    """Train `model` in place with a cyclic learning rate, and return the ensemble of its snapshots.

    The same call resumes an interrupted run, or returns a finished one. Arguments that are not listed here are as in
    `model.fit`.

    Args:
        model: A compiled model keeps its optimizer and loss. Any other gets Nesterov SGD at 0.1.
        x: Arrays, a DataFrame, a dict or list of them, a tf.data.Dataset, a PyDataset or a generator.
        y: With arrays: integers, one-hot rows or strings; multi-hot rows; or regression targets.
        folder: The run directory.
        validation_data: (x, y) or a stream. The recommended ensembler is fitted on it; without it, members are
            averaged.
        cycles: The number of snapshots, 5 by default.
        alpha0: The learning rate at the start of a cycle. The default is the optimizer's.
        strategy: "snapshot", "single", "linear" or "fge".
        seed: Seeds the order in which arrays are batched.
        outputs: "logits", "softmax", "sigmoid", "sigmoid_logits" or "regression", where the model does not show it.
        classes: The class names in output order. The default is the sorted labels, or a stream's `class_names`.
        custom_objects: Custom layers and functions, by name.
        verbose: Keras's. The default shows one progress bar for the whole run.

    Raises:
        SnapensError: If the model cannot be restored, the input is invalid, or `folder` holds another run.
    """
    options = {
        "epochs": epochs,
        "batch_size": DEFAULT_BATCH_SIZE if batch_size is None else batch_size,
        "strategy": strategy,
        "seed": seed,
    }
    settings = Settings.parse({**options, "cycles": cycles, "alpha0": alpha0})
    if settings.strategy == "independent":
        raise SnapensError("snapens.fit trains the one model it is given. For independent runs, call it once for each.")
    data = TrainingData(settings=settings.model_dump(include={"batch_size", "strategy", "seed"}))
    data.is_streamed, data.columns = is_stream(x), get_column_names(x)
    snapshots = Snapshots(folder, cycles, alpha0, outputs=outputs, custom_objects=custom_objects, resume=True)
    snapshots.data, snapshots.classes = data, getattr(x, "class_names", None) if classes is None else classes
    if isinstance(validation_data, Iterator):  # it is needed after every epoch, and again at the end
        batches = islice(validation_data, fit_options.pop("validation_steps", None))
        validation_data = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)

    if data.is_streamed:
        if y is not None or sample_weight is not None or validation_split:
            raise SnapensError(
                "With a stream, y and sample_weight belong in its batches. Use validation_data, not validation_split."
            )
        stream, first_batch, step_count = open_stream(x, steps_per_epoch)
        inputs, labels = convert_inputs(first_batch[0], model), np.asarray(unwrap_target(first_batch[1]))
        _prepare_model(model, data, inputs, labels, outputs, settings.alpha0)
        _describe_stream(data, inputs, labels, class_weight)
        defaults = {
            "class_weight": class_weight,
            "steps_per_epoch": steps_per_epoch,
            "shuffle": isinstance(x, keras.utils.PyDataset),
        }
    else:
        if y is None or steps_per_epoch:
            raise SnapensError("Arrays need y, and take no steps_per_epoch: an epoch is one pass over them.")
        inputs, output_names = convert_inputs(x, model), list(y) if isinstance(y, Mapping) else []
        y, sample_weight = unwrap_target(y), unwrap_target(sample_weight)
        width = _prepare_model(model, data, inputs, y, outputs, settings.alpha0)
        splits = split_examples((inputs, y, sample_weight), validation_data, validation_split, model, data.columns)
        arrays, order = encode_splits(model, splits, snapshots, width, class_weight)
        for name in output_names:
            arrays = {split: (one[0], *({name: part} for part in one[1:])) for split, one in arrays.items()}
        validation_data = arrays.get("holdout", validation_data)
        step_count = count_epoch_steps(len(order), settings.batch_size)
        data.settings["seed"] = settings.seed if fit_options.pop("shuffle", True) else None
        defaults = {"steps_per_epoch": step_count, "shuffle": False}

    snapshots.validation_data, snapshots.validation_steps = validation_data, fit_options.get("validation_steps")
    if not is_stream(validation_data):
        validation_data = keras.tree.map_structure(_convert_strings, validation_data)
        defaults["validation_batch_size"] = settings.batch_size
    snapshots.set_model(model)
    snapshots.set_params({"epochs": settings.epochs, "steps": step_count})
    snapshots.validate_model()
    with snapshots.writer.hold_lock("training"), isolate_step_functions(model):
        try:
            if remaining := range(snapshots.start_run(initial_epoch), settings.epochs):
                if not data.is_streamed:
                    stream = stream_arrays(
                        arrays["train"], order, settings.batch_size, data.settings["seed"], remaining
                    )
                progress_bar = ProgressBar(snapshots.schedule, snapshots.writer.directory.name, initial_epoch)
                model.fit(
                    stream,
                    validation_data=validation_data,
                    initial_epoch=remaining.start,
                    epochs=remaining.stop,
                    callbacks=[*(callbacks or ()), snapshots, *([progress_bar] if verbose is None else [])],
                    verbose=verbose or 0,
                    **defaults | fit_options,
                )
            snapshots.on_train_end()
        finally:
            snapshots.release_resources()
    return snapshots.ensemble or load_ensemble(folder, custom_objects)


def _prepare_model(
    model: keras.Model, data: TrainingData, inputs: Any, y: Any, outputs: str | None, alpha0: float
) -> int:
    """Record the task in `data`, compile the model if it is not compiled, and return its number of outputs."""
    data.sample, data.labels = take_examples(inputs, slice(SAMPLE_SIZE)), np.asarray(y)
    sample_outputs = call_model(model, data.sample)
    data.task, width = tasks.infer_task(model, sample_outputs, outputs, data.labels), sample_outputs[0].size
    if not model.compiled:
        is_passed_through = data.is_streamed or tasks.has_fractions(y)
        _compile_model(model, data.task, width, alpha0, one_hot=is_passed_through and data.labels.size > len(y))
    return width


def _describe_stream(
    data: TrainingData, inputs: Any, labels: np.ndarray, class_weight: Mapping[Any, float] | None
) -> None:
    """A stream is identified by its first batch."""
    first_batch = {"train": (keras.tree.flatten(inputs), labels)}
    data.fingerprint, _ = fingerprint_splits(first_batch, np.array([]), hash_class_names=False)
    data.settings["batch_size"] = len(labels)
    data.example_weights = json.dumps(sorted(class_weight.items()), default=float) if class_weight else None


def _convert_strings(value: Any) -> Any:
    """Keras rejects validation arrays of dtype object."""
    return convert_tensor(value) if isinstance(value, np.ndarray) and value.dtype == object else value


def _compile_model(model: keras.Model, task: tasks.Task, width: int, alpha0: float, one_hot: bool) -> None:
    # Clipping keeps this learning rate from diverging in a model without normalization layers.
    optimizer = keras.optimizers.SGD(alpha0, momentum=0.9, nesterov=True, global_clipnorm=1)
    from_logits = task.outputs == "logits"
    if task.name == "regression":
        model.compile(optimizer, "mse")
    elif width == 1 or task.name == "multilabel":
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0 if from_logits else 0.5)
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=from_logits), metrics=[accuracy])
    else:
        loss = keras.losses.CategoricalCrossentropy if one_hot else keras.losses.SparseCategoricalCrossentropy
        model.compile(optimizer, loss(from_logits=from_logits), metrics=["accuracy"])
