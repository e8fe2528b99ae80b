import shutil

import pytest
from helpers import FIXTURE, train_tiny, write_tiny
from hypothesis import settings

from snapens.cli import main
from snapens.runs import Run

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_user_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SNAPENS_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.setattr("snapens.datasets.cifar.SOURCES", ("nowhere://",))
    monkeypatch.setattr("snapens.datasets.cifar.RETRY_COUNT", 0)


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("data") / "tiny.npz")


@pytest.fixture(scope="session")
def reference_run(tiny_dataset, tmp_path_factory):
    """A run that was never interrupted. Tests leave it as it is."""
    return train_tiny(tmp_path_factory.mktemp("unbroken"), dataset=tiny_dataset)


@pytest.fixture
def stored_run(tmp_path):
    """A copy of the committed run."""
    return Run(shutil.copytree(FIXTURE, tmp_path / "study" / "run"))


@pytest.fixture
def run_command(capfd):
    """Runs the command in this process, and gives its status, output and errors."""

    def run_main(*arguments):
        capfd.readouterr()
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run_main
