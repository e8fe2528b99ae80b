import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURE, REPOSITORY_ROOT, make_noisy_members, make_tiny_arrays, write_tiny
from IPython.display import HTML

import snapens
from snapens.analysis.scoring import mean_scores, score_run
from snapens.datasets.cifar import RELEASES
from snapens.report import claims, diagnostics, exploration, plots, tables, text
from snapens.report.display import Page
from snapens.report.experiments import compute_differences, find_missing_runs, list_regimes, load_experiments
from snapens.runs import Run, RunWriter
from snapens.studies import read_manifest, update_manifest

PAPER = {
    "dataset": "cifar100",
    "architecture": "wrn-16-4",
    "epochs": 200,
    "cycles": 5,
    "batch_size": 128,
    "weight_decay": 5e-4,
}


def make_synthetic_run(directory, skill=1.0, fingerprint=None, splits=5, **settings):
    """Return the committed run with other settings, and two members of a chosen skill."""
    directory = shutil.copytree(FIXTURE, Path(directory))
    info = Run(directory).info
    info["settings"] |= {"holdout": 0, **settings}
    release = RELEASES.get(info["settings"]["dataset"])
    info["data"] |= {
        "sizes": {"train": 400, "test": 400},
        "fingerprint": fingerprint or (release.fingerprint if release else "0" * 64),
    }
    (directory / "run.json").write_text(json.dumps(info))
    for name in ("logits/holdout.npz", "scoring.json"):
        (directory / name).unlink()
    for seed, split in enumerate(("train", "test")):
        probs, labels = make_noisy_members(400, 2, 3, seed=seed, skill=skill)
        RunWriter(directory).write_split(
            split, {"logits": np.log(probs).astype(np.float32), "labels": labels, "rows": np.arange(400)}
        )
    score_run(Run(directory), splits=splits)
    return Run(directory)


def compute_error(probs, run):
    return 100 * (probs.argmax(1) != run.labels()).mean()


def evaluate_claims(directory="runs"):
    return claims.evaluate_claims(load_experiments(directory))


def test_verdicts_follow_runs_and_missing_baseline_is_untested():
    run = make_synthetic_run("runs/a")
    single = make_synthetic_run("runs/b", skill=3, strategy="single")
    make_synthetic_run("runs/c", strategy="independent", epochs=9)
    update_manifest(Path("runs"), ["a", "b", "never-started"], {})
    results = evaluate_claims()
    assert [results[index].verdict for index in (0, 4, 5)] == ["holds", "does not hold", "not tested"]
    difference = compute_error(run.probs().mean(1), run) - compute_error(single.probs()[:, -1], run)
    assert tables.tabulate_verdicts(results).iloc[4, 1].startswith(f"does not hold: {difference:+.2f} [")
    assert (
        f"loses to one model on the same budget by {difference:.2f}"
        in text.write_abstract(load_experiments("runs"), results)[1]
    )
    assert plots.plot_verdicts(results).axes[4].containers[0].lines[0].get_xdata() == pytest.approx([difference])
    assert find_missing_runs("runs") == ["never-started"]


def test_claim_pairs_only_shared_seeds():
    make_synthetic_run("runs/a0", skill=1, seed=0)
    run = make_synthetic_run("runs/a1", skill=3, seed=1)
    single = make_synthetic_run("runs/single", strategy="single", seed=1)
    results = evaluate_claims()
    assert [results[index].evidence[0].seed_count for index in (0, 4)] == [2, 1]
    assert results[4].interval.mean == pytest.approx(
        compute_error(run.probs().mean(1), run) - compute_error(single.probs()[:, -1], run)
    )


def test_regimes_follow_settings_and_data_not_directory_names():
    run = make_synthetic_run("runs/any/a", **PAPER)
    expected = evaluate_claims()[0].interval
    make_synthetic_run("runs/paper/digits", skill=3, dataset="digits")
    make_synthetic_run("runs/paper/short", skill=2, **PAPER | {"architecture": "wrn-22-2", "epochs": 16})
    make_synthetic_run("runs/paper/tuned", skill=3, **PAPER | {"alpha0": 0.2})
    make_synthetic_run("runs/paper/other-data", skill=3, fingerprint="f" * 64, **PAPER)
    make_synthetic_run(
        "runs/paper/unclipped", skill=3, **PAPER | {"recipe": "reference", "weight_decay": 0.0, "mirror": False}
    )
    make_synthetic_run("runs/paper/cpu", skill=3, **PAPER | {"architecture": "wrn-22-2", "epochs": 50})
    experiments = load_experiments("runs")
    assert list_regimes(experiments) == ["Paper's setting", "Short cycles", "cifar100 (ffffff)", "digits (000000)"]
    assert evaluate_claims()[0].interval == expected
    assert ["unclipped loss"] in experiments["notes"].tolist()
    errors = tables.list_table_errors(experiments).query("table == 2 and method == 'Average'").dropna()
    assert errors.query("source == 'Li and Xi'")["error"].tolist() == [8.39, 8.64, 30.91, 29.0]
    assert errors.query("source != 'Li and Xi'").iloc[:, 1:].to_numpy().tolist() == [
        ["CIFAR-100 / wrn-16-4", "standard", "Average", pytest.approx(compute_error(run.probs().mean(1), run))]
    ]


