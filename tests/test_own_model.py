import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import make_tiny_arrays
from PIL import Image

import snapens
from snapens import SnapensError
from snapens.backend import keras
from snapens.runs import Run, RunWriter

layers = keras.layers
_rng = np.random.default_rng(0)
Y = np.arange(120) % 3
X = (4 * np.eye(4)[Y] + _rng.normal(size=(120, 4))).astype(np.float32)
NAMES = np.array(["=cat", "dog", "eel"])


class Doubled(layers.Layer):
    def call(self, x):
        return 2 * x


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(3)

    def call(self, x):
        return self.dense(x)


def build_network(*last, loss=None, optimizer=None, **options):
    keras.utils.set_random_seed(0)
    last = [
        type(layer)(**layer.get_config()) if isinstance(layer, layers.Dense) else layer for layer in last
    ]  # reseeded
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(16, "relu"), layers.Dropout(0.2), *(last or [layers.Dense(3)])]
    )
    if loss:
        model.compile(optimizer or keras.optimizers.Adam(0.05), loss, **options)
    return model


def build_compiled_network(**options):
    return build_network(layers.Dense(3, "softmax"), loss="sparse_categorical_crossentropy", **options)


def fit_ensemble(model, y=Y, x=X, **options):
    return snapens.fit(model, x, y, **{"epochs": 6, "cycles": 3, "batch_size": 16, "folder": "run", **options})


@pytest.mark.parametrize(
    ("make", "y", "expected"),
    [
        (build_network, NAMES[Y], NAMES[Y]),
        (build_compiled_network, np.eye(3)[Y], Y),
        (lambda: build_network(layers.Dense(3), layers.Softmax(), loss="categorical_crossentropy"), 10 - Y, 10 - Y),
        (lambda: build_network(layers.Dense(1, "sigmoid")), pd.Series(NAMES[Y % 2]), NAMES[Y % 2]),
        (
            lambda: build_network(layers.Dense(1), loss=keras.losses.BinaryCrossentropy(from_logits=True)),
            Y == 1,
            Y == 1,
        ),
    ],
    ids=["logits and text", "softmax and one-hot", "one-hot loss", "sigmoid", "one logit"],
)
def test_fit_trains_predicts_and_exports_classifier(make, y, expected):
    ensemble = fit_ensemble(make(), y[:90], pd.DataFrame(X[:90]), validation_data=(X[90:], y[90:]))
    assert ensemble.classes.tolist() == sorted(set(expected.tolist()))
    assert ensemble.space == "log"
    incorrect = (ensemble.predict(X) != expected).mean()
    assert incorrect < 0.1
    table = ensemble.evaluate(X, y)
    assert table.index.tolist() == ["snapshot 1", "snapshot 2", "snapshot 3", "ensemble"]
    assert table.loc["ensemble", "error"] == pytest.approx(100 * incorrect)
    served = keras.saving.load_model(ensemble.export("all.keras"))
    np.testing.assert_allclose(served(X), ensemble.predict_proba(X), atol=1e-5)


def test_predict_matches_columns_by_name():
    table = pd.DataFrame(X, columns=list("abcd"))
    ensemble = fit_ensemble(build_network(), x=table)
    np.testing.assert_array_equal(ensemble.predict_proba(table[list("dcba")].assign(id="x")), ensemble.predict_proba(X))
    with pytest.raises(SnapensError, match="trained on: b"):
        ensemble.predict(table.rename(columns={"b": "e"}))


def test_fit_averages_without_validation_data():
    model = build_compiled_network()
    ensemble = fit_ensemble(model)
    members = ensemble.member_probs(X)
    np.testing.assert_allclose(ensemble.predict_proba(X), members.mean(1), atol=1e-6)
    np.testing.assert_allclose(model(X), members[:, -1], atol=1e-6)
    assert ensemble.run.history["first_rate"][0] == pytest.approx(0.05) == float(model.optimizer.learning_rate)
    assert int(model.optimizer.iterations) == 6 * 7
    served = keras.saving.load_model(ensemble.export("two.keras", last=2))
    np.testing.assert_allclose(served(X), members[:, 1:].mean(1), atol=1e-5)
    assert served.count_params() == 2 * model.count_params()


