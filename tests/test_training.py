import errno
import json
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same_run, interrupt_after_epoch, make_tiny_arrays, prepare_run, train_tiny

from snapens import SnapensError, backend, load_ensemble, load_run
from snapens.backend import keras
from snapens.models.averaging import WeightAverager
from snapens.runs import Run
from snapens.schedules import make_schedule
from snapens.settings import Settings
from snapens.training import loop
from snapens.training.optimizers import CoupledSGD


@pytest.fixture(scope="module")
def _run_after_two_epochs(tiny_dataset, tmp_path_factory):
    return interrupt_after_epoch(2, tmp_path_factory.mktemp("interrupted"), dataset=tiny_dataset)


@pytest.fixture
def interrupted_run(_run_after_two_epochs, tmp_path):
    return Run(shutil.copytree(_run_after_two_epochs.folder, tmp_path / "runs" / _run_after_two_epochs.name))


def test_weight_decay_matches_hand_calculation():
    weight = keras.Variable(2.0)
    optimizer = CoupledSGD(0.1, momentum=0.9, decay=0.5)
    for _ in range(2):
        optimizer.apply([keras.ops.array(1.0)], [weight])
    # Gradients 1 + 0.5 * 2 = 2, then 1 + 0.5 * 1.62 = 1.81; velocities -0.2, then -0.361.
    assert float(weight.numpy()) == pytest.approx(1.62 - 0.9 * 0.361 - 0.181)


def test_reference_loss_is_clipped_and_has_no_gradient_when_saturated():
    import tensorflow as tf

    logits = tf.constant([[0.0, np.log(3)], [0.0, 40.0]], "float32")
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = loop.compute_loss([0, 0], logits, Settings.parse({"recipe": "reference"}).recipe_config)
    np.testing.assert_allclose(losses, -np.log([0.25, 1e-7]), rtol=1e-5)
    np.testing.assert_allclose(tape.gradient(losses, logits), [[-0.75, 0.75], [0, 0]], atol=1e-6)


def test_saturated_reference_run_stops():
    with pytest.raises(SnapensError, match="diverged in epoch"):
        train_tiny("runs", architecture="wrn-10-1", recipe="reference", alpha0=1000, batch_size=128)


def test_run_with_other_loss_does_not_resume(interrupted_run, tiny_dataset):
    path = interrupted_run.folder / "definition.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"clipped_loss": True}))
    with pytest.raises(SnapensError, match="differs in its loss"):
        train_tiny("runs", dataset=tiny_dataset)


def test_stored_logits_match_stock_network(reference_run):
    arrays, ensemble = make_tiny_arrays(), load_ensemble(reference_run.folder)
    assert all(type(layer).__module__.startswith("keras.") for layer in ensemble.network.layers)
    for split in ("train", "test"):
        np.testing.assert_allclose(reference_run.probs(split), ensemble.member_probs(arrays[f"x_{split}"]), atol=1e-5)
        np.testing.assert_array_equal(reference_run.labels(split), arrays[f"y_{split}"])
    assert not np.allclose(reference_run.logits()[:, 0], reference_run.logits()[:, 1], atol=1e-3)
    assert reference_run.info["seconds"] > reference_run.history["seconds"].sum()
    assert not reference_run.has_file("checkpoints")


def test_short_run_learns_and_inference_mode_agrees():
    run = train_tiny("runs", architecture="wrn-10-1", epochs=6, batch_size=64)
    accuracy = {split: (run.logits(split)[:, -1].argmax(1) == run.labels(split)).mean() for split in run.splits}
    assert accuracy["test"] > 0.85
    assert accuracy["train"] > run.history["accuracy"].iloc[-1] - 0.02
    assert (run.split("test")["swa_all"].argmax(1) == run.split("test")["labels"]).mean() > 0.8


def test_weight_average_measures_statistics_on_batches(tiny_dataset):
    images = [x for x, _ in prepare_run("runs", dataset=tiny_dataset)["batches"].iterate_epoch(0)]
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.BatchNormalization(momentum=0.9)])
    members = [[np.full(3, value, np.float32)] * 4 for value in (1, 3)]
    scale, _, mean, variance = WeightAverager(model).assign_combination(members, images)
    assert scale.tolist() == [2, 2, 2]
    np.testing.assert_allclose(mean, np.concatenate(images).mean((0, 1, 2)), rtol=1e-4)
    np.testing.assert_allclose(variance, np.var(images, axis=(1, 2, 3)).mean(0), rtol=1e-3)
    assert (members[0][2].tolist(), model.layers[0].momentum) == ([1, 1, 1], 0.9)