def test_run_on_superseded_data_gets_no_verdict():
    make_synthetic_run("runs/old", skill=3, fingerprint="a" * 64)
    make_synthetic_run("runs/new", fingerprint="b" * 64)
    assert [result.regime for result in evaluate_claims()[:2]] == ["tiny.npz (aaaaaa)", "tiny.npz (bbbbbb)"]
    update_manifest(Path("runs"), [], {"tiny.npz": ["b" * 64]})
    assert {result.regime for result in evaluate_claims()} == {"tiny.npz (bbbbbb)"}


def test_other_data_fills_tables_without_paper_figures():
    run = make_synthetic_run("runs/a", dataset="digits")
    experiments = load_experiments("runs")
    errors = tables.list_table_errors(experiments).query("table == 2 and method == 'Average'")
    assert errors["error"].tolist() == pytest.approx([compute_error(run.probs().mean(1), run)])
    assert "say nothing about CIFAR" in " ".join(text.describe_limits(experiments, []))


@pytest.mark.parametrize("fold_count", [1, 5, 7])
def test_strategies_are_paired_on_shared_folds(fold_count):
    runs = [make_synthetic_run("runs/a"), make_synthetic_run("runs/b", skill=3, strategy="single", splits=fold_count)]
    make_synthetic_run("runs/c", strategy="fge", seed=7)
    _, unpaired, paired = tables.tabulate_strategies(load_experiments("runs")).to_dict("records")
    query = f"protocol == 'validation' and method == 'pooled' and metric == 'error' and split < {min(fold_count, 5)}"
    snapshot, single = (run.scores.query(query)["value"].mean() for run in runs)
    assert paired["Minus snapshot"] == pytest.approx(single - snapshot, abs=1e-4)
    assert paired["High"] < 0 and np.isnan(unpaired["Minus snapshot"])


def test_contrast_table_skips_absent_method():
    run = make_synthetic_run("runs/a")
    table = tables.tabulate_contrasts(load_experiments("runs"), [("last", "average"), ("absent", "average")], "train")
    difference = compute_error(run.probs()[:, -1], run) - compute_error(run.probs().mean(1), run)
    assert (table.columns[-1], table.iloc[0, -1].split()[0]) == ("last minus average", f"{difference:+.2f}")


def test_single_runs_are_combined_with_or_without_logits(run_command):
    singles = [make_synthetic_run("runs/s0", strategy="single")]
    assert tables.tabulate_combined_seeds(load_experiments("runs")).empty
    singles += [
        make_synthetic_run(f"runs/s{seed}", skill=[2, seed / 4], strategy="single", seed=seed) for seed in (1, 2)
    ]
    table = tables.tabulate_combined_seeds(load_experiments("runs"))
    rows, last_models = table.set_index("Method"), np.mean([run.probs()[:, -1] for run in singles], axis=0)
    assert set(table["Budget"]) == {"3 times"}
    assert rows.loc["average", "Error"] == pytest.approx(compute_error(last_models, singles[0]))
    assert rows.loc["best", "Minus average"] == pytest.approx(rows.loc["best", "Error"] - rows.loc["average", "Error"])
    assert run_command("publish", "runs", "results")[0] == 0
    pd.testing.assert_frame_equal(tables.tabulate_combined_seeds(load_experiments("results")), table)


