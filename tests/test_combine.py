import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_noisy_members, make_tiny_arrays
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import snapens
from snapens import SnapensError
from snapens.datasets import cifar, load_dataset
from snapens.prediction_files.members import load_member_predictions
from snapens.prediction_files.sources import ReadOptions

PROBS, LABELS = make_noisy_members(60, 2, 3, skill=2.5)
NAMES = np.array(["ant", "bee", "cat"])
TABLE = pd.DataFrame(PROBS[:, 0], columns=NAMES)


def make_text_writer(content):
    return lambda path: Path(path).write_text(content, encoding="utf-8")


@pytest.fixture(autouse=True)
def _write_input_files(_isolate_user_files):
    np.save("other.npy", PROBS[:, 1])
    np.save("labels.npy", LABELS)


SAVED = {
    "no header": lambda path: TABLE.to_csv(path, header=False, index=False),
    "header": lambda path: TABLE.to_csv(path, index=False),
    "index": TABLE.to_csv,
    "index without header": lambda path: TABLE.to_csv(path, header=False),
    "numbered header": lambda path: pd.DataFrame(PROBS[:, 0]).to_csv(path, index=False),
    "numbered header and index": pd.DataFrame(PROBS[:, 0]).to_csv,
    "semicolons and decimal commas": lambda path: TABLE.to_csv(path, sep=";", decimal=",", index=False),
    "tabs": lambda path: TABLE.to_csv(path, sep="\t"),
    "savetxt": lambda path: np.savetxt(path, PROBS[:, 0], header="my model"),
    "rounded": lambda path: TABLE.round(2).to_csv(path, index=False),
    "file names": lambda path: TABLE.set_axis([f"{row}.png" for row in range(60)]).rename_axis("name").to_csv(path),
    "excel": make_text_writer("\ufeffMy model,,\r\n,,\r\n" + TABLE.to_csv(index=False).replace("\n", "\r\n\r\n")),
    "notes, and the id last": lambda path: TABLE.assign(notes="seen", id=range(60)).to_csv(path, index=False),
    "with labels": lambda path: TABLE.add_prefix("prob_").assign(Label=NAMES[LABELS]).to_csv(path),
}


@pytest.mark.parametrize("variant", SAVED)
def test_load_members_reads_csv_variants(variant):
    SAVED[variant]("member.csv")
    members = load_member_predictions(["member.csv", "other.npy"], "labels.npy")
    np.testing.assert_allclose(members.probs, PROBS, atol=0.02 if variant == "rounded" else 1e-6)
    np.testing.assert_array_equal(members.labels, LABELS)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(str, LABELS)),
        "\n".join(f"{label:.18e}" for label in LABELS),
        "\n".join(map(str, LABELS + 1)),
        "\n".join(NAMES[LABELS]),
        "\n".join(np.array(["black ant", "honey bee", "wild cat"])[LABELS]),
        "species\n" + "\n".join(NAMES[LABELS]),
        pd.Series(LABELS, name="y").to_csv(index=False),
        pd.Series(NAMES[LABELS]).to_csv(),
        "My labels,\n" + pd.Series(NAMES[LABELS], np.arange(60.0), name="label").to_csv(),
        pd.Series(NAMES[LABELS], name="label").str.upper().rename_axis("id").to_csv(sep=";"),
        pd.DataFrame(np.eye(3, dtype=int)[LABELS]).to_csv(index=False, header=False),
    ],
    ids=range(11),
)
def test_load_members_reads_label_variants(content):
    Path("labels.csv").write_text(content)
    np.testing.assert_array_equal(load_member_predictions(["other.npy"], "labels.csv").labels, LABELS)


def test_load_members_rejects_ambiguous_header():
    pd.Series(LABELS).to_csv("labels.csv", index=False)
    with pytest.raises(SnapensError, match="If '0' is a header"):
        load_member_predictions(["other.npy"], "labels.csv")


