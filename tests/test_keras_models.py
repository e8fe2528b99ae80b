"""Any Keras model, against the live model or NumPy. `make test` runs this on both backends."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix
from scipy.special import expit, softmax
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score

import snapens
from snapens import SnapensError
from snapens.backend import keras, on_tensorflow
from snapens.schedules import make_schedule

layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
needs_tensorflow = pytest.mark.skipif(not on_tensorflow, reason="needs TensorFlow")
both_entry_points = pytest.mark.parametrize("entry_point", ["fit", "callback"])
Y = np.arange(96) % 3
X = np.random.default_rng(0).normal(2 * np.eye(3)[Y], 0.8).astype("float32")


@pytest.fixture(autouse=True)
def _reset_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


def build_model(*stack, shape=(3,), dtype=None, optimizer=None, loss="sparse_categorical_crossentropy", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *(stack or [layers.Dense(3, "softmax")])])
    model.compile(optimizer or optimizers.Adam(0.05), loss, **options)
    return model


def train_ensemble(entry_point, model, x=X, y=Y, directory="run", epochs=4, cycles=2, batch_size=32, **options):
    if entry_point == "fit":
        return snapens.fit(
            model, x, y, folder=directory, epochs=epochs, cycles=cycles, batch_size=batch_size, **options
        )
    model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[snapens.Snapshots(directory, cycles, **options)])
    return snapens.load_ensemble(directory)


def predict_live(model, x=X):
    return model.predict(x, verbose=0)


def predict_exported(ensemble, x=X, **options):
    return predict_live(keras.saving.load_model(ensemble.export("export.keras", **options)), x)


def make_interrupter(epoch):
    def raise_interrupt(index, logs):
        if index == epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_begin=raise_interrupt)


def draw_model(rng):
    """Return a model from a pool of layers, losses and optimizers, its targets, and its outputs' link function."""
    normalization = layers.Normalization()
    normalization.adapt(3 * X + 1)
    discretization = layers.Discretization([-1.0, 0.0, 1.0])
    pool = [
        lambda: [normalization],
        lambda: [layers.Dense(6), layers.BatchNormalization(), layers.PReLU()],
        lambda: [layers.Dense(6, trainable=False), layers.Dropout(0.3)],
        lambda: [keras.Sequential([layers.Dense(4, "relu"), layers.LayerNormalization(), layers.GaussianNoise(0.1)])],
        lambda: [layers.RepeatVector(2), layers.GRU(4)],
        lambda: [layers.RepeatVector(4), layers.Conv1D(3, 2), layers.GlobalMaxPooling1D()],
        lambda: [discretization, layers.Embedding(4, 3, mask_zero=True), layers.SimpleRNN(3)],
    ]
    stack = [layer for index in sorted(rng.choice(len(pool), 3, replace=False)) for layer in pool[index]()]
    one_hot, binary = np.eye(3, dtype="f")[Y], (Y == 1).astype("f")
    head, loss, y, link = [
        (layers.Dense(3), losses.SparseCategoricalCrossentropy(from_logits=True), Y, lambda out: softmax(out, 1)),
        (layers.Dense(3, "softmax"), losses.CategoricalFocalCrossentropy(), one_hot, np.asarray),
        (
            layers.Dense(1),
            losses.BinaryCrossentropy(from_logits=True),
            binary,
            lambda out: expit(np.hstack([-out, out])),
        ),
        (layers.Dense(3), losses.BinaryCrossentropy(from_logits=True), (X > 0).astype("f"), expit),
        (layers.Dense(3, "sigmoid"), "binary_crossentropy", (X > 0).astype("f"), np.asarray),
        (layers.Dense(2), losses.Huber(), X[:, :2], np.asarray),
    ][rng.integers(6)]
    optimizer = [
        optimizers.SGD(0.05, momentum=0.9),
        optimizers.AdamW(0.01, use_ema=True, ema_momentum=0.8),
        optimizers.RMSprop(0.01, gradient_accumulation_steps=2),
        optimizers.Lion(0.01, clipnorm=1),
    ][rng.integers(4)]
    return build_model(*stack, head, optimizer=optimizer, loss=loss), y, link


