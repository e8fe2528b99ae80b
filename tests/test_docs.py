"""Runs the examples in the README and the docs on small stand-in files, and checks their numbers."""

import glob
import io
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURE, REPOSITORY_ROOT, make_noisy_members, make_tiny_arrays, write_tiny
from PIL import Image
from scipy.special import softmax

import snapens
from snapens.report import claims, tables
from snapens.report.experiments import (
    FITTED_METHODS,
    average_array,
    combine_seeds,
    compute_interval,
    find_variants,
    load_experiments,
    select_primary_experiments,
)
from snapens.runs import find_runs
from snapens.settings import Settings
from snapens.studies import read_study

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PROBS, LABELS = make_noisy_members(members=2)


def write_example_files():
    for name in ("params", "notebooks"):
        shutil.copytree(REPOSITORY_ROOT / name, name)
    for strategy in ("snapshot", "single"):
        shutil.copytree(FIXTURE, f"runs/quick/{strategy}")
    Path("cache").mkdir()
    for seed, name in enumerate(("cifar10", "cifar100")):
        write_tiny(f"cache/{name}.npz", **make_tiny_arrays(seed=seed))
    np.savetxt("forest.csv", PROBS[:, 0], delimiter=",")
    np.savetxt("labels.csv", LABELS)
    for name in ("network", "network-new"):
        np.save(name, PROBS[:, 1])
    for member, name in enumerate(("forest-new.csv", "boosting-new.csv")):
        pd.DataFrame(PROBS[:, member]).to_csv(name, index_label="id")
    pd.Series(LABELS, name="label").to_csv("labels-new.csv", index_label="id")
    for number in range(60):
        directory = Path("photos", "train" if number < 40 else "test", "ab"[number % 2])
        directory.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (number, 0, 0)).save(directory / f"{number}.png")


def run_line(line, run_command):
    program, *words = shlex.split(line, comments=True)
    arguments = [match for word in words for match in (glob.glob(word) if "*" in word else [word])]  # noqa: PTH207
    if program == "make":
        return subprocess.check_output(["make", "--dry-run", *arguments], cwd=REPOSITORY_ROOT, text=True)
    if program == "papermill":
        return subprocess.check_output([sys.executable, "-m", "papermill", *arguments], text=True)
    assert program.removeprefix(".venv/bin/") == "snapens"
    status, output, errors = run_command(*arguments, *["--dry-run"] * (arguments[0] == "run"))  # some take days
    assert (status, bool(output)) == (0, True), errors
    return output


def read_average_error(output):
    return float(re.search(r"^average +(\S+)", output, re.M)[1])


def check_own_model(scope, outputs):
    x, y, model = scope["x_test"], scope["y_test"], scope["model"]
    for name, labels in (("mine", y), ("callback", y), ("schedule", y == "malignant")):
        assert snapens.load_ensemble(f"runs/{name}").evaluate(x, labels)["error"].max() < 10
    np.testing.assert_allclose(snapens.load_ensemble("runs/schedule").member_probs(x)[:, -1, 1:], model(x), atol=1e-5)
    np.testing.assert_allclose(scope["probabilities"], scope["ensemble"].predict_proba(x), atol=1e-5)
    np.testing.assert_allclose(scope["uncertainty"]["confidence"], scope["probabilities"].max(1), atol=1e-5)
    targets = scope["progression"][350:]
    assert scope["regression"].evaluate(scope["features"][350:], targets)["rmse"].max() < 0.8 * targets.std()
    first = pd.read_csv(io.StringIO(outputs[0])).iloc[0]
    expected = snapens.load_ensemble(FIXTURE).predict_proba(np.asarray(Image.open(first["file"]))[None, :8, :8])[0]
    assert first.iloc[3:].tolist() == pytest.approx(expected, abs=1e-5)


def check_serving(scope, outputs):
    ensemble, x, y = scope["ensemble"], scope["x_test"], scope["y_test"]
    assert (scope["predicted"] == ensemble.predict(x)).mean() > 0.99
    assert all((one.predict(x) == y).mean() > 0.93 for one in (ensemble, scope["averaged"], scope["last_two"]))
    np.testing.assert_allclose(scope["probabilities"], ensemble.predict_proba(x), atol=1e-4)
    assert scope["class_names"] == list(range(10))


def check_methods(scope, outputs):
    for name, members in snapens.published().items():
        expected = 100 * ((np.median(members.probs, axis=1) + 1e-9).argmax(1) != members.labels).mean()
        assert scope["table"].loc[(name, "median"), "error"] == pytest.approx(expected, abs=0.02)


def check_prediction_files(scope, outputs):
    run, average_error = snapens.load_run(FIXTURE), 100 * (PROBS.mean(1).argmax(1) != LABELS).mean()
    expected = [100 * (run.probs()[:, -1].argmax(1) != run.labels()).mean(), average_error]
    assert list(map(read_average_error, outputs[:2])) == pytest.approx(expected, abs=1e-3)
    blend = snapens.ensembler().fit(PROBS, LABELS).predict_proba(PROBS)
    np.testing.assert_allclose(pd.read_csv("blend.csv", index_col="id"), blend, atol=1e-6)
    np.testing.assert_array_equal(scope["predicted"].astype(int), blend.argmax(1))
    assert scope["table"].loc["average", "error"] == pytest.approx(average_error)


def check_run_format(scope, outputs):
    np.testing.assert_array_equal(scope["labels"], make_tiny_arrays()["y_test"])
    np.testing.assert_allclose(
        softmax(scope["logits"], 2),
        snapens.load_ensemble(FIXTURE).member_probs(make_tiny_arrays()["x_test"]),
        atol=1e-5,
    )


