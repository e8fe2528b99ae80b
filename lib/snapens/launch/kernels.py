"""papermill, on a kernel of this interpreter that never outlives its notebook."""

import logging
import os
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from papermill.exceptions import PapermillExecutionError

from snapens import files
from snapens.errors import SnapensError
from snapens.launch.sources import find_notebook

# The first lets progress reach the terminal and not the notebook; the second keeps kernels off one history file.
KERNEL_OPTIONS = [
    "--IPKernelApp.capture_fd_output=False",
    "--HistoryManager.enabled=False",
    "--IPKernelApp.log_level=CRITICAL",
]
logging.getLogger("papermill").setLevel(logging.CRITICAL)

stop_event = threading.Event()
_kernels: set[psutil.Process] = set()


def stop_kernels() -> None:
    """Killing is safe at any moment, since every file is written under another name first."""
    stop_event.set()
    for kernel in list(_kernels):
        with suppress(psutil.NoSuchProcess):
            kernel.kill()


def _make_manager_class(sockets: str, environment: Mapping[str, str]) -> type[AsyncKernelManager]:
    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])  # leaves only this interpreter's
            self.transport, self.ip = "ipc", f"{sockets}/kernel"  # kernels that start together race for TCP ports
            self.connection_file = f"{sockets}/kernel.json"
            inherited = {name: value for name, value in os.environ.items() if name != "JPY_SESSION_NAME"}
            await super().start_kernel(**{**options, "env": {**inherited, **environment}})
            _kernels.add(psutil.Process(self.provisioner.pid))  # type: ignore[union-attr]
            if stop_event.is_set():
                stop_kernels()

    return Manager


def execute_notebook(name: str, directory: Path, parameters: Mapping[str, Any], environment: Mapping[str, str]) -> Path:
    """Run a notebook, and keep the executed copy in `directory`: after a failure, as NAME.failed.ipynb."""
    output_path, failure_path = directory / f"{name}.ipynb", directory / f"{name}.failed.ipynb"
    # The path of a Unix socket is limited to about 100 characters.
    temporary_root = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with tempfile.TemporaryDirectory(dir=temporary_root) as scratch:
        written = Path(scratch) / output_path.name
        try:
            papermill.execute_notebook(
                str(find_notebook(name)).replace("{", "{{").replace("}", "}}"),
                written,
                dict(parameters),
                kernel_name="python3",
                progress_bar=False,
                request_save_on_cell_execute=False,
                autosave_cell_every=0,
                start_timeout=300,
                shutdown_kernel="immediate",
                kernel_manager_class=_make_manager_class(scratch, environment),
                extra_arguments=KERNEL_OPTIONS,
            )
        except PapermillExecutionError as error:
            with suppress(SnapensError):  # on a full disk, the first error is the one to report
                files.write_text(failure_path, written.read_text(encoding="utf-8"))
            unexpected = f"{error.ename}: {error.evalue}\nThe traceback is in {failure_path}."
            raise SnapensError(error.evalue if error.ename == "SnapensError" else unexpected) from error
        except RuntimeError as error:
            raise SnapensError(f"The kernel of {name} died ({error}). It may have run out of memory.") from error
        files.write_text(output_path, written.read_text(encoding="utf-8"))
    failure_path.unlink(missing_ok=True)
    return output_path
