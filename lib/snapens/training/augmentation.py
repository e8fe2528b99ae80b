"""Image augmentation: random parameters drawn on the host, and applied on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snapens.backend import keras

ops = keras.ops


class Draws(NamedTuple):
    """Per-example parameters. The leading axes are (steps, batch_size)."""

    indices: Any
    translations: Any  # a last axis holds rows, then columns
    flip_mask: Any
    angles: Any  # radians


@dataclass(frozen=True)
class Augmentation:
    translation: float  # as a fraction of the image size
    horizontal_flip: bool
    rotation: float = 0  # degrees

    def draw_parameters(self, indices: np.ndarray, image_shape: tuple[int, ...], rng: np.random.Generator) -> Draws:
        """Draw batch by batch. The order of the calls to `rng` is part of a run's identity."""
        draws = make_identity_draws(indices)
        max_translation = np.round(self.translation * np.array(image_shape[:2])).astype(int)
        for translations, flip_mask, angles in zip(*draws[1:], strict=True):
            translations[:] = rng.integers(-max_translation, max_translation + 1, translations.shape)
            if self.horizontal_flip:
                flip_mask[:] = rng.random(len(flip_mask)) < 0.5
            if self.rotation:
                angles[:] = np.radians(rng.uniform(-self.rotation, self.rotation, len(angles)))
        return draws


def make_identity_draws(indices: np.ndarray) -> Draws:
    shape = indices.shape
    return Draws(indices.astype(np.int32), np.zeros((*shape, 2), np.int32), np.zeros(shape, bool), np.zeros(shape, "f"))


def augment_images(images: Any, draws: Draws, rotate: bool, flip_source: bool = False) -> Any:
    """Gather (steps, batch_size, height, width, channels) pixels from (examples, height, width, channels) `images`.

    Translations reflect at the border. With `rotate`, pixels are interpolated bilinearly and the border is extended.
    `flip_source` flips before the translation, not after it.
    """
    _, height, width, channel_count = images.shape
    pixels = ops.reshape(images, (-1, channel_count))
    indices, flip_mask, angles = (values[..., None, None] for values in (draws.indices, draws.flip_mask, draws.angles))
    row_offset, column_offset = (draws.translations[..., axis, None, None] for axis in (0, 1))
    if flip_source:
        column_offset = ops.where(flip_mask, -column_offset, column_offset)
    rows, columns = ops.arange(height, dtype="int32")[:, None], ops.arange(width, dtype="int32")
    columns = ops.where(flip_mask, width - 1 - columns, columns)

    def gather_pixels(source_rows: Any, source_columns: Any) -> Any:
        return ops.take(pixels, (indices * height + source_rows) * width + source_columns, axis=0)

    if not rotate:
        return gather_pixels(_reflect_index(rows + row_offset, height), _reflect_index(columns + column_offset, width))
    y, x = ops.cast(rows, "float32") - (height - 1) / 2, ops.cast(columns, "float32") - (width - 1) / 2
    source_rows = ops.cos(angles) * y - ops.sin(angles) * x + (height - 1) / 2 + ops.cast(row_offset, "float32")
    source_columns = ops.sin(angles) * y + ops.cos(angles) * x + (width - 1) / 2 + ops.cast(column_offset, "float32")
    return sum(
        ops.cast(gather_pixels(row, column), "float32") * (row_weight * column_weight)
        for row, row_weight in _get_bilinear_taps(source_rows, height)
        for column, column_weight in _get_bilinear_taps(source_columns, width)
    )


def _reflect_index(index: Any, size: int) -> Any:
    return size - 1 - ops.abs(size - 1 - ops.abs(index))


def _get_bilinear_taps(coordinate: Any, size: int) -> list[tuple[Any, Any]]:
    coordinate = ops.clip(coordinate, 0, size - 1)
    lower = ops.minimum(ops.cast(coordinate, "int32"), size - 2)
    fraction = (coordinate - ops.cast(lower, "float32"))[..., None]
    return [(lower, 1 - fraction), (lower + 1, fraction)]