def test_load_members_matches_classes_by_name():
    TABLE[["cat", "ant", "bee"]].to_csv("a.csv")
    TABLE.rename(columns=str.upper).to_csv("b.csv")
    members = load_member_predictions(["a.csv", "b.csv"], NAMES[LABELS])
    np.testing.assert_allclose(members.probs[:, 0], members.probs[:, 1])
    assert (members.probs[:, 0].argmax(1) == members.labels).mean() == (PROBS[:, 0].argmax(1) == LABELS).mean()


def test_load_members_rejects_ambiguous_class_order():
    TABLE[["cat", "ant", "bee"]].to_csv("a.csv")
    TABLE.to_csv("b.csv")
    with pytest.raises(SnapensError, match="order their classes differently"):
        load_member_predictions(["a.csv", "b.csv"], LABELS)


def test_load_members_orders_numbered_columns():
    pd.DataFrame(PROBS[:, 0])[[2, 0, 1]].to_csv("a.csv")
    pd.DataFrame(PROBS[:, 1]).to_csv("b.csv")
    np.testing.assert_allclose(load_member_predictions(["a.csv", "b.csv"], LABELS).probs, PROBS)
    np.testing.assert_allclose(load_member_predictions(["a.csv", "other.npy"], LABELS).probs, PROBS)


def test_load_members_keeps_prefixed_class_names():
    TABLE.add_prefix("class_").to_csv("a.csv")
    np.testing.assert_array_equal(
        load_member_predictions(["a.csv"], np.strings.add("class_", NAMES[LABELS])).labels, LABELS
    )


def test_load_members_reads_logits_and_binary_scores():
    np.savez("named.npz", logits=np.log(PROBS) + 5, labels=LABELS)
    np.save("bare.npy", np.log(PROBS) + 5)
    np.testing.assert_allclose(load_member_predictions(["named.npz"]).probs, PROBS)
    np.testing.assert_allclose(
        load_member_predictions(["named.npz", "bare.npy"], options=ReadOptions(logits=True)).probs,
        np.tile(PROBS, (1, 2, 1)),
    )
    np.save("second.npy", [0.2, 0.7])
    np.testing.assert_allclose(load_member_predictions(["second.npy"], [0, 1]).probs[:, 0], [[0.8, 0.2], [0.3, 0.7]])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (TABLE[:-1].to_csv, "has 59 examples"),
        (TABLE.assign(dog=0.0).to_csv, "has 4 classes"),
        (TABLE.rename(columns={"cat": "dog"}).to_csv, "name different classes"),
        (TABLE[::-1].to_csv, "different order, and labels.npy has none"),
        (np.log(TABLE).to_csv, "logits"),
        (TABLE.assign(label=(LABELS + 1) % 3).to_csv, "labels of .* differ"),
        (
            TABLE.where(TABLE.index.to_series() != 7).assign(ant=TABLE.ant).to_csv,
            "example 8 has no number in column bee",
        ),
        (lambda path: np.savetxt(path, np.eye(3)[LABELS[::-1]]), "no better than chance"),
        (lambda path: np.savetxt(path, PROBS[:, 0, [1, 0, 2]]), "class order match|another order"),
        (make_text_writer(""), "is empty"),
        (make_text_writer("ant,bee,cat\n"), "no rows"),
    ],
    ids=range(11),
)
def test_load_members_rejects_misaligned_member(write, message):
    TABLE.to_csv("good.csv")
    write("bad.csv")
    with pytest.raises(SnapensError, match=message):
        load_member_predictions(["good.csv", "bad.csv"], "labels.npy")


def test_load_members_aligns_run_with_files(stored_run, reference_run):
    np.save("own.npy", stored_run.probs("test"))
    members = load_member_predictions([stored_run.folder, "own.npy"])
    np.testing.assert_allclose(members.probs[:, :2], members.probs[:, 2:], atol=1e-6)
    assert load_member_predictions([stored_run, stored_run], last=True).probs.shape == (30, 2, 3)
    with pytest.raises(SnapensError, match="different data"):
        load_member_predictions([stored_run, reference_run])


