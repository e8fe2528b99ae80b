"""Snapshot ensembles. Each name is imported on first use, so Keras loads only when training needs it."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "CyclicCosine": "training.cyclic_cosine",
    "Ensembler": "ensemblers",
    "SnapensError": "errors",
    "Snapshots": "own_model.callback",
    "build_model": "models.networks",
    "compare": "prediction_files.comparison",
    "cyclic_cosine": "schedules",
    "ENSEMBLERS": "ensemblers",
    "ensembler": "ensemblers",
    "fit": "own_model.fitting",
    "load_ensemble": "own_model.ensemble",
    "load_run": "runs",
    "published": "report.publishing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'snapens' has no attribute {name!r}")
    return getattr(import_module(f"snapens.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
