"""The settings of one run, validated once for the notebooks, the study files and the command."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from snapens.errors import SnapensError, make_choice_error
from snapens.schedules import MAX_CYCLES, STRATEGIES, Plan, count_epoch_steps, make_schedule
from snapens.settings.architectures import parse_architecture
from snapens.settings.recipes import RECIPES, Recipe, find_recipe

CIFAR_NAMES = ("cifar10", "cifar100")
NAMED_DATASETS = ("digits", *CIFAR_NAMES)
CHOICES: dict[str, Collection[str]] = {
    "recipe": RECIPES,
    "strategy": STRATEGIES,
    "precision": ("auto", "float32", "bfloat16"),
}

# The data's fingerprint stands for the first two; the others do not change what is trained.
# A setting added later must be left out of the hash while it has the value that keeps the earlier behaviour.
UNHASHED_SETTINGS = {"dataset", "image_size", "precision", "splits", "diagnostics"}


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Real = Annotated[float, BeforeValidator(_reject_boolean)]


def validate_builtin_name(name: str) -> None:
    """Raise if the working directory has a directory of classes with the name of a built-in dataset."""
    class_files = (path for path in Path(name).glob("*/*") if not path.parent.name.startswith("cifar-"))
    if any(class_files):  # an unpacked CIFAR archive is not such a directory
        raise SnapensError(
            f"dataset={name!r} is both a built-in dataset and a directory here. Pass ./{name} for the directory; "
            "for the built-in dataset, rename the directory or run elsewhere."
        )


def _get_recipe(fields: Mapping[str, Any]) -> Recipe:
    return find_recipe(fields["recipe"], parse_architecture(fields["architecture"]).family)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, str_strip_whitespace=True)

    dataset: str = "digits"
    architecture: str = "wrn-10-1"
    recipe: str = "standard"
    strategy: str = "snapshot"
    epochs: Integer = Field(default=20, ge=1, le=100_000)
    cycles: Integer = Field(default=5, ge=1, le=MAX_CYCLES)
    alpha0: Real = Field(default=0.1, gt=0)
    batch_size: Integer = Field(default_factory=lambda fields: _get_recipe(fields).batch_size, ge=1, le=65_536)
    weight_decay: Real = Field(default_factory=lambda fields: float(_get_recipe(fields).weight_decay), ge=0, le=1)
    augment: bool = True
    mirror: bool = Field(
        default_factory=lambda fields: _get_recipe(fields).horizontal_flip and fields["dataset"] in CIFAR_NAMES
    )
    holdout: Integer = Field(default=0, ge=0)
    image_size: Integer = Field(default=32, ge=4, le=1024)
    seed: Integer = Field(default=0, ge=0, le=2**31 - 1)
    label: str = Field(default="", max_length=100)
    precision: str = "auto"
    splits: Integer = Field(default=20, ge=1, le=20)
    diagnostics: bool = False

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Settings":
        """Parse strings or typed values. None selects the default."""
        for name in arguments:
            if name not in cls.model_fields:
                raise make_choice_error("setting", name, cls.model_fields)
        try:
            return cls(**{name: value for name, value in arguments.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error", first["msg"].lower())
            if isinstance(cause, SnapensError):
                raise cause from None
            raise SnapensError(f"{first['loc'][0]} cannot be {first['input']!r}: {cause}.") from None

    @field_validator("dataset")
    @classmethod
    def _validate_dataset(cls, value: str) -> str:
        name = re.sub(r"[-_ ]", "", value.lower())
        if name in NAMED_DATASETS:
            validate_builtin_name(value)
            validate_builtin_name(name)
            return name
        if not value or not Path(value).expanduser().exists():
            if re.search(r"[/\\.]", value):
                raise SnapensError(f"The dataset {value} does not exist. Paths start from {Path.cwd()}.")
            raise make_choice_error(
                "dataset", value, [*NAMED_DATASETS, "the path of an .npz file or an image directory"]
            )
        return value

    @field_validator("architecture")
    @classmethod
    def _validate_architecture(cls, value: str) -> str:
        return str(parse_architecture(value))

    @field_validator(*CHOICES)
    @classmethod
    def _validate_choice(cls, value: str, info: ValidationInfo) -> str:
        name = str(info.field_name)
        if value.lower() not in CHOICES[name]:
            raise make_choice_error(name, value, CHOICES[name])
        if name == "recipe" and "architecture" in info.data:
            _get_recipe({**info.data, "recipe": value.lower()})
        return value.lower()

    @property
    def recipe_config(self) -> Recipe:
        return _get_recipe(vars(self))

    @property
    def uses_flip_averaging(self) -> bool:
        return self.mirror and self.recipe_config.flip_averaging

    def plan(self, examples: int) -> Plan:
        """Return the schedule for a training set of `examples` examples."""
        steps = count_epoch_steps(examples, self.batch_size)
        schedule = make_schedule(self.strategy, self.epochs * steps, self.cycles, self.alpha0)
        recipe = self.recipe_config
        schedule = schedule.hold_learning_rates(steps) if recipe.updates_per_epoch else schedule
        return schedule.add_warmup(int(recipe.warmup_epochs * steps))


def get_hashed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that identify a run."""
    return {name: value for name, value in settings.items() if name not in UNHASHED_SETTINGS}
