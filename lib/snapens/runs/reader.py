"""Read-only access to a run directory."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from snapens import files
from snapens.errors import SnapensError, make_choice_error
from snapens.predictions import dequantize_logits, softmax
from snapens.progress import logger
from snapens.runs.definition import FORMAT_VERSION, RunDefinition
from snapens.settings import Settings, get_hashed_settings

if TYPE_CHECKING:
    import pandas as pd

RETRAIN_HINT = "Restore it from a copy, or delete the run directory to train it again."
REBUILD_HINT = "Delete the run's run.json and start it again: the file is rebuilt from the snapshots, without training."
RESCORE_HINT = "Delete the run's scoring.json and run `snapens report` on its study."


@dataclass(frozen=True)
class Run:
    """A run directory. `info` and `definition` are cached; they do not change once a run is trained."""

    folder: Path

    @classmethod
    def locate(cls, out: files.PathLike, settings: Settings, fingerprint: str) -> "Run":
        """Return the run under `out` for these settings and this data fingerprint, whether or not it exists."""
        hashed = json.dumps([get_hashed_settings(settings.model_dump()), fingerprint], sort_keys=True)
        suffix = hashlib.sha256(hashed.encode()).hexdigest()[:10]
        words = (Path(settings.dataset).stem[:30], settings.architecture, settings.strategy, settings.label[:30])
        name = re.sub(r"[^A-Za-z0-9]+", "-", "-".join((*words, f"seed{settings.seed}", suffix))).strip("-")
        parent = Path(out).expanduser()
        if (parent / name).exists():
            return cls(parent / name)
        return cls(min(parent.glob(f"*-{suffix}"), default=parent / name))  # a renamed data file keeps the suffix

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_trained(self) -> bool:
        return self.has_file("run.json")

    @property
    def is_started(self) -> bool:
        """Whether the directory holds any training that could be lost."""
        return self.is_trained or bool(self.list_checkpoints()) or self.snapshot_count > 0

    @property
    def snapshot_count(self) -> int:
        return len(list(self.folder.glob("snapshots/[0-9]*.npz")))

    @property
    def splits(self) -> list[str]:
        """The names of the splits whose logits are stored."""
        return sorted(path.stem for path in self.folder.glob("logits/[a-z]*.npz"))

    @cached_property
    def info(self) -> dict[str, Any]:
        """The content of run.json."""
        if not self.is_trained:
            cause = "is unfinished; start it again" if self.is_started else "is not a trained run: it has no run.json"
            raise SnapensError(f"{self.folder} {cause}.")
        return self._read_versioned_json("run.json", REBUILD_HINT)

    @cached_property
    def definition(self) -> RunDefinition:
        with files.translate_read_errors(self.folder, RETRAIN_HINT):
            content = self.info if self.is_trained else self._read_versioned_json("definition.json", RETRAIN_HINT)
            return RunDefinition(**content)

    @property
    def model_config(self) -> dict[str, Any]:
        return files.read_json(self.folder / "model.json", RETRAIN_HINT)

    @property
    def rates(self) -> "pd.DataFrame":
        return self.read_table("rates.csv", RETRAIN_HINT)

    @property
    def history(self) -> "pd.DataFrame":
        return self.read_table("history.csv", RETRAIN_HINT)

    @property
    def scores(self) -> "pd.DataFrame":
        return self.read_table("scores.csv", RESCORE_HINT)

    @property
    def analysis(self) -> dict[str, np.ndarray]:
        return files.read_arrays(self.folder / "analysis.npz", RESCORE_HINT)

    @property
    def scoring(self) -> dict[str, Any] | None:
        """The content of scoring.json, or None if the run has no scores."""
        return files.read_json(self.folder / "scoring.json", RESCORE_HINT) if self.has_file("scoring.json") else None

    def split(self, name: str) -> dict[str, np.ndarray]:
        """Return `logits`, `labels`, `rows` and the weight averages' logits, in the order of the example hashes."""
        if name not in self.definition.data.sizes:
            raise make_choice_error("split", name, self.definition.data.sizes)
        hint = REBUILD_HINT if self.snapshot_count else "A published copy holds only part of a run."
        arrays = files.read_arrays(self.folder / "logits" / f"{name}.npz", hint)
        if "gaps" in arrays:
            arrays["logits"] = dequantize_logits(arrays.pop("gaps"))
        return arrays

    def logits(self, split: str = "test") -> np.ndarray:
        """Return float32 logits of shape (examples, snapshots, classes), in the order of the source data."""
        return self._read_in_source_order(split, "logits").astype(np.float32, copy=False)

    def probs(self, split: str = "test") -> np.ndarray:
        return softmax(self.logits(split))

    def labels(self, split: str = "test") -> np.ndarray:
        return self._read_in_source_order(split, "labels")

    def rows(self, split: str = "test") -> np.ndarray:
        return self._read_in_source_order(split, "rows")

    def read_snapshot(self, index: int) -> dict[int, np.ndarray]:
        """Return the weights by their index in `model.weights`. Those that equal model.keras's may be absent."""
        arrays = files.read_arrays(self.folder / "snapshots" / f"{index + 1:02d}.npz", RETRAIN_HINT)
        return {int(key): array for key, array in arrays.items()}

    def read_ensembler(self) -> dict[str, np.ndarray]:
        return files.read_arrays(self.folder / "ensembler.npz", REBUILD_HINT)

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint paths, newest first."""
        return sorted(self.folder.glob("checkpoints/[0-9][0-9][0-9][0-9][0-9][0-9].npz"), reverse=True)

    def read_checkpoint(self) -> tuple[list[np.ndarray], dict[str, Any]] | None:
        """Return the variables and the progress record of the newest complete checkpoint, if there is one."""
        paths = self.list_checkpoints()
        for path in paths:
            try:
                arrays = files.read_arrays(path, f"Delete {path.parent} to train from the start.")
            except SnapensError:
                if path == paths[-1]:
                    raise
                logger.warning("%s is corrupt; using the previous checkpoint", path)
            else:
                progress = json.loads(arrays.pop("progress").item())
                return list(arrays.values()), progress
        return None

    def has_file(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read_table(self, name: str, hint: str = "") -> "pd.DataFrame":
        import pandas as pd

        with files.translate_read_errors(self.folder / name, hint):
            text = (self.folder / name).read_text(encoding="utf-8")
            if not text.endswith("\n"):
                raise ValueError("it is truncated")
            return pd.read_csv(StringIO(text), converters={"method": str})

    def _read_in_source_order(self, split: str, field: str) -> np.ndarray:
        arrays = self.split(split)
        return arrays[field][np.argsort(arrays["rows"])]

    def _read_versioned_json(self, name: str, hint: str) -> dict[str, Any]:
        content = files.read_json(self.folder / name, hint)
        if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
            raise SnapensError(f"{self.folder} holds a {name} that is not a run's.")
        if content["format_version"] > FORMAT_VERSION:
            raise SnapensError(
                f"{self.folder} has format version {content['format_version']}, and this snapens reads up to "
                f"version {FORMAT_VERSION}. Upgrade snapens."
            )
        return content


def load_run(folder: files.PathLike) -> Run:
    """Open the trained run in `folder`. Raises SnapensError if it is unfinished, corrupt or of a newer format."""
    run = Run(Path(folder).expanduser())
    run.info  # noqa: B018 - validates now, not at first use
    return run


def find_runs(directory: Path) -> list[Run]:
    """Return every run at or below `directory`, finished or not."""
    markers = (path for name in ("definition.json", "run.json") for path in directory.rglob(name))
    return [Run(parent) for parent in sorted({path.parent for path in markers})]