def test_experiment_groups_seeds_only():
    runs = [make_synthetic_run(f"runs/{seed}", skill=1 + seed, seed=seed) for seed in (0, 1)]
    make_synthetic_run("runs/other", alpha0=0.3)
    first, second = (row for _, row in load_experiments("runs").iterrows())
    assert "alpha0 0.1, 2 seeds" in text.describe_training(first) and "alpha0 0.3, 1 seed" in text.describe_training(
        second
    )
    errors = [compute_error(run.probs().mean(1), run) for run in runs]
    row = tables.tabulate_methods(first).set_index("Method").loc["average"]
    assert [row["Error"], row["Std over seeds"]] == pytest.approx([np.mean(errors), np.std(errors, ddof=1)])


def test_plots_draw_run_values():
    run = make_synthetic_run("runs/a", skill=[0.5, 2])
    experiments, probs = diagnostics.attach_predictions(load_experiments("runs")), run.probs()

    def draw(drawer):
        return plots.plot_panels(drawer, experiments).axes[0]

    first, last, average = (compute_error(one, run) for one in (probs[:, 0], probs[:, 1], probs.mean(1)))
    assert draw(plots.draw_snapshot_accuracy).lines[0].get_ydata() == pytest.approx([100 - first, 100 - last])
    assert draw(plots.draw_training_loss).lines[0].get_ydata() == pytest.approx(run.history["loss"])
    assert draw(plots.draw_learning_rate).lines[0].get_ydata() == pytest.approx(
        snapens.cyclic_cosine(range(1, 16), 15, 2, 0.1)
    )
    fitted = snapens.ensembler("weighted").fit(run.probs("train"), run.labels("train"))
    assert draw(plots.draw_member_weights).lines[0].get_ydata() == pytest.approx(fitted.weights_)
    differing = 100 * (probs[:, 0].argmax(1) != probs[:, 1].argmax(1)).mean()
    assert draw(plots.draw_disagreement).collections[0].get_array()[0, 1] == pytest.approx(differing)
    axis = draw(plots.draw_method_differences)
    index = [label.get_text() for label in axis.get_yticklabels()].index("last")
    assert axis.containers[index][0].get_xdata()[0] == pytest.approx(last - average, abs=1e-4)
    confident = probs[:, 1].max(1) >= 14 / 15
    expected = [probs[confident, 1].max(1).mean(), (probs[confident, 1].argmax(1) == run.labels()[confident]).mean()]
    assert draw(plots.draw_reliability).lines[1].get_xydata()[-1] == pytest.approx(expected)
    assert [line.get_ydata()[-1] for line in draw(plots.draw_risk_coverage).lines] == pytest.approx(
        [last, last, average]
    )
    assert sum(bar.get_width() for bar in draw(plots.draw_changed_errors).patches) == pytest.approx(
        4 * (last - average)
    )
    last_k, early_exit, _ = (line.get_xydata() for line in draw(plots.draw_early_exit).lines)
    assert early_exit[[0, -1], 1] == pytest.approx(last_k[:, 1])


def test_restart_statistics_match_hand_calculation():
    history = pd.DataFrame({"epoch": range(1, 9), "test_error": [9, 5, 8, 5, 4, 7, 6, 4.5]})
    costs = diagnostics.compute_restart_costs(history, np.array([2, 5, 8]))
    np.testing.assert_array_equal(costs, [[3, 2], [3, np.nan]])
    landscape = pd.DataFrame({"shape": "line", "first": [1, 1, 1, 2, 2, 2], "test_error": [6, 20, 4, 5, 3, 4]})
    assert diagnostics.compute_barriers(landscape).tolist() == [14, 0]


def test_cycle_counts_share_one_budget():
    for name, epochs, cycles in (("a", 20, 10), ("b", 20, 2), ("c", 40, 5)):
        make_synthetic_run(f"runs/{name}", epochs=epochs, cycles=cycles)
    assert diagnostics.select_cycle_counts(load_experiments("runs"))["cycles"].tolist() == [2, 10]


def test_exploration_lists_disagreements_with_their_images(stored_run):
    arrays = make_tiny_arrays()
    write_tiny(
        "tiny.npz",
        class_names=np.array(["red", "green", "blue"]),
        x_test=arrays["x_test"][::-1],
        y_test=arrays["y_test"][::-1],
    )
    stored_run = Run(stored_run.folder)
    split = stored_run.split("test")
    split["logits"][:5, 0] = np.roll(split["logits"][:5, 1], 1, axis=1)
    RunWriter(stored_run.folder).write_split("test", split)
    np.testing.assert_array_equal(exploration.load_test_images(stored_run), arrays["x_test"][split["rows"]])
    predicted = split["logits"].argmax(2)
    expected = np.flatnonzero((predicted[:, 0] != predicted[:, 1]) & (split["labels"] == split["labels"][0]))
    assert (
        sorted(exploration.list_disagreements(stored_run, ["red", "green", "blue"][split["labels"][0]]).index)
        == expected.tolist()
    )


