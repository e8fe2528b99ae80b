"""Which notebook runs, and whether its code differs from what a run was made with."""

import ast
import functools
import re
from pathlib import Path

from snapens import files


def find_notebook(name: str) -> Path:
    """Return the working directory's copy, which the user may have edited, or else the bundled one."""
    local = Path("notebooks") / f"{name}.ipynb"
    return local if local.exists() else files.BUNDLED / local


@functools.cache
def _normalize_source(source: str) -> str:
    """Ignore comments and formatting."""
    try:
        return ast.dump(ast.parse(source))
    except SyntaxError:  # IPython magics
        return source


def _read_code(path: Path, last_call: str) -> list[str]:
    """Return the code cells up to the one that calls `last_call`, without papermill's parameter cells."""
    code = []
    for cell in files.read_json(path, "Delete it.")["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and not {"parameters", "injected-parameters"} & {
            *cell["metadata"].get("tags", ())
        }:
            code.append(_normalize_source(source))
            if re.search(rf"\b{last_call}\(", source):
                break
    return [source for source in code if source != _normalize_source("")]


def has_code_changed(name: str, last_call: str, run_directory: Path) -> bool:
    """Compare with the executed copy in `run_directory`. A run without one was not made by the launcher."""
    executed = run_directory / f"{name}.ipynb"
    return executed.exists() and _read_code(executed, last_call) != _read_code(find_notebook(name), last_call)