def test_last_snapshot_matches_random_models_in_fresh_process_and_export():
    expected = []
    for seed in range(8 if on_tensorflow else 4):
        model, y, link = draw_model(np.random.default_rng(seed))
        ensemble = train_ensemble(["fit", "callback"][seed % 2], model, y=y, directory=f"run{seed}", epochs=2)
        expected.append(link(predict_live(model)))
        assert_allclose(predict_exported(ensemble, last=1), expected[-1], atol=1e-4)
    np.save("x.npy", X)
    script = (
        "import numpy, snapens; x = numpy.load('x.npy');"
        f"numpy.savez('out', *(snapens.load_ensemble(f'run{{i}}').member_probs(x)[:, -1] for i in "
        f"range({len(expected)})))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    for actual, outputs in zip(np.load("out.npz").values(), expected, strict=True):
        assert_allclose(actual, outputs, atol=1e-4)


@pytest.mark.parametrize("has_schedule", [True, False])
def test_callback_applies_each_learning_rate_and_snapshots_exact_steps(has_schedule):
    """The one weight has a gradient of 1, so each step lowers it by that step's learning rate."""
    schedule = make_schedule("snapshot", 16, 5, 0.1)
    optimizer = optimizers.SGD(snapens.CyclicCosine(16, 5, 0.1) if has_schedule else 7.0)
    model = build_model(
        layers.Dense(1, use_bias=False, kernel_initializer="zeros"),
        shape=(1,),
        optimizer=optimizer,
        loss=lambda _, out: out,
    )
    run = train_ensemble(
        "callback",
        model,
        np.ones((8, 1)),
        np.ones(8),
        epochs=2,
        cycles=5,
        batch_size=1,
        alpha0=0.1,
        outputs="regression",
    ).run
    kept = [run.read_snapshot(index)[0].item() for index in range(5)]
    assert_allclose(kept, -schedule.rates.cumsum()[[2, 5, 8, 11, 15]], atol=4e-7)
    assert_allclose(run.history[["first_rate", "last_rate"]], schedule.rates[[[0, 7], [8, 15]]], rtol=1e-6)


@needs_tensorflow
@both_entry_points
def test_float64_learning_rate_is_scheduled_and_restored(entry_point):
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    model, learning_rates = build_model(optimizer=optimizers.SGD(0.1)), []
    snapshots = snapens.Snapshots("run", 2)
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: learning_rates.append(float(model.optimizer.learning_rate.numpy()))
    )
    if entry_point == "fit":
        snapens.fit(model, X, Y, folder="run", epochs=4, cycles=2, batch_size=len(X), callbacks=[recorder])
    else:
        model.fit(X, Y, len(X), 4, verbose=0, callbacks=[snapshots, recorder])
    assert learning_rates == pytest.approx([0.1, 0.05, 0.1, 0.05])
    assert model.optimizer.learning_rate.numpy() == 0.1


def test_fit_alternates_with_keras_fit_on_flat_binary_labels():
    model, y = build_model(layers.Dense(1, "sigmoid"), loss="binary_crossentropy"), (Y == 1).astype("f")
    options = {"validation_data": (X, y), "verbose": 0}
    model.fit(X, y, **options)
    ensemble = train_ensemble("fit", model, y=y, **options)
    assert model.evaluate(X, y, verbose=0) == pytest.approx(ensemble.history["val_loss"].iloc[-1], rel=1e-5)
    assert model.fit(X, y, **options).history["val_loss"][0] < ensemble.history["val_loss"].iloc[-1]


