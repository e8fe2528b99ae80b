"""Run directories. No other package knows their layout."""

from snapens.runs.definition import DataDefinition, RunDefinition
from snapens.runs.reader import Run, find_runs, load_run
from snapens.runs.writer import RunWriter

__all__ = ["DataDefinition", "Run", "RunDefinition", "RunWriter", "find_runs", "load_run"]