def test_export_loads_without_snapens(stored_run):
    x = make_tiny_arrays()["x_test"]
    ensemble = snapens.load_ensemble(stored_run.folder)
    ensemble.export("served.keras")
    np.save("x.npy", x)
    script = (
        "import sys, keras, numpy; x = numpy.load('x.npy'); served = keras.saving.load_model('served.keras')(x);"
        "assert 'snapens' not in sys.modules; import snapens;"
        "numpy.save('found.npy', [served, snapens.load_ensemble('study/run').predict_proba(x)])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_allclose(np.load("found.npy"), [ensemble.predict_proba(x)] * 2, atol=1e-5)


def test_fit_resumes_exactly(monkeypatch):
    expected = fit_ensemble(build_compiled_network(), folder="reference").member_probs(X)
    write = RunWriter.write_snapshot

    def interrupt_second_snapshot(run, index, weights):
        if index == 1:
            raise KeyboardInterrupt
        write(run, index, weights)

    model = build_compiled_network()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunWriter, "write_snapshot", interrupt_second_snapshot)
        fit_ensemble(model)
    np.testing.assert_array_equal(fit_ensemble(build_compiled_network()).member_probs(X), expected)
    np.testing.assert_array_equal(fit_ensemble(model).member_probs(X), expected)


def test_fit_rejects_directory_of_other_run():
    fit_ensemble(build_compiled_network())
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    others = {
        r"epochs \(6, not 7\)": lambda: fit_ensemble(build_compiled_network(), epochs=7),
        "data": lambda: fit_ensemble(build_compiled_network(), x=X + 1),
        "network": lambda: fit_ensemble(build_network(), alpha0=0.05),
        "optimizer": lambda: fit_ensemble(build_compiled_network(optimizer=keras.optimizers.RMSprop(0.05))),
    }
    for difference, call in others.items():
        with pytest.raises(SnapensError, match=f"another run, which differs in its {difference}"):
            call()
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}


@pytest.mark.parametrize("name", ["history.csv", "params.yaml", "rates.csv"])
def test_fit_keeps_user_files(name):
    Path(name).write_text("mine")
    with pytest.raises(SnapensError, match="not a run's"):
        fit_ensemble(build_network(), folder=".")
    assert Path(name).read_text() == "mine"


def test_fit_supports_custom_and_subclassed_models():
    with pytest.raises(SnapensError, match="custom_objects"):
        fit_ensemble(build_network(Doubled(), layers.Dense(3)))
    assert not Run(Path("run")).is_started
    ensemble = fit_ensemble(build_network(Doubled(), layers.Dense(3)), custom_objects={"Doubled": Doubled})
    loaded = snapens.load_ensemble("run", {"Doubled": Doubled})
    np.testing.assert_array_equal(loaded.predict_proba(X), ensemble.predict_proba(X))
    custom = {"Subclassed": Subclassed}
    ensemble = fit_ensemble(Subclassed(), folder="sub", custom_objects=custom, outputs="logits")
    assert (ensemble.predict(X) == Y).mean() > 0.9
    served = keras.saving.load_model(ensemble.export("sub.keras"), custom)
    np.testing.assert_allclose(served(X), ensemble.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_ensemble(Subclassed()), "Pass outputs="),
        (lambda: fit_ensemble(build_network(), outputs="softmax"), "last layer gives logits"),
        (lambda: fit_ensemble(build_network(layers.Dense(3, "sigmoid"))), "no class probabilities"),
        (lambda: fit_ensemble(build_network(loss="sparse_categorical_crossentropy")), "from_logits=True"),
        (lambda: fit_ensemble(build_network(layers.Dense(5))), "5 outputs, but there are 3 classes"),
        (lambda: fit_ensemble(build_network(layers.Lambda(lambda x: x), layers.Dense(3))), "lambda"),
        (lambda: fit_ensemble(build_network(), x=X[:, :3]), "but the model takes"),
        (lambda: fit_ensemble(build_network(), x=tf.data.Dataset.from_tensor_slices(X)), "belong in its batches"),
        (lambda: fit_ensemble(build_network(), validation_data=(X, Y + 1)), "hold 3"),
        (lambda: fit_ensemble(build_network(), cycles=50), "1 to 42"),
        (lambda: fit_ensemble(build_compiled_network(steps_per_execution=4)), "steps_per_execution=1"),
        (
            lambda: fit_ensemble(
                build_compiled_network(optimizer=keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 42)))
            ),
            "plain learning rate",
        ),
    ],
    ids=range(12),
)
def test_fit_rejects_invalid_input_before_training(call, message):
    with pytest.raises(SnapensError, match=message):
        call()
    assert not Run(Path("run")).is_started