def check_running(scope, outputs):
    assert [len(output.splitlines()) for output in outputs[:3]] == [1, 2, 1]
    (run,) = find_runs(Path("runs/notebooks"))
    assert (
        f">{100 * (run.probs().mean(1).argmax(1) != run.labels()).mean():.2f}</td>" in Path("summary.ipynb").read_text()
    )


def check_long_studies(scope, outputs):
    assert [len(output.splitlines()) for output in outputs] == [4, 4, 46, 2]
    np.testing.assert_allclose(
        snapens.load_run("results/mine/single").probs(), snapens.load_run(FIXTURE).probs(), atol=0.01
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_give_expected_numbers_and_links_resolve(page, run_command):
    from snapens.backend import keras

    keras.utils.set_random_seed(0)
    write_example_files()
    text, scope, outputs = page.read_text(), {}, []
    for language, example in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(example, scope)
        elif language == "yaml":
            Path("example.yaml").write_text(example)
            assert len(read_study(Path("example.yaml"))) == 10
        elif language == "sh":
            outputs += [run_line(line, run_command) for line in example.splitlines()]
    check = globals().get(f"check_{page.stem.replace('-', '_')}")
    assert check or not scope, "a page with Python examples needs a check of their numbers"
    if check:
        check(scope, outputs)
    assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []


def test_settings_and_public_names_are_documented():
    running, api = ((REPOSITORY_ROOT / f"docs/{name}.md").read_text() for name in ("running", "api"))
    assert [name for name in Settings.model_fields if f"`{name}`" not in running] == []
    assert [name for name in snapens.__all__ if f"`snapens.{name}" not in api] == []
    assert all(pkgutil.resolve_name(name) for name in re.findall(r"`(snapens(?:\.\w+)+)", api))


@pytest.fixture(scope="module")
def experiments():
    return load_experiments(REPOSITORY_ROOT / "results")


def test_readme_figures_match_results(experiments):
    readme, errors = (REPOSITORY_ROOT / "README.md").read_text(), tables.list_table_errors(experiments)
    assert errors.query("source == 'reference'")["error"].isna().all() == ("has not been run at full size" in readme)
    for (_, method), rows in errors.groupby(["table", "method"]):
        pairs = rows.pivot(index="experiment", columns="source", values="error")[["standard", "Li and Xi"]]
        cells = [f"{ours:.2f} ({paper:.2f})".replace("nan", "–") for ours, paper in pairs.to_numpy()]
        assert f"| {method} | {' | '.join(cells)} |" in readme.replace("**", "").replace(" | | ", " | ").replace(
            " | |\n", " |\n"
        )
    for row in tables.tabulate_verdicts(claims.evaluate_claims(experiments)).to_numpy():
        assert f"| {' | '.join(row)} |" in readme


def test_future_work_figures_match_results(experiments):
    page = (REPOSITORY_ROOT / "docs/future-work.md").read_text()

    def select_experiment(architecture, epochs, strategy="snapshot"):
        query = "architecture == @architecture and epochs == @epochs and strategy == @strategy and recipe == 'standard'"
        return experiments.query(query).iloc[-1]

    snapshot, single, independent = (
        select_experiment("wrn-16-1", 40, name) for name in ("snapshot", "single", "independent")
    )
    for cyclic in (snapshot, select_experiment("wrn-16-4", 200)):
        for _, row in find_variants(experiments, cyclic, "strategy").iterrows():
            errors = " | ".join(f"{row[f'validation.{method}']:.2f}" for method in ("last", "average", "pooled"))
            gap = (
                ""
                if row.strategy == "snapshot"
                else f" {compute_interval(row, 'validation', 'pooled', 'pooled', cyclic)}"
            )
            assert f"| {row.seed_count} | {errors} |{gap} |" in page
    combined = combine_seeds(single).set_index("method")
    for method in FITTED_METHODS:
        last = "{vs_average:+.2f} [{low:+.2f}, {high:+.2f}]".format(**combined.loc[method])
        gaps = (compute_interval(row, "validation", method, "average") for row in (snapshot, independent))
        assert "| `{}` | {} | {} | {} |".format(method, *gaps, last) in page
    for row in (snapshot, select_experiment("wrn-16-1", 200)):
        first, *_, last = average_array(row, "members.test_error")
        gaps = (compute_interval(row, "validation", *pair) for pair in (("average", "best"), ("weighted", "average")))
        assert "| {} | {:.2f} | {:.2f} | {} | {} |".format(row.seed_count, first, last, *gaps) in page
    primary, densenet = select_primary_experiments(experiments), select_experiment("densenet-40-12", 4)
    gaussian = primary["validation.gaussian"] - primary["validation.average"]
    in_prose = [
        f"by {min(gaussian):.2f} to {max(gaussian):.2f} points",
        f"error of {combined['error']['average']:.2f}",
        str(compute_interval(independent, "train", "local", "average")),
        str(compute_interval(snapshot, "validation", "gaussian", "random")),
        "errors of {:.2f} and {:.2f}".format(*average_array(densenet, "members.test_error")),
        str(compute_interval(densenet, "validation", "average", "best")),
    ]
    assert [figure for figure in in_prose if figure not in page] == []


def test_fast_page_figures_match_results():
    page = (REPOSITORY_ROOT / "docs/fast.md").read_text()
    for _, experiment in load_experiments(REPOSITORY_ROOT / "results/fast").iterrows():
        for seed, run in experiment.runs.items():
            pooled, last = (experiment.scores[seed]["validation", method, "error"] for method in ("pooled", "last"))
            row = f"| {experiment.data} | {seed} | {pooled:.2f} | {last:.2f} | "
            assert re.search(rf"{re.escape(row)}[\d.]+ \| {run.info['seconds']:.0f} \|", page)
