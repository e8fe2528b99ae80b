"""Inference in compiled batches of a fixed size."""

from collections.abc import Callable
from typing import Any

import numpy as np

from snapens.backend import find_device, keras

CPU_BATCH_VALUES, GPU_BATCH_VALUES = 2**19, 2000 * 3072  # 170 and 2,000 CIFAR images


def count_examples(x: Any) -> int:
    return len(keras.tree.flatten(x)[0])


def take_examples(x: Any, indices: Any) -> Any:
    """Index every array of a nested structure along its first axis."""
    return keras.tree.map_structure(lambda array: array[indices], x)


def predict_in_batches(predict_batch: Callable[[Any], Any], x: Any, pad: bool = False) -> Any:
    """Apply `predict_batch` to nested arrays, and return NumPy arrays.

    With `pad`, a partial batch is filled up to a power of two or the batch size, since XLA compiles each shape anew.
    """
    count, example_size = count_examples(x), sum(np.size(array[0]) for array in keras.tree.flatten(x))
    batch_values = GPU_BATCH_VALUES if find_device().is_gpu else CPU_BATCH_VALUES
    batch_size = min(int(np.clip(batch_values // example_size, 8, 4096)), 1 << (count - 1).bit_length())
    batches = []
    for start in range(0, count, batch_size):
        is_padded = pad and start + batch_size > count
        indices = np.arange(start, start + batch_size) % count if is_padded else slice(start, start + batch_size)
        batches.append(predict_batch(take_examples(x, indices)))
    return keras.tree.map_structure(lambda *parts: np.concatenate(list(map(np.asarray, parts)))[:count], *batches)


def predict_outputs(model: keras.Model, x: Any) -> Any:
    """Return the outputs of `model` in inference mode."""
    return predict_in_batches(model.predict_on_batch, x, pad=bool(model.jit_compile))
