"""The hyperparameters of the training recipes."""

from dataclasses import dataclass, replace

from snapens.errors import SnapensError, make_choice_error


@dataclass(frozen=True)
class Muon:
    momentum: float
    head_multiplier: float  # these two are SGD's, as multiples of the scheduled learning rate
    offset_multiplier: float


@dataclass(frozen=True)
class Recipe:
    momentum: float
    weight_decay: float
    batch_size: int
    horizontal_flip: bool
    translation: float  # as a fraction of the image size
    rotation: float  # degrees
    standardize: bool  # else pixels are divided by 255
    updates_per_epoch: bool
    preactivation: bool
    alternating_flip: bool = False  # each image in every second epoch, not at random
    flip_averaging: bool = False  # logits are the mean for an image and its horizontal flip
    reduced_precision_train_logits: bool = False  # in the run's precision: in float32 they take a fifth of a short run
    label_smoothing: float = 0
    clipped_loss: bool = False  # cross-entropy on clipped probabilities; on logits, wrn-22-4 diverges
    warmup_epochs: float = 0
    muon: Muon | None = None


RECIPES = {
    "standard": Recipe(
        momentum=0.9,
        weight_decay=5e-4,
        batch_size=128,
        horizontal_flip=True,
        translation=4 / 32,
        rotation=0,
        standardize=True,
        updates_per_epoch=False,
        preactivation=True,
    ),
    # What titu1994/Snapshot-Ensembles does, which the paper builds on.
    "reference": Recipe(
        momentum=0,
        weight_decay=0,
        batch_size=128,
        horizontal_flip=False,
        translation=5 / 32,
        rotation=15,
        standardize=False,
        updates_per_epoch=True,
        preactivation=False,
        clipped_loss=True,
        warmup_epochs=0.1,  # ours: without it, wrn-22-4 can saturate in three steps, and then gets no gradient
    ),
    # After Keller Jordan's cifar10-airbench.
    "fast": Recipe(
        momentum=0.85,
        weight_decay=0,
        batch_size=256,
        horizontal_flip=True,
        translation=2 / 32,
        rotation=0,
        standardize=True,
        updates_per_epoch=False,
        preactivation=True,
        alternating_flip=True,
        flip_averaging=True,
        reduced_precision_train_logits=True,
        label_smoothing=0.2,
        muon=Muon(momentum=0.8, head_multiplier=10, offset_multiplier=60),
    ),
}


def find_recipe(name: str, family: str) -> Recipe:
    if name not in RECIPES:
        raise make_choice_error("recipe", name, RECIPES)
    if name == "reference" and family != "wrn":
        raise SnapensError(f"recipe='reference' requires a wrn-D-K architecture; got a {family}.")
    if name == "fast" and family != "cnn":
        raise SnapensError(f"recipe='fast' requires a cnn-D-K architecture, such as 'cnn-8-16'; got a {family}.")
    return replace(RECIPES[name], weight_decay=1e-4, batch_size=64) if family == "densenet" else RECIPES[name]
