"""Training batches, as a function of the seed and the epoch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from snapens.backend import compile_function, enable_compilation_cache, find_device, keras
from snapens.datasets import Dataset
from snapens.runs.definition import hash_arrays
from snapens.schedules import count_epoch_steps
from snapens.settings import Settings
from snapens.training.augmentation import Augmentation, Draws, augment_images, make_identity_draws

MAX_RESIDENT_BYTES = 2**31 - 1  # a larger training set is sent chunk by chunk; this also keeps pixel indices in int32


def draw_epoch_indices(order: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled ranks in `order`, of shape (steps, batch_size). The last partial batch is dropped."""
    batch_size = min(batch_size, len(order))
    return rng.permutation(len(order))[: len(order) // batch_size * batch_size].reshape(-1, batch_size)


@dataclass(frozen=True, eq=False)
class Batches:
    data: Dataset
    batch_size: int
    seed: int
    augmentation: Augmentation | None = None
    alternating_flip: bool = False  # flip each image in every second epoch

    @classmethod
    def for_settings(cls, data: Dataset, settings: Settings) -> "Batches":
        """Return the batches of `data` under the recipe, batch size and seed of `settings`."""
        enable_compilation_cache()  # this is a run's first use of the backend
        recipe, batch_size = settings.recipe_config, min(settings.batch_size, len(data.train))
        if not settings.augment:
            return cls(data, batch_size, settings.seed)
        alternate = settings.mirror and recipe.alternating_flip
        augmentation = Augmentation(recipe.translation, settings.mirror and not alternate, recipe.rotation)
        return cls(data, batch_size, settings.seed, augmentation, alternate)

    @property
    def steps_per_epoch(self) -> int:
        return count_epoch_steps(len(self.data.train), self.batch_size)

    def draw_epoch(self, epoch: int) -> Draws:
        """Return the epoch's parameters. `indices` are ranks in hash order, so they are the same for any file order."""
        rng = np.random.default_rng([self.seed, epoch])
        ranks = draw_epoch_indices(self.data.train.order, self.batch_size, rng)
        draws = make_identity_draws(ranks)
        if self.augmentation:
            draws = self.augmentation.draw_parameters(ranks, self.data.input_shape, rng)
        return draws._replace(flip_mask=(ranks + epoch) % 2 == 1) if self.alternating_flip else draws

    def load_chunk(self, draws: Draws) -> tuple[Any, np.ndarray]:
        """Return the augmented images as a device tensor, and the class indices."""
        train = self.data.train
        indices = train.order[draws.indices].astype(np.int32)
        labels = train.y[indices].astype(np.int32)
        if train.x.nbytes <= MAX_RESIDENT_BYTES:
            return self._augment(self._resident_images, draws._replace(indices=indices)), labels
        local_indices = np.arange(indices.size, dtype=np.int32).reshape(indices.shape)
        return self._augment(train.x[indices.ravel()], draws._replace(indices=local_indices)), labels

    def iterate_epoch(self, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the epoch's batches as NumPy arrays."""
        draws = self.draw_epoch(epoch)
        for step in range(self.steps_per_epoch):
            images, labels = self.load_chunk(Draws(*(values[step : step + 1] for values in draws)))
            yield np.asarray(images)[0], labels[0]

    def hash_first_batch(self, format_version: int) -> str:
        """Detect a changed shuffle order or augmentation. Format 1 hashed pixels, rounded if they are augmented."""
        if format_version == 1:
            x, y = next(self.iterate_epoch(0))
            return hash_arrays(y.astype(np.int64), x.astype("float32").round() if self.augmentation else x)
        indices, translations, flip_mask, angles = (values[0] for values in self.draw_epoch(0))
        return hash_arrays(self.data.train.y[self.data.train.order[indices]], indices, translations, flip_mask, angles)

    @cached_property
    def _resident_images(self) -> Any:
        x = self.data.train.x
        # TensorFlow keeps int32 tensors on the host.
        return keras.ops.convert_to_tensor(x, "float32" if find_device().is_gpu and x.dtype != np.uint8 else None)

    @cached_property
    def _augment(self) -> Callable[..., Any]:
        rotate = bool(self.augmentation and self.augmentation.rotation)
        return compile_function(partial(augment_images, rotate=rotate, flip_source=self.alternating_flip))
