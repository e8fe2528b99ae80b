"""The training data of `snapens.fit`, as the stream of batches that `model.fit` receives."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from snapens.backend import keras, on_tensorflow
from snapens.errors import SnapensError
from snapens.models.inference import take_examples
from snapens.training.batches import draw_epoch_indices

CHUNK_VALUES = 2**21


def stream_arrays(arrays: tuple[Any, ...], order: np.ndarray, batch_size: int, seed: int | None, epochs: range) -> Any:
    """Return batches of (x, y[, sample_weight]), as a function of the seed and the epoch, so that resuming is exact.

    With seed=None the examples stay in their given order.
    """
    arrays = keras.tree.lists_to_tuples(arrays)
    example_size = sum(np.size(array[0]) for array in keras.tree.flatten(arrays))
    chunk_steps = max(CHUNK_VALUES // (batch_size * example_size), 1)

    def generate_chunks(step_count: int) -> Iterator[Any]:
        for epoch in epochs:
            indices = order[draw_epoch_indices(order, batch_size, np.random.default_rng([seed or 0, epoch]))]
            if seed is None:
                indices = np.arange(indices.size).reshape(indices.shape)
            for start in range(0, len(indices), step_count):
                yield take_examples(
                    arrays,
                    indices[start] if step_count == 1 and not on_tensorflow else indices[start : start + step_count],
                )

    if not on_tensorflow:
        return generate_chunks(1)
    import tensorflow as tf

    def make_spec(array: np.ndarray) -> Any:
        return tf.TensorSpec(
            (None, min(batch_size, len(order)), *array.shape[1:]), "string" if array.dtype == object else array.dtype
        )

    # Several batches per chunk save a call into Python at every step.
    signature = keras.tree.map_structure(make_spec, arrays)
    return (
        tf.data.Dataset.from_generator(lambda: generate_chunks(chunk_steps), output_signature=signature)
        .prefetch(2)
        .unbatch()
    )


def open_stream(stream: Any, steps_per_epoch: int | None) -> tuple[Any, Any, int]:
    """Return a stream that lasts for all epochs, its first batch, and the steps per epoch."""
    if isinstance(stream, keras.utils.PyDataset):
        first_batch, step_count = stream[0], steps_per_epoch or stream.num_batches
    elif isinstance(stream, Iterator):
        first_batch, step_count = next(stream), steps_per_epoch
        stream = (batch for batch in chain([first_batch], stream))
    else:
        import tensorflow as tf

        first_batch, step_count = next(stream.as_numpy_iterator()), steps_per_epoch or int(stream.cardinality())
        if step_count == tf.data.UNKNOWN_CARDINALITY:
            step_count = int(stream.reduce(0, lambda count, _: count + 1))
            stream = stream.apply(tf.data.experimental.assert_cardinality(step_count))
        elif steps_per_epoch:
            stream = stream.repeat()
    if not step_count or step_count < 0:
        raise SnapensError("The stream has no length, so cycles cannot be planned. Pass steps_per_epoch.")
    if not isinstance(first_batch, tuple) or len(first_batch) not in (2, 3):
        raise SnapensError("A stream must yield batches of (x, y) or (x, y, sample_weight).")
    return stream, first_batch, step_count
