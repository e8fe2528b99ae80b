"""Locking and writing a run directory."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout
from ruamel.yaml import YAML

from snapens import files
from snapens.errors import SnapensError
from snapens.progress import logger
from snapens.runs.definition import RunDefinition
from snapens.runs.reader import Run

if TYPE_CHECKING:
    import pandas as pd

PUBLISHED_FILES = ("params.yaml", "history.csv", "rates.csv", "landscape.csv", "seeds.csv", "run.json")
_RESERVED_NAMES = (*PUBLISHED_FILES, "scores.csv", "analysis.npz", "scoring.json", "ensembler.npz", "logits")


@dataclass(frozen=True)
class RunWriter:
    directory: Path

    @contextmanager
    def hold_lock(self, purpose: str, is_cancelled: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Hold a file lock, which the operating system releases if the process dies."""
        lock = FileLock(self.directory / f".{purpose}.lock")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire(blocking=False)
            if not lock.is_locked:
                logger.info("%s: waiting for another process that holds its lock", self.directory.name)
            while not lock.is_locked:
                if is_cancelled():
                    raise SnapensError(f"Cancelled while waiting for {self.directory}.")
                with suppress(Timeout):
                    lock.acquire(timeout=0.5)
        except OSError as error:
            raise SnapensError(f"Cannot write in {self.directory}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def initialize_run(self, definition: RunDefinition, model_config: Mapping[str, Any], rates: "pd.DataFrame") -> None:
        run = Run(self.directory)
        if run.has_file("definition.json"):
            run.definition  # noqa: B018 - raises if the file is another program's
        elif clashes := list(filter(run.has_file, (*_RESERVED_NAMES, "model.json", definition.model_file))):
            raise SnapensError(f"{self.directory} holds a {clashes[0]} that is not a run's. Choose another directory.")
        files.write_json(self.directory / "definition.json", definition.model_dump())
        files.write_json(self.directory / "model.json", model_config)
        self.write_table("rates.csv", rates)
        text = StringIO()
        YAML().dump(definition.settings, text)
        files.write_text(self.directory / "params.yaml", text.getvalue())

    def write_table(self, name: str, table: "pd.DataFrame") -> None:
        files.write_text(self.directory / name, table.to_csv(index=False, float_format="%.8g", lineterminator="\n"))

    def write_snapshot(self, index: int, model_weights: Mapping[int, np.ndarray]) -> None:
        files.write_arrays(self.directory / "snapshots" / f"{index + 1:02d}.npz", _format_keys(model_weights))

    def write_checkpoint(self, variables: Sequence[np.ndarray], progress: Mapping[str, Any]) -> None:
        """Write a checkpoint named by its epoch count, and delete all others but the one before it."""
        path = self.directory / "checkpoints" / f"{len(progress['history']):06d}.npz"
        files.write_arrays(path, _format_keys(dict(enumerate(variables))) | {"progress": json.dumps(progress).encode()})
        existing = Run(self.directory).list_checkpoints()
        for other in {*existing} - {*[candidate for candidate in existing if candidate <= path][:2]}:
            other.unlink()

    def write_split(self, split: str, arrays: dict[str, np.ndarray], *, compress: bool = False) -> None:
        files.write_arrays(self.directory / "logits" / f"{split}.npz", arrays, compress=compress)

    def write_ensembler(self, member_weights: np.ndarray, space: str, **arrays: Any) -> None:
        files.write_arrays(self.directory / "ensembler.npz", {"weights": member_weights, "space": space, **arrays})

    def mark_trained(self, metadata: Mapping[str, Any]) -> None:
        (self.directory / "scoring.json").unlink(missing_ok=True)
        files.write_json(self.directory / "run.json", files.read_json(self.directory / "definition.json") | metadata)

    def remove_temporary_files(self) -> None:
        """Delete the checkpoints, and any partial file of a killed process."""
        for part in ("", "snapshots", "checkpoints", "logits"):
            for path in (self.directory / part).glob(f"{files.PARTIAL}*"):
                path.unlink()
        for path in Run(self.directory).list_checkpoints():
            path.unlink()
        with suppress(OSError):  # absent, or it holds the user's own files
            (self.directory / "checkpoints").rmdir()

    def write_scores(self, scores: "pd.DataFrame", analysis: dict[str, Any], scoring: Mapping[str, Any]) -> None:
        (self.directory / "scoring.json").unlink(missing_ok=True)
        self.write_table("scores.csv", scores)
        files.write_arrays(self.directory / "analysis.npz", analysis, compress=True)
        files.write_json(self.directory / "scoring.json", scoring)

    def copy_files(self, source: Run, names: Sequence[str] = PUBLISHED_FILES) -> None:
        for name in filter(source.has_file, names):
            with files.write_atomically(self.directory / name) as temporary:
                shutil.copyfile(source.folder / name, temporary)


def _format_keys(arrays: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """Arrays are keyed by index, because Keras's variable paths change when a model is built twice in one process."""
    return {f"{index:05d}": array for index, array in arrays.items()}