def test_sparse_inputs_give_same_run_as_dense():
    dense = train_ensemble("fit", build_model(), directory="dense")
    sparse = train_ensemble("fit", build_model(), csr_matrix(X), directory="sparse", batch_size=None)
    assert_allclose(sparse.predict_proba(csr_matrix(X)), dense.predict_proba(X), atol=1e-6)
    with pytest.raises(snapens.SnapensError, match="sparse inputs"):
        dense.predict(csr_matrix((10**6, 10**7)))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_targets_may_be_keyed_by_output_name(is_streamed):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {"kind": layers.Dense(3, "softmax")(inputs)})
    model.compile(optimizers.Adam(0.2), {"kind": "sparse_categorical_crossentropy"})
    batch = (X, {"kind": Y})
    data = {"x": iter([batch] * 12), "y": None, "steps_per_epoch": 3} if is_streamed else {"y": batch[1]}
    ensemble = train_ensemble("fit", model, **data, validation_data=batch)
    error = 100 * (ensemble.predict(X) != Y).mean()
    assert error < 15
    assert ensemble.evaluate(*batch).loc["ensemble", "error"] == pytest.approx(error)
    assert ensemble.evaluate(iter([batch])).loc["ensemble", "error"] == pytest.approx(error)


@pytest.mark.parametrize("width", [1, 3])
def test_soft_labels_reach_loss_unchanged(width):
    hard_labels = Y if width == 3 else (Y == 1).astype(int)
    soft_labels = 0.7 * (np.eye(3)[Y] if width == 3 else hard_labels) + 0.1
    activation, loss = ("softmax", "categorical_crossentropy") if width == 3 else ("sigmoid", "binary_crossentropy")
    model = build_model(layers.Dense(width, activation), loss=loss)
    expected_loss = model.evaluate(X, soft_labels, verbose=0)
    options = {"batch_size": len(X), "validation_data": (X, soft_labels)}
    ensemble = train_ensemble("fit", model, y=soft_labels, **options)
    assert ensemble.history["loss"][0] == pytest.approx(expected_loss, rel=1e-5)
    pd.testing.assert_frame_equal(ensemble.evaluate(X, soft_labels), ensemble.evaluate(X, hard_labels))
    with pytest.raises(snapens.SnapensError, match="holds another run"):
        train_ensemble("fit", model, y=0.9 * soft_labels, **options)


def test_fractional_targets_of_several_sigmoids_need_outputs():
    targets = expit(X)
    model = build_model(layers.Dense(3, "sigmoid"), loss="binary_crossentropy")
    with pytest.raises(snapens.SnapensError, match="outputs="):
        train_ensemble("fit", model, y=targets)
    autoencoder = train_ensemble("fit", model, y=targets, outputs="regression")
    assert_allclose(autoencoder.last(1).predict(X), predict_live(model), atol=1e-6)
    tagger = train_ensemble("fit", model, y=targets, outputs="sigmoid", directory="tagger")
    expected_error = 100 * (tagger.predict(X) != (X > 0)).mean()
    assert tagger.evaluate(X, targets).loc["ensemble", "error"] == pytest.approx(expected_error)


def test_last_snapshot_holds_ema_weights():
    reference = build_model(
        optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(0.5, 8), use_ema=True, ema_momentum=0.9)
    )
    reference.fit(X, Y, len(X), 8, verbose=0)
    model = build_model(optimizer=optimizers.SGD(0.5, use_ema=True, ema_momentum=0.9))
    ensemble = train_ensemble("fit", model, epochs=8, cycles=1, batch_size=len(X))
    assert_allclose(ensemble.predict_proba(X), predict_live(reference), atol=1e-4)


def test_cyclic_cosine_counts_accumulated_updates():
    model = build_model(optimizer=optimizers.SGD(snapens.CyclicCosine(2, 2, 0.1), gradient_accumulation_steps=3))
    ensemble = train_ensemble("callback", model, epochs=2)
    reference = build_model(optimizer=optimizers.SGD(0.1))  # each cycle is one update on all examples, at alpha0
    reference.fit(X, Y, len(X), 2, verbose=0)
    assert_allclose(ensemble.member_probs(X)[:, 1], predict_live(reference), atol=1e-5)


