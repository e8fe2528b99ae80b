"""The log handler and the progress bars, for terminals, JupyterLab and papermill kernels."""

import logging
import os
import sys
from typing import Any, TextIO

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 20
_BAR_FORMAT = "{desc} {percentage:3.0f}% {bar:20} {elapsed}, {remaining} left{postfix}"


def _get_stream() -> TextIO:
    """papermill captures a kernel's sys.stderr, but not the stream that the process started with."""
    return sys.stdout if "JPY_SESSION_NAME" in os.environ else sys.__stderr__ or sys.stderr


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=_get_stream(), flush=True)


# Silence it with logging.getLogger("snapens").setLevel(logging.WARNING), which also disables the progress bars.
logger = logging.getLogger("snapens")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def create_progress_bar(description: str, total: int, **options: Any) -> tqdm:
    """Return a bar that redraws in place on a terminal, and prints a line per interval in logs and parallel jobs."""
    stream = _get_stream()
    redraw = (stream is sys.stdout or stream.isatty()) and "SNAPENS_SHARED_SCREEN" not in os.environ
    would_wrap = redraw and len(description) > 24  # a wrapped line cannot be redrawn, so the run name is dropped
    defaults = {"disable": not logger.isEnabledFor(logging.INFO), "miniters": 1}
    return tqdm(
        desc=description.partition(" ")[2] if would_wrap else description,
        total=total,
        file=stream,
        bar_format=_BAR_FORMAT if redraw else _BAR_FORMAT + "\n",
        mininterval=0.5 if redraw else LOG_INTERVAL_SECONDS,
        maxinterval=float("inf"),
        **defaults | options,
    )
