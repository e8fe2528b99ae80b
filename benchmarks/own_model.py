"""`snapens.fit` and the callback against plain `model.fit`. Set KERAS_BACKEND=jax for the other backend."""

import logging
import multiprocessing
import os
import tempfile
import time
from functools import partial
from threading import Barrier
from typing import Any

import numpy as np

import snapens
from benchmarks.measuring import format_spread, measure_peak_gibibytes
from snapens.backend import keras

layers = keras.layers
BATCH_SIZE, EPOCHS, ROUND_COUNT = 64, 5, 3
INTERFACES = ("plain", "fit", "callback")


def compile_model(*stack: keras.Layer) -> keras.Model:
    model = keras.Sequential([*stack, layers.Dropout(0.2), layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def build_cnn() -> keras.Model:
    stages = (layer for width in (32, 64) for layer in (layers.Conv2D(width, 3, activation="relu"), layers.MaxPool2D()))
    return compile_model(keras.Input((28, 28, 1)), *stages, layers.Flatten())


def build_dense() -> keras.Model:
    return compile_model(keras.Input((50,)), layers.Dense(128, "relu"))


WORKLOADS = {  # the model, the example count, and whether it is streamed
    "Small CNN": (build_cnn, 12_800, False),
    "Dense model": (build_dense, 128_000, False),
    "Dense model on tf.data": (build_dense, 128_000, True),
}


def measure_cpu_seconds(workload: str, interface: str, barrier: Barrier) -> float:
    """Train once, at the same time as the other processes at `barrier`."""
    import tensorflow as tf  # also on JAX, where Keras's serializer would import it within the timed call

    logging.getLogger("snapens").setLevel(logging.WARNING)
    build_model, example_count, is_streamed = WORKLOADS[workload]
    model, directory = build_model(), tempfile.mkdtemp(dir=".")
    x = np.random.default_rng(0).random((example_count, *model.input_shape[1:]), np.float32)
    data: dict[str, Any] = {"x": x, "y": np.arange(example_count) % 10, "batch_size": BATCH_SIZE}
    if is_streamed:
        batches = tf.data.Dataset.from_tensor_slices((x, data["y"])).shuffle(1000).batch(BATCH_SIZE).prefetch(2)
        data = {"x": batches, "shuffle": False}
    fit = partial(snapens.fit, model, folder=directory) if interface == "fit" else model.fit
    callbacks = [snapens.Snapshots(directory)] if interface == "callback" else []
    barrier.wait()
    start = time.process_time()
    fit(**data, epochs=EPOCHS, verbose=0, callbacks=callbacks)
    return time.process_time() - start


def time_training(workload: str) -> None:
    """The interfaces share one core, so that a change in the machine's speed affects all of them alike."""
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    with context.Manager() as manager, context.Pool(len(INTERFACES), maxtasksperchild=1) as pool:
        barrier = manager.Barrier(len(INTERFACES))
        tasks = [(workload, interface, barrier) for interface in INTERFACES]
        rounds = [pool.starmap(measure_cpu_seconds, tasks, chunksize=1) for _ in range(ROUND_COUNT)]
    os.sched_setaffinity(0, cores)
    plain, fitted, with_callback = np.transpose(rounds)
    print(
        f"{workload} ({np.median(plain):.0f} s): fit {format_spread(fitted / plain)}, callback "
        f"{format_spread(with_callback / plain)}",
        flush=True,
    )


def fit_stream(step_count: int) -> None:
    rng = np.random.default_rng(0)
    batches = ((rng.random((256, 8192), np.float32), np.arange(256) % 10) for _ in range(10**9))
    model = compile_model(keras.Input((8192,)))
    snapens.fit(
        model, batches, steps_per_epoch=step_count, epochs=1, cycles=2, verbose=0, folder=tempfile.mkdtemp(dir=".")
    )


fit_small_stream, fit_large_stream = partial(fit_stream, 100), partial(fit_stream, 1000)


def main() -> None:
    for workload in WORKLOADS:
        time_training(workload)
    small, large = (measure_peak_gibibytes("own_model", f"fit_{size}_stream") for size in ("small", "large"))
    print(f"Peak memory with streams of 0.8 and 7.8 GiB: {small:.2f} and {large:.2f} GiB")
