"""The command and plain papermill, as users run them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import papermill
import pytest
from helpers import (
    FIXTURE,
    REPOSITORY_ROOT,
    TINY,
    assert_same_run,
    format_options,
    start_command,
    wait_for_command,
    write_tiny,
)

from snapens import SnapensError
from snapens import notebook as notebook_helpers
from snapens.analysis.scoring import score_run
from snapens.launch import kernels, slurm
from snapens.launch.local import build_worker_environments, parse_gpu_listing
from snapens.runs import find_runs, load_run
from snapens.settings import Settings

PAPERMILL = [sys.executable, "-m", "papermill"]


def test_run_survives_failed_job_and_skips_finished(tiny_dataset, run_command, monkeypatch):
    # A kernel of the same name that belongs to another interpreter.
    Path("jupyter/kernels/python3").mkdir(parents=True)
    Path("jupyter/kernels/python3/kernel.json").write_text(
        json.dumps({"argv": ["false"], "display_name": "", "language": ""})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(Path("jupyter").absolute()))
    monkeypatch.setenv("TMPDIR", str(long_directory := Path("t" * 120).absolute()))
    long_directory.mkdir()
    output_directory = Path("my {odd} runs")
    settings = {**TINY, "dataset": tiny_dataset, "label": "<script>", "alpha0": "[1e30, 0.1]"}
    arguments = ["run", "--out", output_directory, *format_options(**settings)]
    assert [line.split()[0] for line in run_command(*arguments, "--dry-run")[1].splitlines()] == ["new", "new"]
    assert not output_directory.exists()

    result = wait_for_command(start_command(*arguments, "--jobs", 2))
    assert (result.returncode, result.stdout) == (1, f"{output_directory}/report.html\n"), result.stderr
    assert "diverged" in result.stderr
    assert "1 of 2 runs failed" in result.stderr
    assert re.search(r"training for 3 epochs on .+, tensorflow, float32", result.stderr)
    assert re.search(r"100% .* left", result.stderr)
    assert not re.search(r"Traceback|absl|^[IWE]\d{4} |IPKernelApp", result.stderr, re.M)

    failed, scored = sorted(find_runs(output_directory), key=lambda run: run.is_trained)
    page = (output_directory / "report.html").read_text()
    assert failed.name in page and "&lt;script&gt;" in page
    assert page.count("data:image/png") == 7
    assert not re.search(r"<script|https?://|load_experiments", page)
    assert {path.name for path in scored.folder.glob("*.ipynb")} == {"01_train.ipynb", "02_ensemble.ipynb"}
    assert (output_directory / "report/table3.tex").exists()
    assert [line.split()[0] for line in run_command(*arguments, "--dry-run")[1].splitlines()] == ["new", "scored"]

    executed = []
    monkeypatch.setattr(
        kernels, "execute_notebook", lambda name, *_: executed.append(name) or output_directory / "03_summary.ipynb"
    )
    for changes in ({}, {"splits": 3}):
        assert (
            run_command("run", "--out", output_directory, *format_options(**settings | {"alpha0": 0.1} | changes))[0]
            == 0
        )
    assert executed == ["03_summary", "02_ensemble", "03_summary"]
    assert len(json.loads((output_directory / "study.json").read_text())["runs"]) == 2


def edit_notebook(name, old, new):
    path = Path(f"notebooks/{name}.ipynb")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_run_notices_edited_notebooks(stored_run, run_command, monkeypatch):
    monkeypatch.setattr("snapens.launch.study.write_report", lambda _: "")
    run_command("init", ".")
    write_tiny("tiny.npz", class_names=np.array(["red", "green", "blue"]))
    directory = shutil.move(stored_run.folder, Path("study/tiny-densenet-7-2-snapshot-seed0-33876246a1"))
    for name in ("01_train", "02_ensemble"):
        shutil.copy(f"notebooks/{name}.ipynb", directory)
    score_run(load_run(directory), splits=2)
    arguments = ["run", FIXTURE / "params.yaml", "--out", "study"]
    edit_notebook("01_train", "batches = Batches", "# a comment\\nbatches = Batches")
    edit_notebook("01_train", "test error, %", "a label after training")
    assert "0 to do" in run_command(*arguments)[2]
    edit_notebook("02_ensemble", "methods = all_methods()", "methods = all_methods() | {'mine': ensembler('last')}")
    assert "1 to do" in run_command(*arguments)[2]
    assert "mine" in set(load_run(directory).scores["method"])
    edit_notebook("01_train", "seed=settings.seed", "seed=7")
    status, _, errors = run_command(*arguments)
    assert status == 1 and "01_train.ipynb has changed" in errors


def test_select_run_defaults_to_latest(stored_run):
    latest = shutil.copytree(stored_run.folder, Path("study/latest"))
    (latest / "run.json").touch()
    assert notebook_helpers.select_run({"folder": None, "out": "study"}, Settings()).folder == latest
    with pytest.raises(SnapensError, match=r"seed1.* is not a trained run"):
        notebook_helpers.select_run({"folder": None, "out": "study"}, Settings(seed=1))


def test_notebook_interrupt_prints_one_line():
    cells = ["from snapens import notebook; notebook.start(globals(), [])", "raise KeyboardInterrupt"]
    executed = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(executed, allow_errors=True, kernel_name="python3")
    assert [output.get("text") for output in executed.cells[1].outputs] == [
        "Interrupted. Run the cell again to resume.\n"
    ]


def test_gpu_listing_gives_each_mig_slice():
    listing = (
        "GPU 0: NVIDIA A100 (UUID: GPU-aa)\n  MIG 3g.20gb Device 0: (UUID: MIG-b1)\n"
        "  MIG 3g.20gb Device 1: (UUID: MIG-b2)\nGPU 1: NVIDIA A100 (UUID: GPU-cc)\n"
    )
    assert parse_gpu_listing(listing) == ["MIG-b1", "MIG-b2", "1"]


def test_suspended_slurm_job_is_awaited(monkeypatch):
    states = iter(["SUSPENDED", "COMPLETED"])
    task = SimpleNamespace(state="SUSPENDED", done=lambda: True, paths=SimpleNamespace(result_pickle=Path("absent")))
    task.result = lambda: None if task.state == "COMPLETED" else "read too early"
    monkeypatch.setattr(slurm.time, "sleep", lambda _: setattr(task, "state", next(states)))
    assert slurm._wait_for_failure(None, task) is None


def test_papermill_reproduces_run_from_params(reference_run):
    for name in ("01_train", "02_ensemble"):
        arguments = [
            REPOSITORY_ROOT / f"notebooks/{name}.ipynb",
            "out.ipynb",
            "-f",
            reference_run.folder / "params.yaml",
        ]
        result = subprocess.run([*PAPERMILL, *arguments], capture_output=True, text=True, check=True)
        assert name != "01_train" or re.search(r"100% .* left", result.stderr)
        assert not re.search(r"absl|[IWE]\d{4} \d\d:", result.stderr + Path("out.ipynb").read_text())
    run = load_run(Path("runs/notebooks") / reference_run.name)
    assert_same_run(run, reference_run)
    assert "pooled" in set(run.scores["method"])


def test_papermill_rejects_unknown_parameter():
    arguments = [REPOSITORY_ROOT / "notebooks/02_ensemble.ipynb", "out.ipynb", "-p", "epohcs", "2"]
    result = subprocess.run([*PAPERMILL, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode
    assert "Did you mean 'epochs'" in result.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(("name", "others"), [("01_train", {"out"}), ("02_ensemble", {"out", "folder"})])
def test_notebook_parameters_match_settings(name, others):
    actual = papermill.inspect_notebook(REPOSITORY_ROOT / f"notebooks/{name}.ipynb")
    assert actual.keys() == Settings.model_fields.keys() | others
    assert Settings.parse({key: eval(actual[key]["default"]) for key in Settings.model_fields}) == Settings()


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_executed_and_define_no_functions(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(re.search(r"^(def|class) |sys\.path", cell.source, re.M) for cell in cells)


def test_nbval_fails_on_changed_digit():
    notebook = nbformat.read(REPOSITORY_ROOT / "notebooks/02_ensemble.ipynb", 4)
    notebook.cells = [*(cell for cell in notebook.cells[:3] if cell.cell_type == "code"), notebook.cells[-1]]
    output = notebook.cells[-1].outputs[0]
    assert "4.61" in output.text
    output.text = output.text.replace("4.61", "4.62")
    nbformat.write(notebook, "changed.ipynb")
    arguments = [sys.executable, "-m", "pytest", "-q", "--nbval", "--nbval-current-env", "changed.ipynb"]
    assert "1 failed, 2 passed" in subprocess.run(arguments, capture_output=True, text=True, check=False).stdout


def test_worker_environments_share_cpus_and_gpus():
    shares = build_worker_environments(3, 8, ["4", "7"])
    assert [share["TF_NUM_INTRAOP_THREADS"] for share in shares] == ["3", "3", "2"]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["4", "7", "4"]
    assert build_worker_environments(4, 2, [])[3]["OMP_NUM_THREADS"] == "1"


def test_help_imports_no_heavy_module():
    check = "import sys, snapens.cli; assert not {'numpy', 'pandas', 'keras', 'pydantic'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_init_copies_notebooks_and_keeps_edits(run_command):
    assert run_command("init", "mine")[0] == run_command("init", "mine")[0] == 0
    assert len(list(Path("mine/notebooks").glob("*.ipynb"))) == 5
    Path("mine/params/quick.yaml").write_text("epochs: 1")
    assert "differs from ours" in run_command("init", "mine")[2]
    assert Path("mine/params/quick.yaml").read_text() == "epochs: 1"


def test_report_requires_runs(run_command):
    assert "no directory gone" in run_command("report", "gone")[2]
    assert "no finished run" in run_command("report", ".")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--partition", "a\n#SBATCH --x"], "--partition cannot be"),
        (["--gpus", "2"], "--gpus must be 0 or 1"),
        (["--memory", "$(id)"], "--memory cannot be"),
        (["--out", "runs/100%"], "Choose an --out without %"),
    ],
)
def test_slurm_options_reject_script_injection(arguments, cause):
    unread_data = ["-p", "dataset", "gone.npz"]
    assert cause in wait_for_command(start_command("run", "--slurm", *arguments, *unread_data)).stderr
    assert not Path("runs").exists()