def test_cyclic_cosine_tolerates_skipped_float16_steps():
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(snapens.CyclicCosine(24, 2, 0.1)), initial_scale=2.0**19)
    model = build_model(layers.Dense(3), layers.Softmax(dtype="float32"), optimizer=optimizer)
    members = train_ensemble("callback", model, epochs=8).member_probs(X)
    assert int(optimizer.inner_optimizer.iterations) < 24 and members.shape[1] == 2
    assert_allclose(members[:, 1], predict_live(model), atol=5e-3)


@pytest.mark.parametrize("difference", ["frozen weights", "loss", "optimizer", "class or sample weights"])
def test_fit_rejects_other_model_and_keeps_its_weights(difference):
    def build_variant(index):
        keras.config.set_dtype_policy("mixed_float16" if difference == "optimizer" else "float32")
        optimizer = (optimizers.AdamW if index and difference == "optimizer" else optimizers.SGD)(0.05)
        loss = losses.CategoricalFocalCrossentropy(alpha=[1, 1, 1 + index * (difference == "loss")])
        model = build_model(
            layers.Dense(8, trainable=False), layers.Dense(3, "softmax"), optimizer=optimizer, loss=loss
        )
        model.layers[0].set_weights([np.eye(3, 8, index * (difference == "frozen weights")), np.zeros(8)])
        return model, {0: 1 + index * (difference == "class or sample weights")}

    first, class_weight = build_variant(0)
    train_ensemble("fit", first, epochs=1, class_weight=class_weight)
    second, class_weight = build_variant(1)
    initial = second.get_weights()[-1]
    with pytest.raises(SnapensError, match=f"differs in its .*{difference}"):
        train_ensemble("fit", second, epochs=1, class_weight=class_weight)
    assert_array_equal(second.get_weights()[-1], initial)


def test_model_that_loads_differently_is_rejected_before_training():
    class Scale(layers.Layer):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

        def call(self, x):
            return self.factor * x

        def get_config(self):
            return {"name": self.name}

    model = build_model(Scale(5.0), layers.Dense(3, "softmax"))
    with pytest.raises(SnapensError, match="other outputs"):
        train_ensemble("callback", model, custom_objects={"Scale": Scale})
    assert int(model.optimizer.iterations) == 0 and not Path("run").exists()


def test_labels_match_classes_by_name():
    names = np.array(["10", "2", "3"])
    validation_data = (X[Y != 0], pd.get_dummies(names[Y[Y != 0]]))
    ensemble = train_ensemble(
        "fit", build_model(), y=pd.get_dummies(names[Y]), validation_data=validation_data, epochs=12
    )
    assert_array_equal(ensemble.run.labels("holdout"), Y[Y != 0])
    expected = 100 * (ensemble.predict(X) != names[Y]).mean()
    assert ensemble.evaluate(X, names[Y].astype(int)).loc["ensemble", "error"] == pytest.approx(expected)
    assert expected < 20


def test_class_weight_and_sample_weight_match_model_fit():
    sample_weight, names = np.linspace(0, 2, len(X)), np.array(["a", "b", "c"])
    reference = build_model(optimizer=optimizers.SGD(0.5))
    reference.fit(X[:72], Y[:72], 72, sample_weight=(sample_weight * np.where(Y == 2, 5, 1))[:72], verbose=0)
    options = {"class_weight": {"c": 5}, "sample_weight": sample_weight, "validation_split": 0.25}
    ensemble = train_ensemble(
        "fit", build_model(optimizer=optimizers.SGD(0.5)), y=names[Y], epochs=1, cycles=1, batch_size=72, **options
    )
    assert_allclose(ensemble.member_probs(X)[:, 0], predict_live(reference), atol=1e-5)
    assert_array_equal(ensemble.run.labels("holdout"), Y[72:])


def test_unshuffled_fit_matches_callback():
    ensemble, reference = train_ensemble("fit", build_model(), shuffle=False), build_model()
    reference.fit(X, Y, epochs=4, shuffle=False, verbose=0, callbacks=[snapens.Snapshots("reference", 2)])
    assert_allclose(ensemble.member_probs(X)[:, -1], predict_live(reference), atol=1e-6)


