"""What makes one notebook behave alike in JupyterLab, papermill and nbval."""

import ast
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snapens.datasets import load_dataset
from snapens.errors import SnapensError, make_choice_error
from snapens.runs import Run, find_runs, load_run
from snapens.settings import NAMED_DATASETS, Settings
from snapens.studies import locate_run


def _list_injected_parameters(namespace: Mapping[str, Any]) -> list[str]:
    cells = (cell for cell in namespace.get("In", ()) if cell.startswith("# Parameters\n"))
    return [ast.unparse(statement).partition(" = ")[0] for cell in cells for statement in ast.parse(cell).body]


def _format_interrupt(*_: Any, **__: Any) -> list[str]:
    print("Interrupted. Run the cell again to resume.", file=sys.stderr)
    return []


def start(namespace: Mapping[str, Any], parameters: Sequence[str]) -> None:
    """Change to the directory above notebooks/, as papermill runs there, and raise for a parameter not in the list."""
    if Path.cwd().name == "notebooks" and Path("01_train.ipynb").exists():
        os.chdir("..")
    for name in _list_injected_parameters(namespace):
        if name not in parameters:  # papermill only warns
            raise make_choice_error("parameter", name, parameters)
    if "get_ipython" in namespace:
        namespace["get_ipython"]().set_custom_exc((KeyboardInterrupt,), _format_interrupt)


def read_settings(namespace: Mapping[str, Any], *others: str) -> Settings:
    """Call `start` for a notebook whose parameters are the settings and `others`, and return the parsed settings."""
    start(namespace, [*Settings.model_fields, *others])
    settings = Settings.parse({name: namespace.get(name) for name in Settings.model_fields})
    has_runs = "out" in namespace and any(Path(namespace["out"]).expanduser().glob("*/definition.json"))
    if namespace.get("mirror") is None and settings.dataset not in NAMED_DATASETS and has_runs:
        locate_run(namespace["out"], settings, load_dataset(settings.dataset, 0, settings.image_size).fingerprint)
    return settings


def select_run(namespace: Mapping[str, Any], settings: Settings) -> Run:
    """Return the run in `folder`; else the one that the settings name, if any is set; else the latest in `out`."""
    if namespace["folder"] is not None:
        return load_run(namespace["folder"])
    injected = set(_list_injected_parameters(namespace)) - {"out", "folder", "splits"}
    if injected or settings.model_dump(exclude={"splits"}) != Settings().model_dump(exclude={"splits"}):
        fingerprint = load_dataset(settings.dataset, image_size=settings.image_size).fingerprint
        return load_run(Run.locate(namespace["out"], settings, fingerprint).folder)
    runs = [run for run in find_runs(Path(namespace["out"]).expanduser()) if run.is_trained]
    if not runs:
        raise SnapensError(f"There is no trained run in {namespace['out']}. Run 01_train first, or set `folder`.")
    return max(runs, key=lambda run: (run.folder / "run.json").stat().st_mtime)
