"""Runs Keras's own `train_step` on batches that are already on the device, many steps per call."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from snapens.backend import compile_function, find_device, keras, on_tensorflow
from snapens.schedules import Plan
from snapens.training.augmentation import Draws
from snapens.training.batches import Batches

MAX_CHUNK_VALUES = 2**28  # 1 GiB of float32 pixels; a CIFAR epoch has 0.57 GiB
StepRunner = Callable[[Any, np.ndarray, np.ndarray], None]


def choose_steps_per_call(batches: Batches) -> int:
    """One on a CPU, where a scanned convolution is about 50 times slower. On a GPU, an epoch if its pixels fit."""
    if not find_device().is_gpu:
        return 1
    max_steps = MAX_CHUNK_VALUES // (batches.batch_size * int(np.prod(batches.data.input_shape)))
    return int(np.clip(max_steps, 1, batches.steps_per_epoch))


def _make_tensorflow_runner(model: keras.Model) -> StepRunner:
    import tensorflow as tf

    @compile_function
    def run_step(images: Any, labels: Any, learning_rate: Any) -> None:
        model.optimizer.learning_rate.assign(learning_rate)
        model.train_step((images, labels))

    @tf.function
    def run_steps(images: Any, labels: Any, learning_rates: Any) -> None:
        for index in range(1) if len(labels) == 1 else tf.range(len(labels)):
            run_step(images[index], labels[index], learning_rates[index])

    return run_steps


def _make_jax_runner(model: keras.Model) -> StepRunner:
    import jax

    optimizer = model.optimizer
    groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables, model.metrics_variables)
    learning_rate_index = [variable is optimizer.learning_rate for variable in optimizer.variables].index(True)

    def run_step(state: Any, batch: Any) -> tuple[Any, None]:
        state[2][learning_rate_index] = batch[2]
        return model.train_step(state, batch[:2])[1], None

    @jax.jit
    def scan_steps(state: Any, *chunk: Any) -> Any:
        if len(chunk[0]) == 1:
            return run_step(state, [values[0] for values in chunk])[0]
        return jax.lax.scan(run_step, state, chunk)[0]

    def run_steps(*chunk: Any) -> None:
        state = scan_steps(tuple([variable.value for variable in group] for group in groups), *chunk)
        for variable, value in zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True):
            variable.assign(value)

    return run_steps


def run_epochs(
    model: keras.Model,
    batches: Batches,
    schedule: Plan,
    epochs: range,
    callbacks: Sequence[keras.callbacks.Callback],
    steps_per_call: int,
) -> None:
    """Train the compiled `model`. Callbacks get `on_train_batch_begin` before each call, as in `model.fit`.

    The learning rates are arguments of the compiled function, so all seeds and strategies share one executable.
    """
    step_count = batches.steps_per_epoch
    # The loss and metrics create their variables on first use, which cannot be inside a traced function.
    placeholders = (None, np.zeros(1, np.int32), keras.ops.zeros((1, model.output_shape[-1])))
    model.compute_loss(*placeholders)
    model.compute_metrics(*placeholders)
    run_steps = (_make_tensorflow_runner if on_tensorflow else _make_jax_runner)(model)
    learning_rates = np.asarray(schedule.rates, np.float32).reshape(-1, step_count)
    callback_list = keras.callbacks.CallbackList(list(callbacks), model=model, epochs=epochs.stop, steps=step_count)
    callback_list.on_train_begin()
    with ThreadPoolExecutor(1) as pool:
        pending_draws = pool.submit(batches.draw_epoch, epochs.start)
        for epoch in epochs:
            draws, pending_draws = pending_draws.result(), pool.submit(batches.draw_epoch, epoch + 1)
            model.reset_metrics()
            callback_list.on_epoch_begin(epoch)
            for chunk in split_epoch(step_count, np.asarray(schedule.snapshots) - epoch * step_count, steps_per_call):
                callback_list.on_train_batch_begin(chunk.start)
                run_steps(
                    *batches.load_chunk(Draws(*(values[chunk] for values in draws))), learning_rates[epoch, chunk]
                )
            callback_list.on_epoch_end(epoch, model.get_metrics_result())
    callback_list.on_train_end()


def split_epoch(step_count: int, boundaries: np.ndarray, steps_per_call: int) -> list[slice]:
    """Return chunks that cross no boundary. Each has `steps_per_call` steps or one, so two shapes are compiled."""
    edges = [0, *boundaries[(boundaries > 0) & (boundaries < step_count)].tolist(), step_count]
    chunks = []
    for start, stop in pairwise(edges):
        remainder_start = stop - (stop - start) % steps_per_call
        chunks += [slice(step, step + steps_per_call) for step in range(start, remainder_start, steps_per_call)]
        chunks += [slice(step, step + 1) for step in range(remainder_start, stop)]
    return chunks