class BatchSequence(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[32 * index : 32 * index + 32], Y[32 * index : 32 * index + 32]


def make_stream(kind, repeats=1):
    if kind == "PyDataset":
        return BatchSequence()
    batches = [BatchSequence()[index] for index in range(3)]
    if kind == "generator":
        return (batch for batch in batches * repeats)
    dataset = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(32)
    return dataset.filter(lambda *_: True) if kind == "tf.data of unknown length" else dataset


@pytest.mark.parametrize("kind", ["PyDataset", "generator", "tf.data", "tf.data of unknown length"])
def test_fit_and_predict_take_streams(kind):
    model, steps = build_model(), {"steps_per_epoch": 3} if kind == "generator" else {}
    ensemble = train_ensemble("fit", model, make_stream(kind, 9), None, validation_data=make_stream(kind), **steps)
    assert (int(model.optimizer.iterations), ensemble.space) == (12, "log")
    assert_allclose(ensemble.member_probs(make_stream(kind))[:, -1], predict_live(model), atol=1e-5)
    pd.testing.assert_frame_equal(ensemble.evaluate(make_stream(kind)), ensemble.evaluate(X, Y), atol=1e-5)
    assert ensemble.history["val_loss"].iloc[-1] == pytest.approx(ensemble.evaluate(X, Y)["log_loss"].iloc[1], abs=1e-4)


def test_finished_stream_run_is_not_returned_for_other_data():
    expected = train_ensemble("fit", build_model(), BatchSequence(), None).predict_proba(X)
    assert_array_equal(train_ensemble("fit", build_model(), BatchSequence(), None).predict_proba(X), expected)
    with pytest.raises(SnapensError, match="may be other data"):
        train_ensemble("fit", build_model(), iter([(X[:32] + 1, Y[:32])]), None, steps_per_epoch=3)


@pytest.mark.parametrize("structure", [dict, list])
def test_several_inputs_are_matched_by_name(structure):
    inputs = {"size": keras.Input((1,), name="size"), "age": keras.Input((1,), name="age")}
    outputs = layers.Dense(3, "softmax")(layers.Concatenate()(list(inputs.values())))
    model = keras.Model(inputs if structure is dict else list(inputs.values()), [outputs])
    table = pd.DataFrame({"age": X[:, 1], "note": "x", "size": X[:, 0]})
    ensemble, arrays = train_ensemble("fit", model, table), {"size": X[:, :1], "age": X[:, 1:2]}
    assert_allclose(ensemble.member_probs(table)[:, -1], predict_live(model, arrays), atol=1e-5)
    assert_allclose(predict_exported(ensemble, arrays), ensemble.predict_proba(arrays), atol=1e-5)
    assert_array_equal(ensemble.predict(table, early_exit=True), ensemble.predict(arrays))


@needs_tensorflow
@both_entry_points
def test_vocabularies_survive(entry_point):
    texts = np.array(["red apple", "green pear", "a yellow lemon"], object)[Y]
    vectorization, lookup = layers.TextVectorization(output_sequence_length=3), layers.IntegerLookup()
    vectorization.adapt(texts)
    lookup.adapt(1001 * Y)
    for name, layer, x, shape, dtype in (
        ("text", vectorization, texts, (), "string"),
        ("ids", lookup, 1001 * Y[:, None], (1,), "int64"),
    ):
        head = [layers.Embedding(12, 4, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")]
        model = build_model(layer, *head, shape=shape, dtype=dtype)
        ensemble = train_ensemble(entry_point, model, x, directory=name, validation_data=(x, Y))
        assert_allclose(ensemble.member_probs(x.tolist())[:, -1], predict_live(model, x), atol=1e-5)
        assert_allclose(predict_exported(ensemble, x), ensemble.predict_proba(x), atol=1e-5)
        assert_array_equal(ensemble.predict(x, early_exit=True), Y)


@needs_tensorflow
def test_export_of_tf_idf_model_matches_predict_proba():
    texts = pd.Series(["red apple", "green pear", "a yellow lemon"])[Y]
    vectorization = layers.TextVectorization(output_mode="tf_idf")
    vectorization.adapt(texts.to_numpy())
    ensemble = train_ensemble(
        "fit", build_model(vectorization, layers.Dense(3, "softmax"), shape=(1,), dtype="string"), texts
    )
    column = keras.ops.convert_to_tensor(texts.to_numpy()[:, None], "string")
    assert_allclose(predict_exported(ensemble, column), ensemble.predict_proba(texts), atol=1e-5)


@both_entry_points
def test_regression_predicts_mean_and_std_of_members(entry_point):
    model, y, outputs = build_model(layers.Dense(1), loss="mse", metrics=["mape"]), X @ np.float32([3, -2, 5]), []
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: outputs.append(np.asarray(model(X))))
    if entry_point == "fit":
        snapens.fit(model, X, y, folder="run", epochs=2, cycles=2, callbacks=[recorder], validation_split=0.2)
    else:
        model.fit(X, y, epochs=2, verbose=0, callbacks=[snapens.Snapshots("run", 2), recorder])
    ensemble, mean = snapens.load_ensemble("run"), np.mean(outputs, axis=0)
    assert_allclose(ensemble.predict(X), mean, atol=1e-5)
    assert_allclose(ensemble.predict_uncertainty(X)["std"], np.std(outputs, axis=0).ravel(), atol=1e-5)
    expected = [np.sqrt(np.mean((mean.ravel() - y) ** 2)), 100 * np.abs(mean.ravel() / y - 1).mean()]
    assert ensemble.evaluate(X, y).loc["ensemble", ["rmse", "mape"]].tolist() == pytest.approx(expected, rel=1e-4)
    with pytest.raises(SnapensError, match="task is regression"):
        ensemble.predict_proba(X)


def test_multilabel_weights_are_fitted_and_exported():
    y = pd.DataFrame(X > 0.5, columns=["a", "b", "c"])
    model = build_model(layers.Dense(3), loss=losses.BinaryCrossentropy(from_logits=True))
    ensemble = train_ensemble("fit", model, y=y, validation_data=(X, y[["c", "a", "b"]]), epochs=10)
    members = ensemble.member_probs(X)
    expected = expit(np.einsum("m,nml->nl", ensemble.member_weights, np.log(members / (1 - members))))
    assert_allclose([ensemble.predict_proba(X), predict_exported(ensemble)], [expected] * 2, atol=1e-4)
    assert ensemble.evaluate(X, y[["b", "c", "a"]]).loc["ensemble", "error"] == pytest.approx(
        100 * (ensemble.predict(X) != y).to_numpy().mean()
    )


def test_own_metrics_and_uncertainty_match_scipy():
    y, metrics = (Y == 1).astype(int), [keras.metrics.AUC(name="auc", from_logits=True, num_thresholds=5000)]
    model = build_model(layers.Dense(1), loss=losses.BinaryCrossentropy(from_logits=True), metrics=metrics)
    ensemble = train_ensemble("fit", model, y=y, cycles=4, validation_data=(X, y))
    members, probs, table = ensemble.member_probs(X), ensemble.predict_proba(X), ensemble.evaluate(X, y)
    assert_allclose(table["auc"], [roc_auc_score(y, one[:, 1]) for one in (*members.swapaxes(0, 1), probs)], atol=2e-3)
    assert ensemble.history["val_auc"].iloc[-1] == pytest.approx(table["auc"].iloc[-2], abs=1e-4)
    information = entropy(members.mean(1), axis=1) - entropy(members, axis=2).mean(1)
    disagreement = (members.argmax(2) != probs.argmax(1)[:, None]).mean(1)
    expected = [probs.argmax(1), probs.max(1), entropy(probs, axis=1), information, disagreement]
    assert_allclose(ensemble.predict_uncertainty(X).T, expected, atol=1e-5)


def test_fit_weights_and_threshold_are_stored():
    ensemble = train_ensemble("callback", build_model(), cycles=4)
    expected = snapens.ensembler().fit(ensemble.member_probs(X), Y).predict_proba(ensemble.member_probs(X))
    threshold = ensemble.fit_weights(X, Y).calibrate_early_exit(X)
    loaded = snapens.load_ensemble("run")
    assert_allclose(loaded.predict_proba(X), expected, atol=1e-5)
    assert (loaded.threshold, loaded.last(2).space) == (threshold, "log")
    assert_array_equal(loaded.predict(X, early_exit=True), expected.argmax(1))
    assert not np.allclose(loaded.predict_proba(X, early_exit=True), expected, atol=1e-3)


@both_entry_points
def test_interrupted_run_resumes_to_same_snapshots(entry_point, monkeypatch):
    """With one batch per epoch, the callback's lost order of examples does not matter."""
    monkeypatch.setattr("snapens.training.checkpoints.CHECKPOINT_INTERVAL_SECONDS", 0)

    def run_training(directory, *callbacks):
        keras.utils.set_random_seed(0)
        model = build_model(layers.Dense(8, trainable=False), layers.Dropout(0.3), layers.Dense(3, "softmax"))
        if entry_point == "fit":
            return train_ensemble("fit", model, directory=directory, epochs=6, cycles=3, callbacks=callbacks), model
        snapshots = snapens.Snapshots(directory, 3, resume=True, validation_data=(X, Y))
        model.fit(X, Y, len(X), 6, shuffle=False, verbose=0, callbacks=[*callbacks, snapshots])
        return snapens.load_ensemble(directory), model

    expected, _ = run_training("reference")
    with pytest.raises(KeyboardInterrupt):
        run_training("resumed", make_interrupter(3))
    epochs = []
    for _ in range(2):  # the second call finds it finished
        ensemble, model = run_training(
            "resumed", keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epochs.append(epoch))
        )
        assert_array_equal(ensemble.predict_proba(X), expected.predict_proba(X))
        assert_allclose(predict_live(model), expected.member_probs(X)[:, -1], atol=1e-6)
    assert (epochs, ensemble.history["epoch"].tolist()) == ([3, 4, 5], [1, 2, 3, 4, 5, 6])
    assert not ensemble.run.has_file("checkpoints")


def test_callback_after_interrupt_starts_at_compiled_learning_rate():
    model = build_model(optimizer=optimizers.SGD(0.1))
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, epochs=6, verbose=0, callbacks=[snapens.Snapshots("first", 2), make_interrupter(2)])
    assert (
        train_ensemble("callback", model).history["first_rate"][0]
        == pytest.approx(0.1)
        == float(model.optimizer.learning_rate)
    )


