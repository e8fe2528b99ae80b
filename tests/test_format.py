"""The run directories in fixtures/ were written by the release of their format, and are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE, REPOSITORY_ROOT, make_tiny_arrays, train_tiny, write_tiny
from ruamel.yaml import YAML

from snapens import SnapensError, fit, load_ensemble, load_run
from snapens.backend import keras
from snapens.datasets import load_dataset
from snapens.report.experiments import load_experiments
from snapens.runs import Run, find_runs
from snapens.settings import Settings


def test_format_1_run_opens_after_move(stored_run):
    run, arrays = load_run(stored_run.folder), make_tiny_arrays()
    assert run.info["format_version"] == 1
    assert {split: run.logits(split).shape for split in run.splits} == {
        "train": (80, 2, 3),
        "holdout": (20, 2, 3),
        "test": (30, 2, 3),
    }
    np.testing.assert_array_equal(run.labels("holdout"), arrays["y_train"][run.rows("holdout")])
    np.testing.assert_allclose(load_ensemble(run.folder).member_probs(arrays["x_test"]), run.probs("test"), atol=1e-5)
    assert run.history["epoch"].tolist() == [1, 2, 3]
    assert run.read_checkpoint()[1]["step"] == 15
    incorrect = run.probs("test").mean(1).argmax(1) != arrays["y_test"]
    assert load_experiments("study")["train.average"][0] == pytest.approx(100 * incorrect.mean())


def test_format_1_settings_give_same_name():
    write_tiny("tiny.npz", class_names=np.array(["red", "green", "blue"]))
    settings = Settings.parse(YAML().load(FIXTURE / "params.yaml"))
    assert (
        Run.locate("runs", settings, load_dataset("tiny.npz").fingerprint).name
        == "tiny-densenet-7-2-snapshot-seed0-33876246a1"
    )


def test_load_run_rejects_newer_format(stored_run, run_command):
    (stored_run.folder / "run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(SnapensError, match="format version 3"):
        load_run(stored_run.folder)
    assert "format version 3" in run_command("report", "study")[2]


def test_read_table_names_truncated_file(stored_run):
    path = stored_run.folder / "scores.csv"
    path.write_text(path.read_text()[:-3])
    with pytest.raises(SnapensError, match=r"scores\.csv.*truncated"):
        stored_run.scores  # noqa: B018


def test_load_run_rejects_other_directory():
    with pytest.raises(SnapensError, match="not a trained run"):
        load_run(Path())


def test_format_1_checkpoint_resumes():
    write_tiny("tiny.npz", class_names=np.array(["red", "green", "blue"]))
    directory = shutil.copytree(FIXTURE, Path("runs/tiny-densenet-7-2-snapshot-seed0-33876246a1"))
    for name in ("run.json", "snapshots/02.npz", "checkpoints/000003.npz"):
        (directory / name).unlink()
    run = train_tiny("runs", **YAML().load(FIXTURE / "params.yaml"))
    assert run.history["seconds"][:2].equals(load_run(FIXTURE).history["seconds"][:2])
    np.testing.assert_allclose(run.probs(), load_run(FIXTURE).probs(), atol=1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_fit_run_predicts_and_is_returned_by_the_same_call(version):
    directory = shutil.copytree(FIXTURE.with_name(f"format-{version}-fit"), "run")
    x, y, probs = np.load(FIXTURE.with_name("format-1-fit-outputs.npz")).values()
    assert load_run(directory).info["format_version"] == version
    np.testing.assert_allclose(load_ensemble(directory).member_probs(x)[:, -1], probs, atol=1e-5)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Normalization(), keras.layers.Dense(3, "softmax")])
    model.layers[0].adapt(x)
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    fit(model, x, y, folder=directory, epochs=4, cycles=2, batch_size=10)
    np.testing.assert_allclose(model(x), probs, atol=1e-5)
    assert int(model.optimizer.iterations) == 0


def test_committed_runs_open_and_keep_their_names():
    runs = find_runs(REPOSITORY_ROOT / "results")
    assert len(runs) >= 27
    for run in runs:
        settings = Settings.parse(run.definition.settings)
        assert Run.locate("elsewhere", settings, run.definition.data.fingerprint).name == run.name
        assert (len(run.history), len(run.analysis["members.test_error"])) == (settings.epochs, settings.cycles)