def test_compare_accepts_any_estimator():
    class Second:
        def fit(self, probs, labels):
            assert not hasattr(self, "fitted")
            self.fitted = True

        def predict_proba(self, probs):
            return probs[:, 1]

    table = snapens.compare(PROBS, {"mine": Second()}, labels=LABELS)
    mine, average = (100 * (probs.argmax(1) != LABELS).mean() for probs in (PROBS[:, 1], PROBS.mean(1)))
    assert table["error"].to_dict() == pytest.approx({"average": average, "mine": mine})
    assert table.loc["mine", "low"] < table.loc["mine", "vs_average"] == pytest.approx(mine - average)


def test_combine_runs_without_keras(stored_run):
    check = "import sys, snapens.cli; status = snapens.cli.main(); assert not {'keras', 'tensorflow'} & {*sys.modules}"
    arguments = ["combine", stored_run.folder, "--splits", "2", "--scores", "scores.csv"]
    output = subprocess.check_output([sys.executable, "-c", check, *arguments], text=True)
    assert "30 examples, 3 classes, 2 members" in output
    assert "pooled" in output
    assert list(pd.read_csv("scores.csv")) == ["method", "protocol", "split", "metric", "value"]


def test_combine_never_overwrites_input(run_command):
    assert "overwrite" in run_command("combine", "other.npy", "--labels", "labels.npy", "--scores", "labels.npy")[2]


BINARY, BINARY_LABELS = make_noisy_members(200, 3, 2, skill=[1, 2, 3])
CHURN = np.array(["churn", "stay"])[BINARY_LABELS]
IDS = [f"{index:04d}" for index in np.random.default_rng(0).permutation(200)]