def test_second_stage_spreads_cycles_over_its_own_epochs():
    model = build_model()
    model.fit(X, Y, epochs=3, verbose=0)
    model.fit(X, Y, initial_epoch=3, epochs=7, verbose=0, callbacks=[snapens.Snapshots("run", 2)])
    ensemble = snapens.load_ensemble("run")
    assert ensemble.history[["epoch", "first_rate"]].to_numpy() == pytest.approx(
        np.array([[4, 0.05], [5, 0.025], [6, 0.05], [7, 0.025]])
    )
    assert_allclose(ensemble.member_probs(X)[:, 1], predict_live(model), atol=1e-6)


def test_early_stop_in_first_cycle_keeps_the_model():
    model = build_model()
    model.fit(
        X, Y, epochs=20, verbose=0, callbacks=[snapens.Snapshots("run", 2), keras.callbacks.EarlyStopping("loss", 1e9)]
    )
    assert_allclose(snapens.load_ensemble("run").predict_proba(X), predict_live(model), atol=1e-6)


def test_frozen_layers_are_stored_and_run_once():
    backbone = keras.Sequential(
        [keras.Input((3,)), layers.Dense(300), layers.BatchNormalization(), layers.Dense(300), layers.Dense(4)]
    )
    for layer in backbone.layers[:-1]:
        layer.trainable = False
    model = build_model(backbone, layers.Dense(3, "softmax"))
    ensemble = train_ensemble("fit", model, cycles=4, alpha0=0.003)
    exported = keras.saving.load_model(ensemble.export("export.keras"))
    assert exported.count_params() == model.count_params() + 3 * (1204 + 15)
    assert (
        sum(getattr(operation, "units", 0) == 300 and len(operation._inbound_nodes) for operation in exported.layers)
        == 2
    )
    assert [sum(array.size for array in member.values()) for member in ensemble.members.values()] == [1219] * 4
    assert_allclose(ensemble.member_probs(X)[:, -1], predict_live(model), atol=1e-5)
    assert_allclose(predict_live(exported), ensemble.predict_proba(X), atol=1e-5)
    assert_array_equal(ensemble.predict(X, early_exit=True), ensemble.predict(X))


