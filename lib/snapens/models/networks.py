"""Wide residual networks, DenseNets and a small network, of stock float32 Keras layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from snapens.backend import keras
from snapens.errors import SnapensError
from snapens.settings.architectures import Architecture, parse_architecture
from snapens.settings.recipes import find_recipe

Tensor = Any
layers = keras.layers
WHITENING_IMAGE_COUNT = 1000


def build_model(
    architecture: str,
    input_shape: Sequence[int] = (32, 32, 3),
    classes: int = 10,
    *,
    recipe: str = "standard",
    pixel_statistics: tuple[np.ndarray, np.ndarray] | None = None,
    images: np.ndarray | None = None,
    seed: int | None = None,
) -> keras.Model:
    """Build a network from raw pixels to logits.

    Args:
        architecture: "wrn-D-K", "densenet-D-K" or "cnn-D-K".
        input_shape: (height, width, channels).
        classes: The number of outputs.
        recipe: Selects the block type and the input scaling.
        pixel_statistics: (mean, std) per channel, to standardize by. Without it, pixels are divided by 255.
        images: The training images, of shape (examples, *input_shape), on which a `cnn` fits its whitening layer.
        seed: Seeds the initial weights.
    """
    if keras.config.image_data_format() != "channels_last":
        raise SnapensError("image_data_format='channels_first' is not supported. Set 'channels_last' in keras.json.")
    shape = parse_architecture(architecture)
    recipe_config = find_recipe(recipe, shape.family)
    if seed is not None:
        keras.utils.set_random_seed(seed)
    pixels = keras.Input(tuple(input_shape))
    if shape.family == "cnn":
        order = getattr(pixel_statistics, "order", ())
        if images is not None and len(order) == len(images):
            images = images[order[:WHITENING_IMAGE_COUNT]]
        features = _build_cnn(_add_whitening(pixels, images), shape)
        head = layers.Dense(classes, use_bias=False)
        return keras.Model(pixels, head(layers.Rescaling(1 / 8)(features)), name=str(shape))
    scaling = layers.Rescaling(1 / 255)
    if pixel_statistics is not None and recipe_config.standardize:
        mean, std = pixel_statistics
        scaling = layers.Rescaling(_round_significant(1 / std), _round_significant(-mean / std))
    body = (
        _build_densenet
        if shape.family == "densenet"
        else _build_wide_resnet
        if recipe_config.preactivation
        else _build_reference_wide_resnet
    )
    features = layers.GlobalAveragePooling2D()(body(scaling(pixels), shape))
    return keras.Model(pixels, layers.Dense(classes)(features), name=str(shape))


def add_flip_averaging(network: keras.Model) -> keras.Model:
    """Return a model with the same weights that gives the mean logits of an image and its horizontal flip."""
    pixels = keras.Input(network.input_shape[1:])
    return keras.Model(pixels, layers.Average()([network(pixels), network(keras.ops.flip(pixels, axis=2))]))


def _round_significant(values: np.ndarray) -> list[float]:
    """The last bits of a mean differ between machines, and a run must resume on any."""
    return [float(f"{value:.6g}") for value in values]


def _add_convolution(x: Tensor, filters: int, size: int = 3, stride: int = 1) -> Tensor:
    return layers.Conv2D(filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)


def _add_batch_normalization(x: Tensor, scale: bool = True) -> Tensor:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, scale=scale)(x)


def _add_preactivation(x: Tensor) -> Tensor:
    return layers.ReLU()(_add_batch_normalization(x))


def _build_wide_resnet(x: Tensor, shape: Architecture) -> Tensor:
    """Zagoruyko and Komodakis 2016."""
    x = _add_convolution(x, 16)
    for stage in range(3):
        filters = 16 * shape.width * 2**stage
        for block in range(shape.blocks_per_stage):
            stride = 2 if stage and not block else 1
            activated = _add_preactivation(x)
            shortcut = x if x.shape[-1] == filters else _add_convolution(activated, filters, 1, stride)
            residual = _add_convolution(
                _add_preactivation(_add_convolution(activated, filters, stride=stride)), filters
            )
            x = layers.Add()([residual, shortcut])
    return _add_preactivation(x)


def _build_reference_wide_resnet(x: Tensor, shape: Architecture) -> Tensor:
    """The variant in titu1994/Snapshot-Ensembles: activation after each convolution, and pooling between stages."""

    def add_unit(x: Tensor, filters: int) -> Tensor:
        return _add_preactivation(layers.Conv2D(filters, 3, padding="same")(x))

    x = add_unit(x, 16)
    for stage in range(3):
        filters = 16 * shape.width * 2**stage
        x = layers.MaxPooling2D()(x) if stage else x
        for _ in range(shape.blocks_per_stage):
            shortcut = x if x.shape[-1] == filters else layers.Conv2D(filters, 1)(x)
            x = layers.Add()([add_unit(add_unit(x, filters), filters), shortcut])
    return x


def _build_densenet(x: Tensor, shape: Architecture) -> Tensor:
    """Huang et al. 2016, without bottlenecks or compression."""
    x = _add_convolution(x, 16)
    for stage in range(3):
        if stage:
            x = layers.AveragePooling2D(2)(_add_convolution(_add_preactivation(x), x.shape[-1], 1))
        for _ in range(shape.blocks_per_stage):
            x = layers.Concatenate()([x, _add_convolution(_add_preactivation(x), shape.width)])
    return _add_preactivation(x)


def _build_cnn(x: Tensor, shape: Architecture) -> Tensor:
    """After Keller Jordan's cifar10-airbench."""
    for factor in (3, 8, 16):
        for block in range(shape.blocks_per_stage):
            x = _add_convolution(x, factor * shape.width)
            x = layers.MaxPooling2D()(x) if not block and min(x.shape[1:3]) > 1 else x
            x = layers.Activation("silu")(_add_batch_normalization(x, scale=False))
    return layers.GlobalMaxPooling2D()(x)


def _add_whitening(pixels: Tensor, images: np.ndarray | None) -> Tensor:
    """A frozen convolution onto the principal axes of 2x2 patches. Each has both signs, so ReLU loses nothing."""
    if images is None:
        raise SnapensError("A cnn whitens its input. Give build_model the training images, as images=data.train.x.")
    windows = np.lib.stride_tricks.sliding_window_view(images[:WHITENING_IMAGE_COUNT], (2, 2), axis=(1, 2))
    patches = np.moveaxis(windows, 3, -1).reshape(-1, 4 * images.shape[-1]) / 128 - 1
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    kernel = np.hstack([axes, -axes]) / np.sqrt(np.tile(variances, 2) + 1e-4)
    convolution = layers.Conv2D(kernel.shape[1], 2, activation="relu", trainable=False)
    whitened = convolution(layers.Rescaling(1 / 128, -1)(pixels))
    convolution.set_weights([kernel.reshape(convolution.kernel.shape), -patches.mean(axis=0) @ kernel])
    return whitened
