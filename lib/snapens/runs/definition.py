"""The typed content of definition.json: what identifies a run."""

import hashlib
from typing import Any

import numpy as np
from pydantic import BaseModel

from snapens.schedules import Plan
from snapens.settings import get_hashed_settings

FORMAT_VERSION = 2


class DataDefinition(BaseModel):
    fingerprint: str | None = None  # None if only a callback saw the training
    sizes: dict[str, int] = {}
    classes: list[Any] = []
    input_shape: list[int | None] | None = None
    raw_pixels: bool = False  # whether image files can be passed to the model
    intensity_range: tuple[float, float] | None = None  # of 16-bit, 32-bit and float image files


class ScheduleSummary(BaseModel):
    """Partial sums stand for the learning rates, because the last bit of a cosine differs between machines."""

    snapshots: list[int]
    fresh_starts: bool
    rate_sums: list[float]

    @classmethod
    def from_schedule(cls, schedule: Plan) -> "ScheduleSummary":
        sums = [float(part.sum()) for part in np.array_split(np.asarray(schedule.rates, float), 7)]
        return cls(
            snapshots=np.asarray(schedule.snapshots).tolist(), fresh_starts=schedule.reinitialize, rate_sums=sums
        )

    def is_close(self, other: "ScheduleSummary") -> bool:
        same_steps = (self.snapshots, self.fresh_starts) == (other.snapshots, other.fresh_starts)
        return same_steps and np.allclose(self.rate_sums, other.rate_sums, rtol=1e-6, atol=0)


class RunDefinition(BaseModel):
    """Field names are the stored keys. The defaults describe format 1, which lacks the later fields."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    data: DataDefinition
    plan: ScheduleSummary
    outputs: str = "logits"
    task: str = "classification"
    batches: str | None = None  # hash of the first batch: its pixels in format 1, its random draws in format 2
    clipped_loss: bool = False
    columns: list[str] | None = None
    compiled: dict[str, Any] | None = None  # optimizer and loss configs of a user's model
    metrics: list[Any] = []  # its serialized metrics
    one_hot_targets: bool = False
    frozen_weights: str | None = None
    example_weights: str | None = None
    model_file: str = "model.json"

    def find_differences(self, stored: "RunDefinition") -> list[str]:
        """Return the names of the parts in which `stored` describes another run."""
        old, new = get_hashed_settings(stored.settings), get_hashed_settings(self.settings)
        changed = [
            f"{name} ({old[name]!r}, not {new[name]!r})" for name in new if old.get(name, new[name]) != new[name]
        ]
        matches = {
            "data": stored.data.fingerprint == self.data.fingerprint,
            "outputs": (stored.outputs, stored.task) == (self.outputs, self.task),
            "schedule": stored.plan.is_close(self.plan),
            "batches": stored.batches == self.batches,
            "loss": stored.clipped_loss == self.clipped_loss,
            "optimizer or loss": stored.compiled is None or match_configs(stored.compiled, self.compiled),
            "frozen weights": stored.frozen_weights in (None, self.frozen_weights),
            "class or sample weights": stored.example_weights == self.example_weights,
        }
        return changed or [name for name, match in matches.items() if not match]


def match_configs(first: Any, second: Any) -> bool:
    """Compare on shared keys only, so that options added by a newer Keras are ignored."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(match_configs(first[key], second[key]) for key in first.keys() & second.keys())
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(match_configs, first, second))
    return bool(first == second)


def hash_arrays(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
