"""Start-up, validation errors, and parallel jobs."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import REPOSITORY_ROOT, compare_timings, format_spread, run_snapens, time_call
from snapens.studies import plan_jobs, read_study


def main() -> None:
    quick = {
        "import snapens": lambda: subprocess.run([sys.executable, "-c", "import snapens"], check=True),
        "snapens --help": lambda: run_snapens("--help"),
        "Rejecting an unknown key": lambda: run_snapens("run", epohcs=2, check=False),
        "Rejecting more cycles than steps": lambda: run_snapens("run", epochs=1, cycles=99, check=False),
    }
    for name, times in zip(quick, compare_timings(*quick.values()), strict=True):
        print(f"{name}: {format_spread(times)} s")
    strategies = "[snapshot, single, independent]"
    print(f"What make report runs: {time_call(lambda: run_snapens('run', '--jobs', 2, strategy=strategies)):.0f} s")

    Path("many.yaml").write_text(f"seed: {list(range(1000))}")
    finished = next(Path("runs/quick").glob("*snapshot*"))
    for job in plan_jobs(read_study(Path("many.yaml")), Path("runs/many")):
        shutil.copytree(finished, job.run.folder, ignore=shutil.ignore_patterns("*.npz", "*.csv", "*.ipynb"))
    print(
        "--dry-run on 1,000 finished runs: "
        f"{format_spread(compare_timings(lambda: run_snapens('run', 'many.yaml', '--dry-run'))[0])} s"
    )

    def run_eight_jobs(jobs: int) -> None:
        output_directory = tempfile.mkdtemp(dir=".")
        run_snapens(
            "run", REPOSITORY_ROOT / "params/quick.yaml", "--jobs", jobs, "--out", output_directory, seed=[*range(8)]
        )

    one, two = compare_timings(lambda: run_eight_jobs(1), lambda: run_eight_jobs(2), rounds=1).ravel()
    print(f"Eight small runs: --jobs 2 finishes {one / two:.2f} times sooner ({two:.0f} s against {one:.0f} s)")
