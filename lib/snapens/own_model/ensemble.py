"""A trained run as a predictor."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from snapens.backend import keras
from snapens.ensemblers import fit_serving_weights
from snapens.ensemblers.base import apply_weights
from snapens.ensemblers.early_exit import calibrate_threshold, run_early_exit
from snapens.errors import SnapensError
from snapens.files import PathLike
from snapens.labels import encode_labels
from snapens.models.averaging import STATISTICS_EXAMPLE_COUNT, WeightAverager
from snapens.models.inference import count_examples, predict_outputs, take_examples
from snapens.models.storage import CustomObjects, assign_weights, load_network
from snapens.own_model import evaluation, export
from snapens.own_model.graph import MemberGraph
from snapens.own_model.inputs import convert_inputs, is_stream, iterate_stream, unwrap_target
from snapens.own_model.tasks import Task, convert_to_hard_labels
from snapens.runs import Run, RunWriter, load_run
from snapens.runs.definition import hash_arrays

CHUNK_VALUES = 2**25  # of inputs that are processed at once
STATISTICS_BATCH_SIZE = 128


@dataclass(eq=False, repr=False)
class Ensemble:
    """The members of a run and their weights. Every `x` is anything that `snapens.fit` takes."""

    run: Run
    network: keras.Model  # with the last snapshot's weights
    custom_objects: CustomObjects
    members: dict[str, dict[int, np.ndarray]]  # model weights, by member name
    member_weights: np.ndarray
    space: str  # "probability" or "log"
    fit_data: tuple[np.ndarray, np.ndarray] | None = None  # the validation probabilities and labels
    threshold: float | None = None  # for early exit
    is_stored: bool = False  # whether these are the run's own members, so that fitted values are written to it

    def __repr__(self) -> str:
        return f"Ensemble({len(self.members)} members, {self.task.name})"

    @property
    def task(self) -> Task:
        return Task(self.run.definition.task, self.run.definition.outputs)

    @cached_property
    def classes(self) -> np.ndarray:
        return np.array(self.run.definition.data.classes)

    @property
    def history(self) -> pd.DataFrame:
        """A row per epoch, with the model's own metrics and the `val_` columns."""
        return self.run.history

    def last(self, k: int | None) -> "Ensemble":
        """Return the ensemble of the last k snapshots, weighted on any stored validation predictions."""
        if k in (None, len(self.members)):
            return self
        if k is None or k not in range(1, len(self.members)):
            raise SnapensError(f"last must be from 1 to the number of snapshots, {len(self.members)}; got {k}.")
        fit_data = self.fit_data and (self.fit_data[0][:, -k:], self.fit_data[1])
        return self._replace_members(dict(list(self.members.items())[-k:]), fit_data)

    def member_probs(self, x: Any) -> np.ndarray:
        """Return each member's probabilities, of shape (examples, members, classes); for regression, its values."""
        return np.concatenate([self._predict_members(inputs) for inputs, _ in self._iterate_chunks(x)])

    def predict_proba(self, x: Any, early_exit: bool = False) -> np.ndarray:
        """Return probabilities of shape (examples, classes), in the order of `classes`.

        With `early_exit`, an example skips the earlier members once its prediction is settled.
        """
        self._validate_task("predict_proba", "classification", "multilabel")
        return self._predict_combined(x, early_exit)

    def predict(self, x: Any, early_exit: bool = False) -> np.ndarray:
        """Return the class of each example; 0 or 1 per label for multi-label; the members' mean for regression."""
        combined = self._predict_combined(x, early_exit)
        if self.task.name == "classification":
            return self.classes[combined.argmax(axis=1)]
        return combined if self.task.name == "regression" else (combined > 0.5).astype(int)

    def predict_uncertainty(self, x: Any) -> pd.DataFrame:
        """Return a row per example: confidence, entropy, mutual information and disagreement; or mean and std."""
        members = self.member_probs(x)
        table = evaluation.tabulate_uncertainty(self.task, members, self._combine(members), self.classes)
        return table.set_axis(x.index) if isinstance(x, pd.DataFrame | pd.Series) else table

    def evaluate(self, x: Any, y: Any = None) -> pd.DataFrame:
        """Return a row of metrics for each member and one for the ensemble. `error` is in percent."""
        members, labels = self.predict_labelled(x, y)
        rows = dict(zip(self.members, members.swapaxes(0, 1), strict=True)) | {"ensemble": self._combine(members)}
        width = int(np.prod(self._graph.outputs[0].shape[1:])) if self.task.name != "regression" else 0
        return evaluation.tabulate_metrics(self.run.definition, rows, labels, width, self.custom_objects)

    def fit_weights(self, x: Any, y: Any = None) -> Self:
        """Fit the recommended ensembler on examples that were not trained on, and store the weights in the run."""
        self._validate_task("fit_weights", "classification", "multilabel")
        return self.fit_predictions(*self.predict_labelled(x, y))

    def calibrate_early_exit(self, x: Any) -> float:
        """Set, store and return the lowest threshold at which at most 0.1% of the predictions on `x` change."""
        self._validate_task("early exit", "classification")
        self.threshold = calibrate_threshold(self.member_probs(x), self.member_weights, self.space)
        self._store_ensembler()
        return self.threshold

    def average_weights(self, x: Any, last: int | None = None) -> "Ensemble":
        """Return a one-member ensemble with the mean weights of the last snapshots (by default all).

        Batch normalization statistics are measured on up to 5,000 examples of `x`, usually the training inputs.
        """
        if self.run.definition.plan.fresh_starts:
            raise SnapensError("The members of an independent run have no meaningful weight average.")
        network, members = load_network(self.run, self.custom_objects), []
        for member in self.last(last).members.values():
            assign_weights(network, member)
            members.append(network.get_weights())
        averaged = WeightAverager(network).assign_combination(members, self._sample_batches(x))
        return self._replace_members({f"average of {len(members)}": dict(enumerate(averaged))}, None)

    def export(self, path: PathLike, last: int | None = None) -> Path:
        """Write one model that needs no snapens: a .keras file, an .onnx file or, without a suffix, a SavedModel.

        It maps raw inputs to what `predict_proba` returns; for regression, to what `predict` returns.
        """
        kept, target = self.last(last), Path(path).expanduser()
        export.validate_export_path(target)
        # Distinct names let two exports be layers of one model.
        digest = hash_arrays(
            kept.member_weights, *chain.from_iterable(member.values() for member in kept.members.values())
        )
        name = f"ensemble_{re.sub(r'[^A-Za-z0-9]', '_', target.stem)}_{digest[:8]}"
        model = export.build_export_model(kept._build_graph(), self.task, kept.member_weights, kept.space, name)
        export.write_export(model, target, self.classes.tolist())
        return target

    def predict_labelled(
        self, x: Any, y: Any = None, are_targets: bool = False, step_count: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `member_probs` and encoded labels. Numeric labels are indices in a stream, or with `are_targets`."""
        chunks = [(self._predict_members(inputs), labels) for inputs, labels in self._iterate_chunks(x, step_count)]
        members = np.concatenate([probs for probs, _ in chunks])
        if y is None and chunks[0][1] is None:
            raise SnapensError("The labels are missing. Pass y, or a stream of (x, y) batches.")
        if y is None:
            y, are_targets = np.concatenate([labels for _, labels in chunks]), True
        y = unwrap_target(y)
        if len(y) != len(members):
            raise SnapensError(f"There are {len(members)} inputs but {len(y)} labels.")
        if self.task.name == "classification":
            y = convert_to_hard_labels(y)
            are_indices = are_targets and np.asarray(y).dtype.kind in "iufb"
            return members, encode_labels(
                np.asarray(y) if are_indices else y, np.arange(len(self.classes)) if are_indices else self.classes
            )
        if isinstance(y, pd.DataFrame) and self.classes.dtype.kind == "U":
            y = y.rename(columns=str)[self.classes]
        targets = np.asarray(y, np.float32).reshape(members[:, 0].shape)
        return members, targets.round() if self.task.name == "multilabel" else targets

    def fit_predictions(self, members: np.ndarray, labels: np.ndarray) -> Self:
        self.fit_data = (
            (evaluation.split_labels(members), labels.astype(int).ravel())
            if self.task.name == "multilabel"
            else (members, labels)
        )
        self.member_weights, self.space = fit_serving_weights(len(self.members), self.fit_data)
        self.threshold = None
        self._store_ensembler()
        return self

    def _store_ensembler(self) -> None:
        if self.is_stored:
            arrays = dict(zip(("probs", "labels"), self.fit_data or (), strict=False))
            threshold = {} if self.threshold is None else {"threshold": self.threshold}
            RunWriter(self.run.folder).write_ensembler(self.member_weights, self.space, **arrays, **threshold)

    def _replace_members(self, members: dict[str, dict[int, np.ndarray]], fit_data: Any) -> "Ensemble":
        member_weights, space = fit_serving_weights(len(members), fit_data)
        return replace(
            self,
            members=members,
            member_weights=member_weights,
            space=space,
            fit_data=fit_data,
            threshold=None,
            is_stored=False,
        )

    def _validate_task(self, operation: str, *task_names: str) -> None:
        if self.task.name not in task_names:
            raise SnapensError(
                f"{operation} requires {' or '.join(task_names)}, and this run's task is {self.task.name}."
            )

    def _build_graph(self) -> MemberGraph:
        return MemberGraph(
            [load_network(self.run, self.custom_objects) for _ in self.members], list(self.members.values())
        )

    @cached_property
    def _graph(self) -> MemberGraph:
        return self._build_graph()

    def _iterate_chunks(self, x: Any, step_count: int | None = None) -> Iterator[tuple[Any, Any]]:
        for batch, labels in iterate_stream(x, step_count) if is_stream(x) else [(x, None)]:
            inputs = convert_inputs(batch, self.network, self.run.definition.columns)
            size = max(CHUNK_VALUES // sum(np.size(array[0]) for array in keras.tree.flatten(inputs)), 1)
            for start in range(0, count_examples(inputs), size):
                yield (
                    take_examples(inputs, slice(start, start + size)),
                    None if labels is None else labels[start : start + size],
                )

    def _sample_batches(self, x: Any) -> Iterator[Any]:
        """Arrays are sampled at random, since they may be sorted by class."""
        if not is_stream(x):
            arrays = convert_inputs(x, self.network, self.run.definition.columns)
            indices = np.random.default_rng(0).permutation(count_examples(arrays))[:STATISTICS_EXAMPLE_COUNT]
            x = (
                take_examples(arrays, part)
                for part in np.array_split(indices, len(indices) // STATISTICS_BATCH_SIZE or 1)
            )
        example_count = 0
        for inputs, _ in self._iterate_chunks(x, STATISTICS_EXAMPLE_COUNT):
            yield inputs
            if (example_count := example_count + count_examples(inputs)) >= STATISTICS_EXAMPLE_COUNT:
                return

    def _predict_members(self, inputs: Any) -> np.ndarray:
        outputs = keras.tree.flatten(predict_outputs(self._graph.model, inputs))
        return np.stack(list(map(self.task.convert_outputs, outputs)), axis=1)

    def _combine(self, members: np.ndarray) -> np.ndarray:
        if self.task.name == "multilabel":
            return apply_weights(evaluation.split_labels(members), self.member_weights, self.space)[:, 1].reshape(
                len(members), -1
            )
        return (
            members.mean(axis=1)
            if self.task.name == "regression"
            else apply_weights(members, self.member_weights, self.space)
        )

    def _predict_combined(self, x: Any, early_exit: bool) -> np.ndarray:
        if early_exit:
            self._validate_task("early exit", "classification")
            if self.threshold is None and self.fit_data:
                self.threshold = calibrate_threshold(self.fit_data[0], self.member_weights, self.space)
        chunks = (inputs for inputs, _ in self._iterate_chunks(x))
        return np.concatenate(
            [self._exit_early(one) if early_exit else self._combine(self._predict_members(one)) for one in chunks]
        )

    def _exit_early(self, inputs: Any) -> np.ndarray:
        graph = self._graph
        features = keras.tree.flatten(predict_outputs(graph.trunk, inputs)) if graph.has_trunk else inputs

        def predict_member(member: int, indices: np.ndarray) -> np.ndarray:
            return self.task.convert_outputs(predict_outputs(graph.heads[member], take_examples(features, indices)))

        return run_early_exit(predict_member, count_examples(inputs), self.member_weights, self.space, self.threshold)[
            0
        ]


def load_ensemble(folder: PathLike, custom_objects: CustomObjects = None) -> Ensemble:
    """Load the ensemble in a run directory of `snapens.fit`, `Snapshots` or a study.

    Args:
        folder: The run directory.
        custom_objects: Custom layers, functions and metrics, by name.
    """
    run = load_run(folder)
    network, stored = load_network(run, custom_objects), run.read_ensembler()
    members = {f"snapshot {index + 1}": run.read_snapshot(index) for index in range(run.info["snapshots"])}
    assign_weights(network, list(members.values())[-1])
    fit_data = (stored["probs"], stored["labels"]) if "probs" in stored else None
    if fit_data is None and "holdout" in run.definition.data.sizes:
        fit_data = (run.probs("holdout"), run.labels("holdout"))
    threshold = stored["threshold"].item() if "threshold" in stored else None
    return Ensemble(
        run, network, custom_objects, members, stored["weights"], stored["space"].item(), fit_data, threshold, True
    )
