"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray 2016.

Padding, tiling and each tile's transform along an axis fold into one banded matrix, so the whole
convolution is five matrix products, and the backend derives its gradients.
"""

from typing import Any

import numpy as np

from snapens.backend import keras

ops = keras.ops
TILE, SPAN = 4, 6  # outputs and inputs of a tile, along one axis


def _make_evaluation_matrix(terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at 0, ±1, ±2 and infinity."""
    return np.vstack([np.vander([0.0, 1, -1, 2, -2], terms, increasing=True), np.eye(terms)[-1]])


def _make_axis_transforms(image_size: int) -> tuple[np.ndarray, np.ndarray]:
    tiles = -(-image_size // TILE)
    input_transform = np.zeros((SPAN, tiles, tiles * TILE + 2), np.float32)
    output_transform = np.zeros((tiles * TILE, SPAN, tiles), np.float32)
    for tile, start in enumerate(range(0, image_size, TILE)):
        input_transform[:, tile, start : start + SPAN] = np.linalg.inv(_make_evaluation_matrix(SPAN)).T
        output_transform[start : start + TILE, :, tile] = _make_evaluation_matrix(TILE).T
    return (
        input_transform[:, :, 1 : image_size + 1].reshape(-1, image_size),
        output_transform[:image_size].reshape(image_size, -1),
    )


def is_faster(layer: keras.layers.Conv2D) -> bool:
    """Measured: the transforms cost more than they save, unless channels far outnumber the image size."""
    _, height, width, channels = layer.input.shape
    form = (layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding, layer.groups, layer.data_format)
    if form != ((3, 3), (1, 1), (1, 1), "same", 1, "channels_last") or height != width or height is None:
        return False
    # On an image smaller than the kernel, oneDNN's gradient is 50 times slower than its usual one.
    return height < 3 or min(channels, layer.filters) >= (max(3 * height, 48) if height >= 7 else 256)


class WinogradConv2D(keras.layers.Conv2D):
    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        image_size, (channels, filters) = inputs.shape[1], kernel.shape[2:]
        input_transform, output_transform = _make_axis_transforms(image_size)
        tiles = len(input_transform) // SPAN
        spread = np.kron(_make_evaluation_matrix(3), _make_evaluation_matrix(3)).astype(np.float32)
        kernel = ops.reshape(ops.matmul(spread, ops.reshape(kernel, (9, -1))), (SPAN, 1, SPAN, channels, filters))

        x = ops.reshape(ops.transpose(inputs, (1, 2, 0, 3)), (image_size, -1))
        x = ops.matmul(input_transform, ops.reshape(ops.matmul(input_transform, x), (SPAN * tiles, image_size, -1)))
        y = ops.matmul(ops.reshape(x, (SPAN, tiles, SPAN, -1, channels)), kernel)
        y = ops.matmul(output_transform, ops.reshape(y, (SPAN * tiles, SPAN * tiles, -1)))
        y = ops.matmul(output_transform, ops.reshape(y, (SPAN * tiles, -1)))
        return ops.transpose(ops.reshape(y, (image_size, image_size, -1, filters)), (2, 0, 1, 3))