def test_average_weights_matches_numpy():
    ensemble = train_ensemble(
        "fit", build_model(layers.Dense(4), layers.BatchNormalization(), layers.Dense(3, "softmax")), cycles=3
    )
    kernel, bias, scale, offset, _, _, head, head_bias = (
        np.mean([ensemble.run.read_snapshot(member)[index] for member in (1, 2)], axis=0) for index in range(8)
    )
    hidden = X @ kernel + bias
    expected = softmax(
        ((hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-3) * scale + offset) @ head + head_bias, 1
    )
    averaged = ensemble.average_weights(X, last=2)
    assert_allclose(ensemble.average_weights(np.tile(X, (5, 1)), last=2).predict_proba(X), expected, atol=0.02)
    assert_allclose([averaged.predict_proba(X), predict_exported(averaged)], [expected] * 2, atol=1e-4)


@pytest.fixture
def image_ensemble():
    images = np.random.default_rng(0).uniform(0, 255, (96, 6, 6, 3)).astype("float32")
    augmentation = keras.Sequential([layers.RandomFlip(), layers.RandomBrightness(0.3)])
    stack = [
        augmentation,
        layers.RandomRotation(0.1),
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 2),
        layers.BatchNormalization(),
    ]
    model = build_model(*stack, layers.Flatten(), layers.Dropout(0.5), layers.Dense(3, "softmax"), shape=(6, 6, 3))
    ensemble = train_ensemble(
        "callback", model, images, epochs=2, classes=["ant", "bee", "café"], validation_data=(images, Y)
    )
    assert_allclose(ensemble.member_probs(images)[:, -1], predict_live(model, images), atol=1e-5)
    return ensemble, images


