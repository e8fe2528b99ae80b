"""The device pipeline against the host pipeline of the format 1 release. `make test` runs this on both backends."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import FIXTURE, assert_same_run, interrupt_after_epoch, prepare_run, train_tiny
from scipy.ndimage import rotate

from snapens.backend import keras
from snapens.runs import Run, RunWriter
from snapens.schedules import make_schedule
from snapens.training import driver
from snapens.training.augmentation import Augmentation, augment_images
from snapens.training.callbacks import HistoryLogger, SnapshotSaver
from snapens.training.loop import train
from snapens.training.optimizers import CoupledSGD

RECIPES = {
    "standard": {"architecture": "densenet-7-2", "mirror": True},
    "reference": {"architecture": "wrn-10-1", "mirror": False},
    "fast": {"architecture": "cnn-5-2", "mirror": True},
}
# Each epoch's loss in the format 1 release, at alpha0=0.01. The backends draw different initial weights.
HOST_LOSSES = {
    ("tensorflow", "standard"): [0.88416606, 0.59008104, 0.43346539],
    ("tensorflow", "reference"): [0.85411936, 0.48562384, 0.35795066],
    ("tensorflow", "fast"): [1.0897402, 1.0791157, 1.0509568],
    ("jax", "standard"): [1.034459, 0.73616904, 0.53476977],
    ("jax", "reference"): [1.0650219, 0.53978127, 0.46047139],
    ("jax", "fast"): [1.0936073, 1.0815468, 1.0508609],
}


def augment(images, augmentation, seed):
    indices = np.arange(len(images))[None]
    draws = augmentation.draw_parameters(indices, images.shape[1:], np.random.default_rng(seed))
    return np.asarray(augment_images(images, draws, bool(augmentation.rotation)))[0]


def test_augmentation_gives_every_crop_of_padded_image():
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)], "reflect")
    crops = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    plain, flipped = ({crop[:, ::step].tobytes() for crop in crops} for step in (1, -1))
    for flip, expected in ((False, plain), (True, plain | flipped)):
        changed = augment(np.tile(image, (3000, 1, 1, 1)), Augmentation(4 / 32, flip), 0)
        assert {one.tobytes() for one in changed} == expected


def test_rotation_matches_scipy():
    image = np.random.default_rng(0).integers(256, size=(1, 12, 12, 2), dtype=np.uint8)
    angle = np.random.default_rng(5).uniform(-15, 15)
    expected = rotate(image[0].astype(float), -angle, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(augment(image, Augmentation(0, False, 15), 5)[0], expected, atol=1e-3)


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("recipe", RECIPES)
def test_batches_match_host_pipeline(tiny_dataset, recipe, is_resident, monkeypatch):
    monkeypatch.setattr("snapens.training.batches.MAX_RESIDENT_BYTES", 10**9 * is_resident)
    batches = prepare_run("runs", dataset=tiny_dataset, recipe=recipe, **RECIPES[recipe])["batches"]
    expected = np.load(FIXTURE.with_name("host-batches.npz"))
    for x, y in (batches.load_chunk(batches.draw_epoch(1)), zip(*batches.iterate_epoch(1), strict=True)):
        np.testing.assert_allclose(x, expected[f"{recipe}.x"], atol=0.01 * (recipe == "reference"), rtol=0)
        np.testing.assert_array_equal(y, expected[f"{recipe}.y"])


def test_batches_depend_on_seed_and_epoch_only(tiny_dataset):
    batches = prepare_run("runs", dataset=tiny_dataset)["batches"]

    def load_epoch(epoch, **changes):
        return np.concatenate([x for x, _ in replace(batches, **changes).iterate_epoch(epoch)])

    np.testing.assert_array_equal(load_epoch(1), load_epoch(1))
    assert len(np.unique(load_epoch(0, augmentation=None), axis=0)) == 96
    assert not np.array_equal(load_epoch(0, augmentation=None), load_epoch(1, augmentation=None))
    assert not np.array_equal(load_epoch(0), load_epoch(0, seed=1))


@pytest.mark.parametrize(("recipe", "steps_per_call"), [*((recipe, 1) for recipe in RECIPES), ("standard", 6)])
def test_losses_match_host_pipeline(tiny_dataset, recipe, steps_per_call, monkeypatch):
    monkeypatch.setattr(driver, "choose_steps_per_call", lambda _: steps_per_call)
    run = train_tiny("runs", dataset=tiny_dataset, recipe=recipe, alpha0=0.01, **RECIPES[recipe])
    np.testing.assert_allclose(run.history["loss"], HOST_LOSSES[keras.backend.backend(), recipe], atol=2e-3)
    assert run.info["driver"] == f"device, {steps_per_call} steps per call"


@pytest.mark.parametrize("steps_per_call", [1, 2, 6])
def test_driver_applies_each_learning_rate_and_snapshots_exact_steps(tiny_dataset, tmp_path, steps_per_call):
    """The bias has a gradient of 1, so each step lowers it by that step's learning rate."""
    batches, schedule = prepare_run("runs", dataset=tiny_dataset)["batches"], make_schedule("snapshot", 18, 4, 0.1)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Rescaling(0.0), keras.layers.Dense(1)]
    )
    model.compile(CoupledSGD(7.0, 0, 0), lambda _, outputs: outputs)
    model.optimizer.build(model.trainable_variables)
    model.stop_training, writer = False, RunWriter(tmp_path)
    callbacks = [HistoryLogger(schedule, writer, 16), SnapshotSaver(schedule, writer)]
    driver.run_epochs(model, batches, schedule, range(3), callbacks, steps_per_call)
    biases = [Run(tmp_path).read_snapshot(index)[1].item() for index in range(4)]
    np.testing.assert_allclose(biases, -schedule.rates.cumsum()[[3, 8, 12, 17]], atol=1e-6)
    assert int(model.optimizer.iterations) == 18


def test_independent_members_are_reinitialized_and_resume_exactly(tiny_dataset):
    settings = {"dataset": tiny_dataset, "strategy": "independent", "epochs": 3, "cycles": 3, "alpha0": 0.01}
    prepared = prepare_run("reference", **settings)
    run = train(**prepared)
    stems = np.array([run.read_snapshot(index)[0].ravel() for index in range(3)])
    assert np.abs(np.corrcoef(stems)[np.triu_indices(3, 1)]).max() < 0.3
    np.testing.assert_array_equal(prepared["model"].get_weights()[0].ravel(), stems[-1])
    assert "swa_all" not in run.split("test")
    interrupt_after_epoch(1, "resumed", **settings)
    assert_same_run(train_tiny("resumed", **settings), run)
