import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from snapens import SnapensError, backend, build_model
from snapens.backend import keras
from snapens.models.optimized import FusedBatchNormalization, SubsamplingConv2D, clone_optimized_model
from snapens.models.storage import is_same_network, serialize_model
from snapens.models.winograd import WinogradConv2D


@pytest.mark.parametrize(
    ("name", "count"), [("wrn-16-4", 2_748_890), ("wrn-22-4", 4_298_970), ("densenet-40-12", 1_019_722)]
)
def test_build_model_matches_parameter_counts(name, count):
    assert sum(np.prod(weight.shape) for weight in build_model(name).trainable_weights) == count


def test_build_model_standardizes_pixels():
    model = build_model("densenet-7-2", (4, 4, 2), pixel_statistics=(np.array([10.0, 100]), np.array([5.0, 50])))
    np.testing.assert_allclose(model.layers[1](np.full((1, 4, 4, 2), 20.0))[0, 0, 0], [2, -1.6], rtol=1e-5)


def compute_outputs_and_gradients(model, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(outputs))
    gradients = tape.gradient(loss, [x, *model.trainable_weights])
    return [outputs, *gradients, *model.get_weights(), model(x, training=False)]


def assert_close(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        assert (
            np.linalg.norm(np.asarray(one) - other) <= tolerance * np.linalg.norm(other) + 1e-4
        )  # some are 0 but for rounding


@pytest.mark.parametrize("image_size", [1, 2, 3, 7, 8, 15])
def test_winograd_matches_convolution(image_size):
    x = np.random.default_rng(0).normal(size=(3, image_size, image_size, 5)).astype(np.float32)
    plain, fast = (kind(6, 3, padding="same") for kind in (keras.layers.Conv2D, WinogradConv2D))
    plain(x), fast(x)
    fast.set_weights(plain.get_weights())
    assert_close(compute_outputs_and_gradients(fast, x), compute_outputs_and_gradients(plain, x), 2e-5)


@pytest.mark.parametrize(
    ("name", "recipe", "swapped"),
    [
        ("wrn-10-1", "standard", {FusedBatchNormalization, WinogradConv2D, SubsamplingConv2D}),
        ("wrn-10-1", "reference", {FusedBatchNormalization, WinogradConv2D}),
        ("densenet-7-2", "standard", {FusedBatchNormalization}),
        ("cnn-5-2", "fast", {FusedBatchNormalization, WinogradConv2D}),
    ],
)
def test_optimized_model_matches_stock_model(name, recipe, swapped):
    x = np.random.default_rng(0).uniform(0, 255, (6, 8, 8, 3)).astype(np.float32)
    model = build_model(name, (8, 8, 3), recipe=recipe, images=x, seed=0)
    optimized_model = clone_optimized_model(model)
    if not backend.find_device().is_gpu:
        assert swapped <= set(map(type, optimized_model.layers))
    assert_close(compute_outputs_and_gradients(optimized_model, x), compute_outputs_and_gradients(model, x), 1e-3)


def test_optimized_model_keeps_float32_weights():
    model = build_model("densenet-7-2", (8, 8, 3), seed=0)
    optimized_model = clone_optimized_model(model, "bfloat16")
    x = np.random.default_rng(0).uniform(0, 255, (6, 8, 8, 3)).astype(np.float32)
    assert optimized_model.layers[2].compute_dtype == "bfloat16"
    assert {weight.dtype for weight in optimized_model.weights} == {optimized_model(x).dtype.name} == {"float32"}
    assert_close([optimized_model(x, training=True)], [model(x, training=True)], 0.05)


def test_is_same_network_ignores_layer_names():
    def build_config(activation="relu", skip=False):
        x = keras.Input((4,))
        first = keras.layers.Dense(4, activation)(x)
        second = keras.layers.Dense(4)(first)
        return serialize_model(keras.Model(x, keras.layers.Add()([second, x if skip else first])))

    assert is_same_network(build_config(), build_config())
    assert not is_same_network(build_config(), build_config(activation="tanh"))
    assert not is_same_network(build_config(), build_config(skip=True))


@pytest.mark.parametrize(
    ("status", "visible", "cause"),
    [(0, None, r"CUDA libraries did not load"), (0, "", "CUDA_VISIBLE_DEVICES"), (9, None, "driver does not work")],
)
def test_explain_unused_gpu_names_cause(monkeypatch, status, visible, cause):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], status, "GPU 0", ""))
    monkeypatch.setattr("os.environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert cause in backend.explain_unused_gpu()


def test_unsupported_backend_and_data_format_are_rejected_by_name(monkeypatch):
    monkeypatch.setattr(keras.config, "image_data_format", lambda: "channels_first")
    with pytest.raises(SnapensError, match="channels_first"):
        build_model("wrn-10-1")
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    result = subprocess.run(
        [sys.executable, "-c", "import snapens.backend"], capture_output=True, text=True, check=False
    )
    assert "backend 'torch' is not supported" in result.stderr
