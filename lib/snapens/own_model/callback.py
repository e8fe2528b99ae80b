"""`snapens.Snapshots`: a snapshot ensemble from any call of `model.fit`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.ensemblers import fit_serving_weights
from snapens.errors import SnapensError
from snapens.files import PathLike
from snapens.models.inference import take_examples
from snapens.models.keras_internals import get_schedule_counter, set_initial_epoch
from snapens.models.storage import CustomObjects, assign_weights, load_network
from snapens.own_model.definition import SAMPLE_SIZE, TrainingData, VerifiedModelFile, define_run
from snapens.own_model.ensemble import Ensemble, load_ensemble
from snapens.own_model.inputs import convert_inputs, is_stream, iterate_stream
from snapens.own_model.learning_rate import LearningRateSetter, resolve_schedule, restore_learning_rate
from snapens.progress import logger
from snapens.runs import Run, RunDefinition, RunWriter
from snapens.training import callbacks, records
from snapens.training.checkpoints import Checkpointer


class Snapshots(keras.callbacks.Callback):
    """Anneal the learning rate in cosine cycles, and store a snapshot at the end of each.

    Afterwards `snapens.load_ensemble(folder)` predicts with the snapshots, also if training stopped early.

    Args:
        folder: The run directory.
        cycles: The number of cycles. The default is 5, or that of the optimizer's `CyclicCosine`.
        alpha0: The learning rate at the start of a cycle. The default is the optimizer's.
        classes: The class names, in the order of the model's outputs.
        outputs: "logits", "softmax", "sigmoid", "sigmoid_logits" or "regression", where the model does not show it.
        custom_objects: Custom layers and functions, by name.
        validation_data: (x, y), or a finite stream of batches, on which the member weights are fitted.
        resume: Continue the run in `folder`. By default an existing run raises.
    """

    def __init__(
        self,
        folder: PathLike,
        cycles: int | None = None,
        alpha0: float | None = None,
        *,
        classes: Sequence[Any] | None = None,
        outputs: str | None = None,
        custom_objects: CustomObjects = None,
        validation_data: Any = None,
        resume: bool = False,
    ) -> None:
        super().__init__()
        self.writer = RunWriter(Path(folder).expanduser())
        self.cycles, self.alpha0, self.classes, self.outputs = cycles, alpha0, classes, outputs
        self.custom_objects, self.validation_data, self.resume = custom_objects, validation_data, resume
        self.data = TrainingData()
        self.validation_steps: int | None = None
        self.ensemble: Ensemble | None = None
        self._components: list[keras.callbacks.Callback] = []
        self._is_opened = self._is_finished = False

    def start_run(self, initial_epoch: int) -> int:
        """Plan the cycles, create or restore the run, and return the first epoch that is left to train."""
        model, epochs, step_count = self.model, self.params["epochs"], self.params["steps"]
        alpha0 = self._compiled_learning_rate if self.alpha0 is None else self.alpha0
        strategy = self.data.settings.get("strategy", "snapshot")
        schedule = resolve_schedule(model, (epochs - initial_epoch) * step_count, self.cycles, alpha0, strategy)
        self.schedule = schedule
        self._settings = {
            "epochs": epochs - initial_epoch,
            "alpha0": float(alpha0 or schedule.rates[0]),
            "initial_epoch": initial_epoch,
        }
        get_counter = get_schedule_counter if self._compiled_learning_rate is None else None
        if get_counter and (counter := get_counter(model.optimizer)) and not Run(self.writer.directory).is_started:
            raise SnapensError(f"The optimizer's schedule is already at step {counter}. Compile with a new optimizer.")
        self._history = callbacks.HistoryLogger(
            schedule, self.writer, self.data.settings.get("batch_size"), initial_epoch
        )
        self._saver = callbacks.SnapshotSaver(schedule, self.writer, initial_epoch, get_counter=get_counter)
        self._checkpointer = Checkpointer(self.writer, [self._history, self._saver])
        first_epoch = initial_epoch + (self._open_run() if model.built else 0)
        self._components = [
            callbacks.DivergenceCheck(schedule, initial_epoch),
            self._history,
            self._saver,
            self._checkpointer,
        ]
        if self._compiled_learning_rate is not None:
            self._components.append(LearningRateSetter(schedule, initial_epoch, model, self._compiled_learning_rate))
        for component in self._components:
            component.set_model(model)
            component.set_params(self.params)
        self._batch_hooks = [component.on_train_batch_begin for component in (self._saver, *self._components[4:])]
        return first_epoch

    def validate_model(self) -> None:
        if self.model.steps_per_execution != 1:
            raise SnapensError("Snapshots fall on exact steps. Compile the model with steps_per_execution=1.")
        if not self.params["steps"]:
            raise SnapensError(
                "The data's length is unknown, so cycles cannot be planned. Repeat the data, and pass "
                "steps_per_epoch to fit."
            )
        self._compiled_learning_rate = restore_learning_rate(self.model.optimizer)

    def on_train_begin(self, logs: Any = None) -> None:
        if self.data.task:  # snapens.fit has started the run
            return
        self._components, self._is_opened, self._is_finished = [], False, False
        self.validate_model()
        set_initial_epoch(self.model, None)
        if (run := Run(self.writer.directory)).is_started:
            if not self.resume:
                raise SnapensError(f"{run.folder} already holds a run. Pass resume=True, or choose another directory.")
            if not self.model.built:
                self.model.build_from_config(run.model_config["build_config"])
            set_initial_epoch(self.model, self.start_run(run.definition.settings.get("initial_epoch", 0)))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        set_initial_epoch(self.model, None)
        if not self._components:  # Keras reveals initial_epoch only here
            self.start_run(epoch)
        for component in self._components:
            component.on_epoch_begin(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._is_opened and self.model.built:  # a model without an Input is built by its first step
            self._open_run()
        for hook in self._batch_hooks:
            hook(batch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._is_opened:
            self._open_run()
        step_count = self._saver.step - self._saver.epoch_start
        if step_count < self.params["steps"] and not self.model.stop_training:
            raise SnapensError(
                f"The data ran out after {step_count} of {self.params['steps']} steps in epoch {epoch + 1}. Repeat it."
            )
        for component in self._components:
            component.on_epoch_end(epoch, logs)
        if self._saver.snapshot_count > self._recorded_count and not self.data.task:
            self._record_run(is_finished=False)  # so that the directory loads however training ends

    def on_train_end(self, logs: Any = None) -> None:
        set_initial_epoch(self.model, None)
        self.release_resources()
        if self._is_opened and not self._is_finished:
            if not self._saver.snapshot_count:  # stopped within the first cycle
                self._saver.save_snapshot()
            self._record_run(is_finished=True)
            self.writer.remove_temporary_files()
            self._is_finished = True

    def release_resources(self) -> None:
        restore_learning_rate(self.model.optimizer)
        if self._components:
            self._checkpointer.wait_for_write()

    def _get_sample(self) -> Any:
        """Return a few real inputs, or None if the callback has seen none."""
        if self.data.sample is not None or self.validation_data is None:
            return self.data.sample
        if not (is_stream(self.validation_data) or isinstance(self.validation_data, tuple | list)):
            raise SnapensError("validation_data must be (x, y), a tf.data.Dataset or a PyDataset.")
        x = (
            next(iterate_stream(self.validation_data))[0]
            if is_stream(self.validation_data)
            else self.validation_data[0]
        )
        return take_examples(convert_inputs(x, self.model), slice(SAMPLE_SIZE))

    def _open_run(self) -> int:
        """Create the run, or check and restore it. Return the number of epochs that it has completed."""
        model, run, schedule, sample = self.model, Run(self.writer.directory), self.schedule, self._get_sample()
        definition = define_run(model, sample, self.data, schedule, self._settings, self.classes, self.outputs)
        logger.info("%s: %s, from %s", run.name, definition.task, definition.outputs)
        self._is_opened, self._recorded_count = True, 0
        if not run.is_started:
            model_file = VerifiedModelFile(model, sample, self.custom_objects)
            records.initialize_run(self.writer, definition, model, schedule)
            model_file.move_to(run.folder / definition.model_file)
            frozen = set(map(id, model.non_trainable_weights))
            self._saver.base_weights = {
                index: one.numpy() for index, one in enumerate(model.weights) if id(one) in frozen
            }
            return 0
        self._is_finished = run.is_trained and run.info.get("finished", True)
        self._check_stored_run(run, definition)
        if self._is_finished or run.snapshot_count == len(schedule.snapshots):
            logger.info("%s: already trained", run.name)
            assign_weights(model, run.read_snapshot(run.snapshot_count - 1))
            self._saver.set_state({"snapshots": run.snapshot_count})
            self._history.set_state({"history": run.history.to_dict("records")})
            return self._settings["epochs"]
        epoch_count = self._checkpointer.restore_checkpoint(model)
        if run.definition.model_file == "model.keras":
            stored = load_network(run, self.custom_objects).weights
            self._saver.base_weights = {index: one.numpy() for index, one in enumerate(stored) if not one.trainable}
        logger.info("%s: resuming after epoch %d", run.name, epoch_count)
        return epoch_count

    def _check_stored_run(self, run: Run, definition: RunDefinition) -> None:
        stored = run.definition
        definition.batches = stored.batches  # format 1 stored a hash that the seed and the fingerprint imply
        if self.data.is_streamed and definition.data.fingerprint != stored.data.fingerprint:
            # A stream's fingerprint is its first batch, which a shuffle changes.
            if self._is_finished and self.data.task:
                raise SnapensError(
                    f"{run.folder} holds a finished run, and this stream starts with another batch, so it may be other "
                    "data. Open the run with load_ensemble, or choose another directory."
                )
            definition.data.fingerprint = stored.data.fingerprint
        records.check_run_matches(run, definition, self.model)

    def _record_run(self, is_finished: bool) -> None:
        self._recorded_count = count = self._saver.snapshot_count
        self._history.write_history()
        self.writer.write_ensembler(*fit_serving_weights(count, None))
        record = partial(records.mark_trained, self.writer, count, driver="model.fit")
        record(self._checkpointer.elapsed_seconds, finished=False)
        if not is_finished:
            return
        data = Run(self.writer.directory).definition.data
        if self.validation_data is not None and data.classes:
            self.ensemble = load_ensemble(self.writer.directory, self.custom_objects)
            x, y = (self.validation_data, None) if is_stream(self.validation_data) else self.validation_data[:2]
            probs, labels = self.ensemble.predict_labelled(x, y, are_targets=True, step_count=self.validation_steps)
            if self.ensemble.task.name == "classification":
                rows = np.arange(len(labels))[self.data.holdout_order]
                probs, labels, data.sizes["holdout"] = probs[rows], labels[rows], len(rows)
                logits = np.log(np.maximum(probs, np.finfo(np.float32).tiny))
                self.writer.write_split("holdout", {"labels": labels, "rows": rows, "logits": logits})
            self.ensemble.fit_predictions(probs, labels)
        record(self._checkpointer.elapsed_seconds, finished=True, data=data.model_dump())
        if self.ensemble:
            self.ensemble.run = Run(self.writer.directory)