def test_names_stay_text_on_page_and_in_exports(monkeypatch):
    name = r"=<i>a|b_$\x$"
    make_synthetic_run("runs/a", dataset=name)
    experiments, page, shown = load_experiments("runs"), Page("export"), []
    monkeypatch.setattr("snapens.report.display.display", lambda thing, **_: shown.append(thing))
    page.show_paragraphs(text.describe_limits(experiments, []))
    page.show_table("verdicts", tables.tabulate_verdicts(evaluate_claims()), "")
    page.show_table("table", tables.tabulate_experiments(experiments), name)
    errors = tables.list_table_errors(experiments).query("table == 3")
    page.show_error_table("errors", errors.pivot(index="method", columns=["experiment", "source"], values="error"), "")
    for html in (one.data if isinstance(one, HTML) else one["text/html"] for one in shown):
        assert "&lt;i&gt;" in html and "<i>" not in html
    page.show_figure("figure", plots.plot_panels(plots.draw_learning_rate, experiments), "")
    assert Path("export/figure.png").read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv("export/table.csv")["Experiment"][0].startswith(f"'{name}")
    assert pd.read_csv("export/errors.csv").columns[1].startswith(f"'{name}")
    assert r"=\<i\>a\|b\_\$\\x\$" in Path("export/table.md").read_text()
    assert all(r"b\_\$\textbackslash x\$" in Path(f"export/{one}.tex").read_text() for one in ("table", "errors"))


def test_published_copy_gives_same_report_and_loses_nothing(run_command):
    make_synthetic_run("runs/a")
    make_synthetic_run("runs/b", strategy="single")
    update_manifest(Path("results/mine"), ["earlier"], {})
    assert run_command("publish", "runs", "results/mine", "--logits")[0] == 0
    assert not list(Path("results").rglob("snapshots"))
    assert read_manifest(Path("results/mine"))["runs"] == ["earlier", "a", "b"]
    original, copy = (load_experiments(root) for root in ("runs", "results"))
    pd.testing.assert_frame_equal(*map(tables.tabulate_experiments, (original, copy)), atol=0.3)
    np.testing.assert_array_equal(
        *(compute_differences(one.iloc[0], "train", "best", "average") for one in (original, copy))
    )
    published = snapens.published("results")
    assert list(published) == ["mine/a"]
    stored = mean_scores(Run(Path("results/mine/a")).scores, "validation").drop("oracle")
    np.testing.assert_allclose(
        snapens.compare(published["mine/a"], splits=5).loc[stored.index, stored.columns], stored, rtol=1e-6
    )
    assert "complete run" in run_command("publish", "runs", "runs")[2]
    assert run_command("publish", "results/mine", "again", "--logits")[0] == 0
    np.testing.assert_array_equal(Run(Path("again/b")).logits(), Run(Path("results/mine/b")).logits())


def test_changed_method_is_rescored_from_published_logits_or_marked_stale(run_command, monkeypatch):
    make_synthetic_run("runs/a")
    run_command("publish", "runs", "with", "--logits")
    run_command("publish", "runs", "without")
    weighted = type(snapens.ensembler("weighted"))
    monkeypatch.setattr(weighted, "version", 2)
    monkeypatch.setattr(weighted, "find_weights", lambda *_: np.array([0.0, 1.0]))
    score_run(Run(Path("with/a")), splits=5)
    rescored, stale = (load_experiments(root).iloc[0] for root in ("with", "without"))
    assert rescored["validation.weighted"] == rescored["validation.last"]
    assert rescored.stale == {"train.weighted", "train.weighted_2000"} == stale.stale - {"validation.weighted"}
    assert ["†" in cell for cell in tables.tabulate_verdicts(evaluate_claims("with")).iloc[:3, 1]] == [
        False,
        True,
        False,
    ]


def test_published_scores_follow_from_published_logits():
    for name, members in snapens.published().items():
        if name.startswith(("paper/", "restarts/")):
            recomputed = snapens.compare(members, ["best", "weighted"])
            stored = mean_scores(Run(REPOSITORY_ROOT / "results" / name).scores, "validation").loc[recomputed.index]
            # Another CPU's rounding may change a near tie.
            np.testing.assert_allclose(recomputed[["error", "log_loss"]], stored[["error", "log_loss"]], atol=0.002)
