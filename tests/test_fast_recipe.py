from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same_run, interrupt_after_epoch, make_tiny_arrays, prepare_run, train_tiny

from snapens import SnapensError, build_model, load_ensemble
from snapens.analysis.scoring import score_run
from snapens.backend import keras
from snapens.report.experiments import load_experiments
from snapens.schedules import make_schedule
from snapens.settings import Settings
from snapens.settings.recipes import Muon
from snapens.training.loop import compute_loss, train
from snapens.training.optimizers import MuonAndSGD, orthogonalize_matrix

FAST = {"architecture": "cnn-5-2", "recipe": "fast", "mirror": True}


def orthogonalize_by_svd(matrix):
    left, values, correct = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ correct


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
def test_orthogonalize_changes_only_singular_values(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(orthogonalize_matrix(matrix), orthogonalize_by_svd(matrix), atol=1e-4)
    assert np.linalg.svd(orthogonalize_matrix(matrix), compute_uv=False) == pytest.approx(np.ones(6), abs=0.35)
    assert not np.any(orthogonalize_matrix(0 * matrix))


def test_muon_updates_kernels_and_sgd_the_rest():
    rng = np.random.default_rng(0)
    kernel, first, second = rng.normal(size=(3, 18, 4)).astype(np.float32)
    variables = [keras.Variable(value) for value in (kernel.reshape(3, 3, 2, 4), np.zeros((1, 1), "f"), [0.0])]
    optimizer = MuonAndSGD(0.1, momentum=0.5, decay=0, muon=Muon(momentum=0.8, head_multiplier=2, offset_multiplier=30))
    for gradient in (first, second):
        gradients = [gradient.reshape(3, 3, 2, 4), np.ones((1, 1), "f"), np.ones(1, "f")]
        optimizer.apply(list(map(keras.ops.array, gradients)), variables)
    for nesterov in (1.8 * first, 1.8 * second + 0.64 * first):
        kernel = 2 * kernel / np.linalg.norm(kernel) - 0.1 * orthogonalize_by_svd(nesterov)
    np.testing.assert_allclose(variables[0].numpy().reshape(18, 4), kernel, atol=1e-4)
    # Nesterov's two steps on a gradient of 1 are 1.5 and 1.75 times the rate.
    assert [variable.numpy().item() for variable in variables[1:]] == pytest.approx([-3.25 * 0.2, -3.25 * 3])


def test_whitening_layer_is_white_and_frozen():
    images = np.random.default_rng(0).uniform(0, 40, (300, 6, 5, 2)).cumsum(axis=1).astype(np.float32)
    model = build_model("cnn-5-1", images.shape[1:], images=images)
    outputs = np.asarray(keras.Model(model.input, model.layers[2].output)(images)).reshape(-1, 2, 8)
    whitened = outputs[:, 0] - outputs[:, 1]
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(8), atol=0.05)
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=1e-3)
    assert not model.layers[2].trainable_weights
    with pytest.raises(SnapensError, match=r"images=data\.train\.x"):
        build_model("cnn-5-1")


def test_alternating_flip_flips_every_second_epoch(tiny_dataset):
    batches = replace(prepare_run("runs", dataset=tiny_dataset, batch_size=100, **FAST)["batches"], augmentation=None)
    first, second, third = (next(batches.iterate_epoch(number))[0] for number in range(3))
    plain = set(map(np.ndarray.tobytes, batches.data.train.x))
    seen = [set(map(np.ndarray.tobytes, images)) for images in (first, second[:, :, ::-1], third)]
    assert seen[0] == seen[1] == seen[2]
    assert len(seen[0] & plain) == 50
    assert not prepare_run("runs", dataset=tiny_dataset, **FAST | {"mirror": False})["batches"].alternating_flip


def test_label_smoothing_matches_hand_calculation():
    recipe = Settings.parse(FAST).recipe_config
    share = recipe.label_smoothing
    expected = -(1 - 2 * share / 3) * np.log(0.5) - 2 * share / 3 * np.log(0.25)
    assert float(compute_loss([0], np.log([[0.5, 0.25, 0.25]]), recipe)[0]) == pytest.approx(expected)


def test_linear_schedule_matches_hand_calculation():
    schedule = make_schedule("linear", 100, 2, 0.5)
    assert schedule.rates[[0, 50, 99]] == pytest.approx([0.5, 0.25, 0.005])
    assert schedule.snapshots.tolist() == [90, 100]
    assert make_schedule("linear", 4, 4, 0.5).snapshots.tolist() == [1, 2, 3, 4]


def test_reinitialization_keeps_whitening_and_resumes(tiny_dataset):
    arguments = {"dataset": tiny_dataset, "strategy": "independent", **FAST}
    interrupt_after_epoch(2, "stopped", **arguments)
    run = train_tiny("whole", **arguments)
    assert_same_run(train_tiny("stopped", **arguments), run)
    np.testing.assert_array_equal(run.read_snapshot(0)[0], run.read_snapshot(1)[0])


def test_fast_recipe_learns_with_stock_layers():
    run = train_tiny("runs", architecture="cnn-8-4", recipe="fast", strategy="linear", epochs=4, batch_size=64)
    assert (run.logits()[:, -1].argmax(1) == run.labels()).mean() > 0.9
    assert all(type(layer).__module__.startswith("keras.") for layer in load_ensemble(run.folder).network.layers)


@pytest.mark.parametrize(("recipe", "reduced_precision"), [("fast", True), ("standard", False)])
def test_train_logits_use_bfloat16_in_fast_recipe_only(tiny_dataset, recipe, reduced_precision):
    run = train_tiny("runs", dataset=tiny_dataset, architecture="cnn-5-2", recipe=recipe, precision="bfloat16")
    ensemble, arrays = load_ensemble(run.folder), make_tiny_arrays()
    train, test = (
        np.abs(ensemble.member_probs(arrays[f"x_{one}"]) - run.probs(one)).max() for one in ("train", "test")
    )
    assert test < 1e-5
    assert train < 0.05
    assert (train > 1e-5) == reduced_precision


@pytest.mark.parametrize("mirror", [True, False])
def test_flip_averaging_applies_to_all_predictions(tiny_dataset, mirror):
    arguments, x = prepare_run("runs", dataset=tiny_dataset, **FAST | {"mirror": mirror}), make_tiny_arrays()["x_test"]
    run, last = train(**arguments), arguments["model"]
    expected = (last(x) + last(x[:, :, ::-1] if mirror else x)) / 2
    np.testing.assert_allclose(run.logits()[:, -1], expected, atol=1e-4)
    ensemble = load_ensemble(run.folder)
    np.testing.assert_allclose(ensemble.member_probs(x), run.probs(), atol=1e-4)
    exported = keras.models.load_model(ensemble.export("one.keras"))
    np.testing.assert_allclose(exported(x), ensemble.predict_proba(x), atol=1e-4)
    score_run(run, splits=1)
    assert ("flip averaging" in load_experiments("runs")["notes"][0]) == mirror


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "fast"}, "requires a cnn-D-K"),
        ({"architecture": "cnn-8-16", "recipe": "reference"}, "requires a wrn-D-K"),
        ({"architecture": "cnn-9-16"}, "nearest is cnn-8-16"),
    ],
)
def test_settings_reject_mismatched_recipe(arguments, message):
    with pytest.raises(SnapensError, match=message):
        Settings.parse(arguments)