def write_csv(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def compute_errors(probs, labels):
    return (labels != probs.argmax(-1).T).mean(-1).tolist()


@pytest.mark.parametrize(("header", "column"), [("prob_churn", 0), ("P(stay)", 1), ("target", 1), ("score", 1)])
def test_single_column_is_the_named_or_second_class(header, column):
    members = load_member_predictions([write_csv("a.csv", **{header: BINARY[:, 2, column]})], CHURN)
    np.testing.assert_allclose(members.probs[:, 0], BINARY[:, 2])


@pytest.mark.parametrize(
    "header", ["V1,V2,V3", ".pred_ant,.pred_bee,.pred_cat", "ant score,P bee,is_cat", "class_0,class_1,class_2"]
)
def test_headers_map_to_classes(header):
    TABLE.set_axis(header.split(","), axis=1).iloc[:, ::-1].to_csv("a.csv", index=False)
    np.testing.assert_allclose(load_member_predictions(["a.csv"], NAMES[LABELS]).probs[:, 0], PROBS[:, 0])


def test_out_of_fold_file_gives_probabilities_and_labels():
    rng = np.random.default_rng(0)
    table = TABLE.assign(fold=np.arange(60) % 3, age=rng.normal(40, 9, 60), ratio=rng.random(60), species=NAMES[LABELS])
    table.assign(predicted=NAMES[PROBS[:, 0].argmax(1)], probability=PROBS[:, 0].max(1)).to_csv("a.csv")
    members = load_member_predictions(["a.csv"])
    np.testing.assert_allclose(members.probs[:, 0], PROBS[:, 0])
    np.testing.assert_array_equal(members.labels, LABELS)
    assert members.descriptions == ["a.csv: probabilities in ant, bee, cat; ids in Unnamed: 0; labels in species"]


def test_label_column_ignores_letter_case_and_names_unknown_class():
    labels = pd.Series(NAMES[LABELS])
    np.testing.assert_array_equal(
        load_member_predictions([TABLE.assign(label=labels.mask(labels.index < 9, labels.str.upper()))]).labels, LABELS
    )
    with pytest.raises(SnapensError, match="wasp"):
        load_member_predictions([TABLE.assign(label=labels.mask(labels.index == 0, "wasp"))])


def test_predicted_class_is_not_taken_for_labels(run_command):
    TABLE.assign(**{"class": NAMES[PROBS[:, 0].argmax(1)]}).to_csv("a.csv")
    assert "No member holds the true labels" in run_command("combine", "a.csv")[2]


def test_table_with_column_per_model_and_votes():
    scores = {f"model_{index}": BINARY[:, index, 1] for index in range(3)}
    members = load_member_predictions([write_csv("a.csv", **scores, outcome=BINARY_LABELS)])
    np.testing.assert_allclose(members.probs, BINARY)
    votes = load_member_predictions(
        [write_csv("b.csv", **dict(zip("ab", NAMES[PROBS.argmax(2).T], strict=True)), label=NAMES[LABELS])]
    )
    np.testing.assert_array_equal(votes.probs, np.eye(3)[PROBS.argmax(2)])
    wide = pd.concat([TABLE.add_prefix("forest_"), pd.DataFrame(PROBS[:, 1], columns=NAMES).add_prefix("net_")], axis=1)
    np.testing.assert_allclose(load_member_predictions([wide], NAMES[LABELS]).probs, PROBS)


def test_ambiguous_columns_raise_and_options_settle_them():
    path = write_csv(
        "a.csv",
        first=BINARY[:, 1, 1],
        second=BINARY[:, 2, 1],
        height=170 + BINARY[:, 0, 0],
        a=BINARY_LABELS,
        b=BINARY_LABELS,
    )
    with pytest.raises(SnapensError, match=r"\['first', 'second'\].*--columns"):
        load_member_predictions([path])
    with pytest.raises(SnapensError, match=r"\['a', 'b'\].*--label-column"):
        load_member_predictions([path], options=ReadOptions(columns=["second"]))
    members = load_member_predictions([path], options=ReadOptions(columns=["second"], label_column="b"))
    np.testing.assert_allclose(members.probs[:, 0], BINARY[:, 2])


def test_logits_are_decided_per_file_and_never_hinted_for_other_scores():
    logits = pd.DataFrame(np.log(PROBS[:, 0]) + 2).add_prefix("logit_").assign(fold=np.arange(60) % 5)
    members = load_member_predictions([logits, "other.npy", 100 * TABLE], LABELS, ReadOptions(logits=True))
    np.testing.assert_allclose(members.probs, PROBS[:, [0, 1, 0]])
    for options in (ReadOptions(), ReadOptions(logits=True)):
        with pytest.raises(SnapensError, match="Normalize them first"):
            load_member_predictions([PROBS[:, 0] / 2], LABELS, options)


@pytest.mark.parametrize(
    "relabel", [lambda y: y + 1, lambda y: np.array(sorted(map(str, range(12))))[y]], ids=["one-based", "lexicographic"]
)
def test_labels_in_other_class_order_raise(relabel):
    probs, labels = make_noisy_members(600, 1, 12, skill=4)
    with pytest.raises(SnapensError, match="order"):
        load_member_predictions(
            [probs[labels < 11, 0] if relabel(0) == 1 else probs[:, 0]],
            relabel(labels[labels < 11] if relabel(0) == 1 else labels),
        )


def test_one_hot_label_columns_match_by_name():
    pd.get_dummies(NAMES[LABELS])[["cat", "ant", "bee"]].to_csv("labels.csv", index=False)
    np.testing.assert_array_equal(load_member_predictions([TABLE], "labels.csv").labels, LABELS)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=12)
@given(
    st.integers(0, 10_000),
    st.sampled_from([np.arange(60), np.arange(1, 61), 7 * np.arange(60), [f"x{row}" for row in range(60)]]),
)
def test_permuting_rows_or_columns_changes_no_score(seed, ids):
    rng = np.random.default_rng(seed)
    tables = [pd.DataFrame(PROBS[:, member], columns=NAMES).assign(id=ids) for member in (0, 1)]
    tables.append(pd.DataFrame({"id": ids, "label": NAMES[LABELS]}))

    def compare_files(tables):
        for index, table in enumerate(tables):
            table.to_csv(f"{index}.csv", index=False)
        return snapens.compare(["0.csv", "1.csv"], ["pooled", "vote"], labels="2.csv", splits=2)

    permuted = [
        table.iloc[rng.permutation(60) if rng.random() < 0.7 else slice(None), rng.permutation(table.shape[1])]
        for table in tables
    ]
    pd.testing.assert_frame_equal(compare_files(permuted), compare_files(tables), atol=1e-9)


