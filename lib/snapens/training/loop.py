"""Training one run of a study."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from snapens.backend import find_device, keras
from snapens.errors import SnapensError
from snapens.files import PathLike
from snapens.models.networks import add_flip_averaging
from snapens.models.optimized import clone_optimized_model
from snapens.models.storage import assign_weights
from snapens.progress import logger
from snapens.runs import DataDefinition, Run, RunDefinition, RunWriter
from snapens.runs.definition import FORMAT_VERSION, ScheduleSummary
from snapens.schedules import Plan
from snapens.settings import Settings
from snapens.settings.recipes import Recipe
from snapens.training import callbacks, driver, records
from snapens.training.batches import Batches
from snapens.training.checkpoints import Checkpointer
from snapens.training.evaluation import Evaluator, TestErrorRecorder, compute_landscape, write_logits
from snapens.training.optimizers import CoupledSGD, MuonAndSGD

ops = keras.ops
PROBABILITY_CLIP = 1e-7
SATURATED_LOSS = -0.75 * math.log(PROBABILITY_CLIP)  # a clipped loss cannot overflow; it stays near this bound


def train(model: keras.Model, batches: Batches, plan: Plan, folder: PathLike, settings: Settings) -> Run:
    """Train a network by the recipe of `settings`. An interrupted run resumes, and a finished one is kept.

    Args:
        model: Functional or Sequential, from raw pixels to logits. It is left with the last snapshot's weights.
        batches: From `Batches.for_settings`.
        plan: The learning rate of each step, and the snapshot steps.
        folder: The run directory.
        settings: The run's settings.

    Raises:
        SnapensError: If `folder` holds another run, or training diverges.
    """
    if len(plan.rates) % batches.steps_per_epoch:
        raise SnapensError(f"len(plan.rates)={len(plan.rates)} is not a multiple of {batches.steps_per_epoch} steps.")
    run, writer, snapshot_count = Run(Path(folder)), RunWriter(Path(folder)), len(plan.snapshots)
    predictor = add_flip_averaging(model) if settings.uses_flip_averaging else model
    with writer.hold_lock("training"):
        definition = _define_run(run, batches, plan, settings)
        if run.is_started:
            records.check_run_matches(Run(run.folder), definition, predictor)
        else:
            records.initialize_run(writer, definition, predictor, plan)
        if run.is_trained:
            logger.info("%s: already trained", run.name)
        else:
            steps_per_call = driver.choose_steps_per_call(batches)
            if run.snapshot_count == snapshot_count:
                seconds = float(run.history["seconds"].sum())
            else:
                seconds = _train_snapshots(model, batches, plan, writer, settings, steps_per_call)
            start_time = time.perf_counter()
            _store_logits(model, batches, plan, writer, settings)
            seconds += time.perf_counter() - start_time
            records.mark_trained(writer, snapshot_count, seconds, f"device, {steps_per_call} steps per call")
        writer.remove_temporary_files()
        if settings.diagnostics and snapshot_count > 1 and not run.has_file("landscape.csv"):
            evaluator = Evaluator(
                clone_optimized_model(model, find_device().resolve_precision(settings.precision)), batches
            )
            writer.write_table("landscape.csv", compute_landscape(_read_members(run), evaluator))
        assign_weights(model, run.read_snapshot(snapshot_count - 1))
    return Run(run.folder)


def _define_run(run: Run, batches: Batches, schedule: Plan, settings: Settings) -> RunDefinition:
    format_version = run.definition.format_version if run.is_started else FORMAT_VERSION
    return RunDefinition(
        settings=settings.model_dump(),
        data=DataDefinition(**batches.data.describe_data()),
        plan=ScheduleSummary.from_schedule(schedule),
        batches=batches.hash_first_batch(format_version),
        # A finished run keeps the loss that it was trained with, and the report labels it.
        clipped_loss=run.definition.clipped_loss if run.is_trained else settings.recipe_config.clipped_loss,
    )


def compute_loss(labels: Any, logits: Any, recipe: Recipe) -> Any:
    targets = ops.one_hot(ops.cast(labels, "int32"), logits.shape[-1])
    if not recipe.clipped_loss:
        return keras.losses.categorical_crossentropy(targets, logits, True, recipe.label_smoothing)
    # Written out, because Keras's own loss recovers the logits of a softmax and then does not clip.
    return -ops.log(ops.clip(ops.sum(targets * ops.softmax(logits), -1), PROBABILITY_CLIP, 1 - PROBABILITY_CLIP))


def compile_training_model(model: keras.Model, settings: Settings) -> keras.Model:
    training_model = clone_optimized_model(model, find_device().resolve_precision(settings.precision))
    recipe = settings.recipe_config
    sgd_arguments = (settings.alpha0, recipe.momentum, settings.weight_decay)
    optimizer = MuonAndSGD(*sgd_arguments, recipe.muon) if recipe.muon else CoupledSGD(*sgd_arguments)
    loss = keras.losses.Loss(name="loss")
    loss.call = partial(compute_loss, recipe=recipe)
    training_model.compile(optimizer, loss, metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")])
    optimizer.build(training_model.trainable_variables)
    training_model.stop_training = False
    return training_model


def _train_snapshots(
    model: keras.Model, batches: Batches, schedule: Plan, writer: RunWriter, settings: Settings, steps_per_call: int
) -> float:
    """Train from the newest checkpoint to the last snapshot, and return the seconds of all attempts."""
    history = callbacks.HistoryLogger(schedule, writer, batches.batch_size)
    saver = callbacks.SnapshotSaver(schedule, writer)
    checkpointer = Checkpointer(writer, [history, saver])
    training_model, name = compile_training_model(model, settings), writer.directory.name
    epochs = range(checkpointer.restore_checkpoint(training_model), len(schedule.rates) // batches.steps_per_epoch)
    action = f"resuming after epoch {epochs.start} of" if epochs.start else "training for"
    platform = f"{find_device().name}, {keras.backend.backend()}, {callbacks.get_precision(training_model)}"
    logger.info("%s: %s %d epochs on %s", name, action, epochs.stop, platform)
    # The history precedes the saver, so that it is complete whenever the last snapshot exists.
    callback_list = [
        callbacks.DivergenceCheck(
            schedule, max_loss=SATURATED_LOSS if settings.recipe_config.clipped_loss else math.inf
        ),
        *([TestErrorRecorder(Evaluator(training_model, batches))] if settings.diagnostics else []),
        history,
        saver,
        *([callbacks.Reinitializer(schedule, batches.seed)] if schedule.reinitialize else []),
        checkpointer,
        callbacks.ProgressBar(schedule, name),
    ]
    try:
        driver.run_epochs(training_model, batches, schedule, epochs, callback_list, steps_per_call)
    finally:
        checkpointer.wait_for_write()
    return checkpointer.elapsed_seconds


def _read_members(run: Run) -> list[list[Any]]:
    return [list(run.read_snapshot(index).values()) for index in range(run.snapshot_count)]


def _store_logits(model: keras.Model, batches: Batches, schedule: Plan, writer: RunWriter, settings: Settings) -> None:
    def create_evaluator(network: keras.Model) -> Evaluator:
        return Evaluator(add_flip_averaging(network) if settings.uses_flip_averaging else network, batches)

    members, network = _read_members(Run(writer.directory)), clone_optimized_model(model)
    groups = {} if schedule.reinitialize or len(members) < 2 else {"swa_last_2": members[-2:], "swa_all": members}
    averager = Evaluator(network, batches)
    averages = {method: averager.assign_combination(group) for method, group in groups.items()}
    evaluator = train_evaluator = create_evaluator(network)
    if settings.recipe_config.reduced_precision_train_logits:
        precision = find_device().resolve_precision(settings.precision)
        train_evaluator = create_evaluator(clone_optimized_model(model, precision))
    write_logits(writer, members, averages, evaluator, train_evaluator)
