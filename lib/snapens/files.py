"""Atomic writes, and reads whose errors name the file."""

import csv
import json
import os
import re
import resource
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from snapens.errors import SnapensError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
PARTIAL = ".partial-"
READ_ERRORS = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error, csv.Error)

_PACKAGE = Path(__file__).parent
# A wheel carries notebooks/ and params/ inside the package; a checkout has them at its root.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` once it is flushed to disk."""
    temporary = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise SnapensError(
            f"Cannot write {path}: {error.strerror}. Earlier files are intact: fix the cause and run again."
        ) from error


@contextmanager
def translate_read_errors(path: Path, hint: str = "") -> Iterator[None]:
    """Convert a parser's exceptions into a SnapensError that names `path`."""
    try:
        yield
    except SnapensError:
        raise
    except FileNotFoundError as error:
        raise SnapensError(f"{path} is missing. {hint}".strip()) from error
    except READ_ERRORS as error:
        raise SnapensError(f"Cannot read {path} ({error}). {hint}".strip()) from error


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, hint: str = "") -> Any:
    with translate_read_errors(path, hint):
        return json.loads(path.read_bytes())


def write_arrays(path: Path, arrays: dict[str, Any], *, compress: bool = False) -> None:
    with write_atomically(path) as temporary:
        (np.savez_compressed if compress else np.savez)(temporary, **arrays)


def read_arrays(path: Path, hint: str = "") -> dict[str, np.ndarray]:
    with translate_read_errors(path, hint), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        return dict(archive)


def format_csv(table: "pd.DataFrame", formula_pattern: str = r" *[=+@\t\r-]", **options: Any) -> str:
    """Return CSV in which a string that a spreadsheet would evaluate as a formula has a leading apostrophe."""

    def escape_formulas(cells: Any) -> Any:
        if cells.dtype.kind != "O" or not re.search("[-=+@\t\r]", "".join(map(str, cells.to_numpy()))):
            return cells
        is_formula = cells.astype(str).str.match(formula_pattern)
        return cells.mask(is_formula, "'" + cells[is_formula].astype(str)) if is_formula.any() else cells

    escaped = table.apply(escape_formulas).set_axis(escape_formulas(table.columns.to_series()), axis=1)
    return escaped.to_csv(index=False, lineterminator="\n", **{"quoting": csv.QUOTE_NONNUMERIC, **options})


def get_cache_directory() -> Path:
    return Path(os.environ.get("SNAPENS_DATA") or "~/.cache/snapens").expanduser()


def validate_memory(byte_count: int, source: object, hint: str) -> None:
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):  # a container's limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    limit = min(value for value in limits if value > 0) // 3  # processing holds the data up to three times
    if byte_count > limit:
        raise SnapensError(
            f"{source} would take {byte_count / 2**30:.1f} GiB, and the limit is a third of this machine's memory, "
            f"{limit / 2**30:.1f} GiB. {hint}"
        )


def copy_bundled(directory: Path) -> list[Path]:
    """Copy the notebooks and study files, or raise if a modified copy would be overwritten."""
    sources = sorted([*BUNDLED.glob("notebooks/*.ipynb"), *BUNDLED.glob("params/*.yaml")])
    copies = {directory / source.relative_to(BUNDLED): source.read_text(encoding="utf-8") for source in sources}
    for path, text in copies.items():
        if path.exists() and path.read_text(encoding="utf-8") != text:
            raise SnapensError(f"{path} exists and differs from ours, so nothing was copied. Choose another directory.")
    for path, text in copies.items():
        write_text(path, text)
    return list(copies)
