"""`python -m benchmarks [PART...]`, on an otherwise idle machine. Each part works in a temporary directory."""

import os
import sys
import tempfile
from contextlib import chdir
from importlib import import_module
from importlib.metadata import version

from snapens.backend import find_device, keras
from snapens.errors import make_choice_error

PARTS = ["training", "overhead", "scoring", "recommended", "own_model", "serving", "blending", "launching"]
NAMED_PARTS = ["gpu", "time_to_error", "snapshot_baseline"]  # they need a GPU, or most of an hour each

parts = {name: import_module(f"benchmarks.{name}") for name in PARTS + NAMED_PARTS}
for name in sys.argv[1:]:
    if name not in parts:
        sys.exit(str(make_choice_error("part", name, parts)))
versions = ", ".join(f"{name} {version(name)}" for name in ("keras", keras.backend.backend(), "numpy"))
print(f"{find_device().name}, {os.cpu_count()} cores, {find_device().resolve_precision('auto')}; {versions}")
for name in sys.argv[1:] or PARTS:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        parts[name].main()
