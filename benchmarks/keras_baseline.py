"""`python -m benchmarks.keras_baseline NETWORK STEPS` prints the reference set-up's images per second."""

import sys
import time

import keras  # before snapens, whose settings for TensorFlow would otherwise apply
import numpy as np

from snapens import build_model

if __name__ == "__main__":
    examples = 128 * (int(sys.argv[2]) + 1)
    x, y = np.random.default_rng(0).uniform(0, 255, (examples, 32, 32, 3)).astype("f"), np.arange(examples) % 10
    model = build_model(sys.argv[1], recipe="reference")
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()))
    model.fit(x, y, 128, verbose=0, callbacks=[clock])
    print(128 / np.median(np.diff(ends)))