def fit_with_callbacks(model, *callbacks, **options):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32)
    return model.fit(data, **{"epochs": 6, "verbose": 0, "shuffle": False, "callbacks": list(callbacks), **options})


def test_callback_matches_schedule():
    fit_with_callbacks(build_compiled_network(), snapens.Snapshots("callback", cycles=4, classes=NAMES))
    model = build_compiled_network(optimizer=keras.optimizers.Adam(snapens.CyclicCosine(24, 4, 0.05)))
    fit_with_callbacks(model, snapens.Snapshots("schedule"), keras.callbacks.ModelCheckpoint("model.keras"))
    by_callback, by_schedule = map(snapens.load_ensemble, ("callback", "schedule"))
    np.testing.assert_allclose(by_callback.member_probs(X), by_schedule.member_probs(X), atol=1e-5)
    np.testing.assert_allclose(by_schedule.member_probs(X)[:, 3], keras.saving.load_model("model.keras")(X), atol=1e-6)
    assert (by_callback.predict(X) == NAMES[Y]).mean() > 0.9
    with pytest.raises(SnapensError, match="already holds a run"):
        fit_with_callbacks(build_compiled_network(), snapens.Snapshots("callback"))


def test_callback_waits_for_build():
    model = keras.Sequential([layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    fit_with_callbacks(model, snapens.Snapshots("run", cycles=2))
    np.testing.assert_allclose(snapens.load_ensemble("run").member_probs(X)[:, 1], model(X), atol=1e-6)


def test_callback_keeps_snapshots_after_early_stop():
    stop = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=4, restore_best_weights=True)
    fit_with_callbacks(build_compiled_network(), stop, snapens.Snapshots("run", cycles=3))
    assert snapens.load_ensemble("run").member_probs(X).shape == (120, 2, 3)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "make_conflicting_callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch: 0.01),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", min_delta=9, patience=1),
    ],
)
def test_callback_rejects_conflicting_callback(make_conflicting_callback, first):
    with pytest.raises(SnapensError, match="Another callback"):
        fit_with_callbacks(
            build_compiled_network(), *[make_conflicting_callback(), snapens.Snapshots("run")][:: 1 if first else -1]
        )


def test_callback_requires_known_length():
    endless = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).repeat().filter(lambda *_: True)
    with pytest.raises(SnapensError, match="steps_per_epoch"):
        build_compiled_network().fit(endless, verbose=0, shuffle=False, callbacks=[snapens.Snapshots("run")])


def test_predict_command_escapes_formulas(run_command, stored_run):
    info = stored_run.info
    info["data"]["classes"] = ["=1+1", "007", 'a,"b"']
    (stored_run.folder / "run.json").write_text(json.dumps(info))
    images = make_tiny_arrays()["x_test"][:3]
    Path("@new").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"@new/{number}.PNG")
    status, output, _ = run_command("predict", stored_run.folder, "@new")
    table = pd.read_csv(io.StringIO(output), dtype={"prediction": str})
    expected = snapens.load_ensemble(stored_run.folder).predict_proba(images)
    assert status == 0
    assert table["file"].tolist() == [f"'@new/{number}.PNG" for number in range(3)]
    assert table["prediction"].tolist() == [["'=1+1", "007", 'a,"b"'][number] for number in expected.argmax(1)]
    np.testing.assert_allclose(table.iloc[:, 3:], expected, atol=1e-6)
    assert "no file or directory gone.png" in run_command("predict", stored_run.folder, "gone.png")[2]


def test_load_ensemble_names_missing_snapshot(stored_run):
    (stored_run.folder / "snapshots/01.npz").unlink()
    with pytest.raises(SnapensError, match=r"snapshots/01\.npz is missing\. Restore it"):
        snapens.load_ensemble(stored_run.folder)


def test_ensemble_keeps_adapted_normalization_and_sparse_logits():
    x = 50 * X + 300
    normalization = layers.Normalization()
    normalization.adapt(x)
    model = keras.Sequential([keras.Input((4,)), normalization, layers.Dense(3)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ensemble, expected = fit_ensemble(model, x=x), keras.ops.softmax(model(x))
    np.testing.assert_allclose(ensemble.last(1).predict_proba(x), expected, atol=1e-5)
    np.testing.assert_allclose(keras.saving.load_model(ensemble.export("a.keras", last=1))(x), expected, atol=1e-5)
