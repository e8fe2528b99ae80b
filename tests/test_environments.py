"""Other backends, Python versions, dependency versions and ways to install."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import REPOSITORY_ROOT, TINY, format_options, make_tiny_arrays

from snapens import load_ensemble
from snapens.runs import find_runs

UV = [sys.executable, "-m", "uv"]
JAX_PYTHON = REPOSITORY_ROOT / ".venv-jax/bin/python"


@pytest.mark.skipif(not JAX_PYTHON.exists(), reason="make test creates the environment without TensorFlow")
def test_jax_run_needs_no_tensorflow_and_loads_on_it(tiny_dataset, reference_run, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    subprocess.run([JAX_PYTHON, "-c", "import importlib.util as u; assert not u.find_spec('tensorflow')"], check=True)
    subprocess.run([JAX_PYTHON, "-m", "snapens", "run", *format_options(**TINY, dataset=tiny_dataset)], check=True)
    (run,) = find_runs(Path("runs"))
    assert run.info["backend"] == "jax"
    assert run.history["last_rate"].tolist() == reference_run.history["last_rate"].tolist()
    on_tensorflow = load_ensemble(run.folder).member_probs(make_tiny_arrays()["x_test"])
    np.testing.assert_allclose(run.probs("test"), on_tensorflow, atol=1e-5)


@pytest.mark.parametrize("version", ["3.11.2", "3.12", "3.13", "3.14"])
def test_constraints_resolve_on_supported_python(version):
    options = ["--extra", "test", "--extra", "cuda", "--extra", "jax-cuda", "--python-version", version]
    options += ["--only-binary", ":all:", "--python-platform", "x86_64-manylinux_2_28", "-c", "constraints.txt"]
    pins = subprocess.check_output(
        [*UV, "pip", "compile", "-q", "pyproject.toml", *options], cwd=REPOSITORY_ROOT, text=True
    )
    assert "\ntensorflow==2.22.1" in pins


@pytest.mark.parametrize(
    ("has_gpu", "backend", "extras"),
    [(False, "", "test"), (True, "", "test,cuda"), (False, "jax", "test,jax"), (True, "jax", "test,jax-cuda")],
)
def test_make_installs_extra_for_gpu_and_backend(has_gpu, backend, extras, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\n" + "echo 'GPU 0: NVIDIA H100'" * has_gpu)
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    monkeypatch.setenv("KERAS_BACKEND", backend)
    commands = subprocess.check_output(["make", "--dry-run", "--always-make", "paper"], cwd=REPOSITORY_ROOT, text=True)
    assert re.findall(r"-e '\.\[(.*)\]'", commands) == [extras]
    assert "snapens run params/paper.yaml" in commands


@pytest.mark.parametrize("source", ["wheel at lower bounds", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_copy_runs_quick_study_in_empty_directory(source):
    arguments = [f"git+file://{REPOSITORY_ROOT}"]
    if source != "git":
        subprocess.run([*UV, "build", "-q", "--wheel", "--out-dir", "dist", REPOSITORY_ROOT], check=True)
        wheel = next(Path("dist").glob("*.whl"))
        assert not [
            name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".npz") or "ipynb_checkpoints" in name
        ]
        arguments = [wheel, "-r", REPOSITORY_ROOT / "pyproject.toml", "--resolution", "lowest-direct"]
    subprocess.run([*UV, "venv", "-q", "-p", sys.executable, "env"], check=True)
    subprocess.run([*UV, "pip", "install", "-q", "-p", "env", *arguments], check=True)
    assert source == "git" or sys.version_info >= (3, 13) or any(Path("env").glob("lib/*/site-packages/pandas-2.2.3*"))
    Path("empty").mkdir()
    snapens = Path("env/bin/snapens").absolute()
    assert subprocess.check_output([snapens, "run"], cwd="empty", text=True) == "runs/quick/report.html\n"
    assert 0 < pd.read_csv("empty/runs/quick/report/table3.csv", index_col=0).loc["Average"].item() < 10
    subprocess.run([snapens, "init", "mine"], check=True)
    for directory, pattern in (("notebooks", "*.ipynb"), ("params", "*.yaml")):
        assert {path.name for path in Path("mine", directory).iterdir()} == {
            path.name for path in (REPOSITORY_ROOT / directory).glob(pattern)
        }