def test_apply_writes_fitted_blend_in_layout_of_new_files(run_command):
    fitted = snapens.ensembler().fit(BINARY[np.argsort(IDS)], BINARY_LABELS[np.argsort(IDS)])
    new = make_noisy_members(200, 3, 2, seed=1, skill=3)[0]
    for index in range(3):
        write_csv(f"fit{index}.csv", id=IDS, p_churn=BINARY[:, index, 0])
        table = pd.DataFrame({"id": IDS, "note": "=1+1", "p_churn": new[:, index, 0]})
        table[:: (-1) ** index].to_csv(f"new{index}.csv", index=False, sep=";")
    arguments = ["fit0.csv", "fit1.csv", "fit2.csv", "--labels", write_csv("labels.csv", id=IDS, label=CHURN)]
    status, output, _ = run_command(
        "combine", *arguments, "--apply", "new0.csv", "new1.csv", "new2.csv", "--output", "blend.csv"
    )
    blend = pd.read_csv("blend.csv", sep=";", dtype={"id": str})
    assert (status, list(blend), blend["id"].tolist(), blend["note"][0]) == (0, ["id", "note", "p_churn"], IDS, "'=1+1")
    np.testing.assert_allclose(blend["p_churn"], fitted.predict_proba(new)[:, 0], atol=1e-6)
    assert f"fit2.csv {100 * compute_errors(BINARY, BINARY_LABELS)[2]:.3f} {fitted.weights_[2]:.3f}" in " ".join(
        output.split()
    )
    assert run_command("combine", *arguments, "--scores", "scores.csv", "--methods", "last", "--splits", 5)[0] == 0
    auc = pd.read_csv("scores.csv").query("method == 'last' and metric == 'roc_auc'")["value"].mean()
    assert auc == pytest.approx(roc_auc_score(BINARY_LABELS, BINARY[:, 2, 1]), abs=2e-3)


def test_output_without_labels_averages_predict_files(run_command):
    for member in (0, 1):
        probs = PROBS[:, member]
        columns = {
            "file": [f"-{row:02d}.png" for row in range(60)],
            "prediction": NAMES[probs.argmax(1)],
            "probability": probs.max(1),
        }
        write_csv(
            f"{member}.csv", **columns, **{f"p({name})": column for name, column in zip(NAMES, probs.T, strict=True)}
        )
    assert run_command("combine", "0.csv", "1.csv", "--output", "blend.csv")[0] == 0
    blend, average = pd.read_csv("blend.csv"), PROBS.mean(1)
    np.testing.assert_allclose(blend.iloc[:, 2:], np.column_stack([average.max(1), average]))
    assert (blend["file"].tolist(), blend["prediction"].tolist()) == (
        columns["file"],
        NAMES[average.argmax(1)].tolist(),
    )


def test_run_has_same_folds_with_explicit_labels(stored_run):
    expected = snapens.compare(stored_run, "weighted", splits=3)
    pd.testing.assert_frame_equal(
        snapens.compare(stored_run, "weighted", labels=make_tiny_arrays()["y_test"], splits=3), expected
    )


def test_cifar_run_is_aligned_through_local_copy(stored_run, monkeypatch):
    info, arrays = stored_run.info, make_tiny_arrays()
    Path("cache").mkdir()
    np.savez("cache/cifar10.npz", **{name: array[::-1] for name, array in arrays.items()})
    info["data"]["fingerprint"] = load_dataset("cifar10").fingerprint
    monkeypatch.setitem(
        cifar.RELEASES, "cifar10", cifar.RELEASES["cifar10"]._replace(fingerprint=info["data"]["fingerprint"])
    )
    members = load_member_predictions([stored_run, stored_run.probs()[::-1]], arrays["y_test"][::-1])
    np.testing.assert_allclose(members.probs[:, :2], members.probs[:, 2:], atol=1e-6)


def test_oversized_input_is_rejected_unread(run_command):
    np.lib.format.open_memmap("huge.npy", "w+", np.float32, (10**7, 5000))  # a sparse file
    assert "the limit is a third" in run_command("combine", "huge.npy", "--labels", "labels.npy")[2]
