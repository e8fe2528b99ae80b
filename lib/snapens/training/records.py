"""What a run records before its first step and after its last."""

import platform
from importlib import import_module

import numpy as np
import pandas as pd

from snapens.backend import find_device, keras
from snapens.errors import SnapensError
from snapens.models.storage import is_same_network, serialize_model
from snapens.runs import Run, RunDefinition, RunWriter
from snapens.schedules import Plan

RECORDED_STEP_COUNT = 400


def check_run_matches(run: Run, definition: RunDefinition, model: keras.Model) -> None:
    """Raise unless the training stored in `run` belongs to this definition and network."""
    differences = definition.find_differences(run.definition)
    if not is_same_network(run.model_config, serialize_model(model)):
        differences.insert(0, "network")
    if differences:
        raise SnapensError(
            f"{run.folder} holds another run, which differs in its {', '.join(differences)}. "
            "Choose another directory, or delete this one; in 01_train, give your variant a `label`."
        )


def initialize_run(writer: RunWriter, definition: RunDefinition, model: keras.Model, schedule: Plan) -> None:
    step_count, snapshots = len(schedule.rates), np.asarray(schedule.snapshots)
    steps = np.union1d(np.linspace(1, step_count, RECORDED_STEP_COUNT).astype(int), [*snapshots, *snapshots[:-1] + 1])
    columns = {
        "step": steps,
        "epoch": steps * definition.settings["epochs"] / step_count,
        "rate": np.asarray(schedule.rates)[steps - 1],
        "snapshot": np.isin(steps, snapshots),
    }
    writer.initialize_run(definition, serialize_model(model), pd.DataFrame(columns))


def mark_trained(writer: RunWriter, snapshot_count: int, seconds: float, driver: str, **metadata: object) -> None:
    backend = keras.backend.backend()
    versions = {name: import_module(name).__version__ for name in ("snapens", "keras", backend, "numpy")}
    writer.mark_trained(
        {
            "snapshots": snapshot_count,
            "seconds": round(seconds, 2),
            "backend": backend,
            "device": find_device().name,
            "driver": driver,
            "precision": " then ".join(Run(writer.directory).history["precision"].unique()),
            "versions": {"python": platform.python_version(), **versions},
            **metadata,
        }
    )