def test_diagnostics_leave_training_unchanged_and_show_progress(tiny_dataset, reference_run, monkeypatch, capfd):
    monkeypatch.setattr("snapens.progress.LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setenv("SNAPENS_SHARED_SCREEN", "1")
    run = train_tiny("runs", dataset=tiny_dataset, diagnostics=True)
    assert run.name == reference_run.name
    assert_same_run(run, reference_run)
    last, average = run.split("test")["logits"][:, -1], run.split("test")["swa_all"]
    labels = run.split("test")["labels"]
    losses = [np.mean(keras.losses.sparse_categorical_crossentropy(labels, one, True)) for one in (last, average)]
    assert run.history["test_error"].iloc[-1] == pytest.approx(100 * (last.argmax(1) != labels).mean())
    midpoint = run.read_table("landscape.csv").query("u == 0.5")["test_loss"].item()
    assert [run.history["test_loss"].iloc[-1], midpoint] == pytest.approx(losses, abs=1e-4)
    output = "".join(capfd.readouterr())
    for description in (run.name, "logits", "landscape"):
        shown = [int(percent) for percent in re.findall(rf"{description} +(\d+)% .* left", output)]
        assert (shown == sorted(shown), shown[0], len(set(shown)) > 3, shown[-1]) == (True, 0, True, 100)


def test_truncated_checkpoint_falls_back_to_previous(interrupted_run, tiny_dataset, reference_run):
    os.truncate(interrupted_run.folder / "checkpoints/000002.npz", 500)
    assert_same_run(train_tiny("runs", dataset=tiny_dataset), reference_run)


@pytest.mark.parametrize("names", [["snapshots/01.npz"], ["checkpoints/000002.npz", "checkpoints/000001.npz"]])
def test_resume_names_corrupt_file(interrupted_run, tiny_dataset, names):
    for name in names:
        os.truncate(interrupted_run.folder / name, 500)
    with pytest.raises(SnapensError, match=f"{names[-1]}.*[Dd]elete"):
        train_tiny("runs", dataset=tiny_dataset)


def test_truncated_logits_are_rebuilt_without_training(tiny_dataset, reference_run, tmp_path, monkeypatch):
    run = load_run(shutil.copytree(reference_run.folder, tmp_path / "runs" / reference_run.name))
    os.truncate(run.folder / "logits/test.npz", 500)
    with pytest.raises(SnapensError, match=r"logits/test\.npz.*Delete the run's run\.json"):
        run.logits("test")
    (run.folder / "run.json").unlink()
    monkeypatch.delattr(loop.driver, "run_epochs")
    assert_same_run(train_tiny("runs", dataset=tiny_dataset), reference_run)
    assert run.history.equals(reference_run.history)


def test_full_disk_keeps_last_checkpoint(interrupted_run, tiny_dataset, reference_run, monkeypatch):
    def write_partially(path, **_):
        path.write_bytes(b"PK half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SnapensError, match="No space left on device"):
        patch.setattr(np, "savez", write_partially)
        train_tiny("runs", dataset=tiny_dataset)
    assert not list(interrupted_run.folder.rglob(".partial*"))
    assert_same_run(train_tiny("runs", dataset=tiny_dataset), reference_run)


def test_diverged_run_stops_untrained(tiny_dataset):
    arguments = prepare_run("runs", dataset=tiny_dataset, alpha0=1e30)
    with pytest.raises(SnapensError, match=r"diverged in epoch 1.*lower alpha0"):
        loop.train(**arguments)
    assert not Run(arguments["folder"]).is_started


def test_run_resumes_in_other_precision(interrupted_run, tiny_dataset, reference_run):
    run = train_tiny("runs", dataset=tiny_dataset, precision="bfloat16")
    assert run.info["precision"] == "float32 then bfloat16"
    np.testing.assert_allclose(run.probs(), reference_run.probs(), atol=0.03)
    interrupt_after_epoch(1, "back", dataset=tiny_dataset, precision="bfloat16")
    run = train_tiny("back", dataset=tiny_dataset)
    assert run.history["precision"].tolist() == ["bfloat16", "float32", "float32"]
    np.testing.assert_allclose(run.probs(), reference_run.probs(), atol=0.05)


def test_gpu_path_compiles_with_xla(tiny_dataset, reference_run, monkeypatch):
    """On the CPU, reported as a GPU: stock layers, XLA, bfloat16 and an epoch per call."""
    monkeypatch.setattr(backend, "_find_gpu", lambda: backend.Device("GPU", True, True))
    backend.find_device.cache_clear()
    try:
        assert backend.compile_function(abs)._jit_compile
        run = train_tiny("runs", dataset=tiny_dataset, precision="auto")
    finally:
        backend.find_device.cache_clear()
    assert (run.info["precision"], run.info["driver"]) == ("bfloat16", "device, 6 steps per call")
    np.testing.assert_allclose(run.probs(), reference_run.probs(), atol=0.05)


@pytest.mark.parametrize("part", ["network", "schedule", "batches"])
def test_replaced_cell_never_mixes_with_stored_run(interrupted_run, tiny_dataset, part):
    arguments = prepare_run("runs", dataset=tiny_dataset)
    replaced = {
        "network": {"model": prepare_run("runs", dataset=tiny_dataset, architecture="densenet-7-3")["model"]},
        "schedule": {"plan": make_schedule("single", 18, 2, 0.1)},
        "batches": {"batches": replace(arguments["batches"], augmentation=None)},
    }
    with pytest.raises(SnapensError, match=f"differs in its {part}.*label"):
        loop.train(**{**arguments, **replaced[part]})