@needs_tensorflow
def test_exports_match_predict_proba_and_carry_class_names(image_ensemble, run_command):
    import onnxruntime
    import tensorflow as tf

    ensemble, images = image_ensemble
    expected = ensemble.predict_proba(images)
    session = onnxruntime.InferenceSession(ensemble.export("model.onnx"))
    assert_allclose(session.run(None, {session.get_inputs()[0].name: images})[0], expected, atol=1e-4)
    saved_model = tf.saved_model.load(ensemble.export("saved"))
    assert_allclose(saved_model.serve(images), expected, atol=1e-5)
    both = [keras.saving.load_model(ensemble.export("model.keras", last=last)) for last in (2, 1)]
    inputs = keras.Input((6, 6, 3))
    keras.Model(inputs, [model(inputs) for model in both]).save("both.keras")
    assert_allclose(keras.saving.load_model("both.keras")(images)[0], expected, atol=1e-5)
    texts = [
        session.get_modelmeta().custom_metadata_map["class_names"],
        zipfile.ZipFile("model.keras").read("class_names.json"),
    ]
    assert (
        list(map(json.loads, [*texts, Path("saved/assets.extra/class_names.json").read_bytes()]))
        == [["ant", "bee", "café"]] * 3
    )
    with pytest.raises(SnapensError, match="not a SavedModel"):
        ensemble.export("run")
    keras.utils.save_img("image.png", images[0].round(), scale=False)
    for flags in ([], ["--early-exit"]):
        output = run_command("predict", "run", "image.png", *flags)[1]
        probs = ensemble.predict_proba(images[:1].round(), early_exit=bool(flags))[0]
        assert list(map(float, output.strip().split(",")[-3:])) == pytest.approx(probs, abs=1e-5)
