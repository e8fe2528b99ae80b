import numpy as np
import pytest
from helpers import make_noisy_members
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import sem, ttest_1samp
from sklearn.metrics import brier_score_loss, log_loss

from snapens import ensembler
from snapens.analysis import metrics
from snapens.analysis.intervals import (
    Interval,
    compute_error_differences,
    compute_mean_interval,
    compute_paired_interval,
    decide_verdict,
)
from snapens.analysis.protocols import cross_validate_ensemblers, fit_and_predict, fitting_masks
from snapens.analysis.scoring import all_methods, compute_scores, mean_scores, score_run
from snapens.analysis.versions import describe_scoring, is_scoring_current
from snapens.predictions import Predictions, dequantize_logits, quantize_logits, softmax


def test_fitting_masks_are_four_fixed_partitions():
    masks = fitting_masks(10_000)
    assert (masks.sum(1) == 2000).all()
    assert (masks.reshape(4, 5, -1).sum(1) == 1).all()
    assert len(np.unique(masks, axis=0)) == 20
    assert np.flatnonzero(fitting_masks(10)[0]).tolist() == [8, 9]


def test_metrics_match_scikit_learn():
    probs, labels = make_noisy_members()
    actual, correct, _ = metrics.compute_metrics(probs[:, 0], labels)
    assert actual["error"] == pytest.approx(100 * (probs[:, 0].argmax(1) != labels).mean())
    assert actual["error"] == pytest.approx(100 * (1 - correct.mean()))
    assert actual["log_loss"] == pytest.approx(log_loss(labels, probs[:, 0]))
    assert actual["brier"] == pytest.approx(brier_score_loss(labels, probs[:, 0]))


def test_calibration_error_matches_hand_calculation():
    probs = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [1.0, 0.0]])
    # Bins: 0.9 sure and half right; 0.7 sure and right; certain and right.
    assert metrics.compute_metrics(probs, np.array([0, 1, 1, 0]))[0]["calibration_error"] == pytest.approx(
        100 * 1.1 / 4
    )


@pytest.mark.parametrize("inverse_temperature", [0.2, 1, 2])
def test_calibrated_log_loss_uses_other_half_temperature(inverse_temperature):
    probs, labels = make_noisy_members(2000, 1)
    logs = log_softmax(inverse_temperature * np.log(probs[:, 0]), axis=1)

    def compute_loss(scale, half):
        return -log_softmax(scale * logs[half::2], axis=1)[np.arange(1000), labels[half::2]].mean()

    expected = np.mean(
        [compute_loss(minimize_scalar(compute_loss, (0.5, 2), args=(half,)).x, 1 - half) for half in (0, 1)]
    )
    assert metrics.compute_calibrated_log_loss(np.exp(logs), labels) == pytest.approx(expected, abs=1e-4)


def test_diversity_metrics_match_hand_calculation():
    probs = np.eye(2)[[[0, 0], [0, 1], [1, 1], [0, 0]]]
    np.testing.assert_allclose(metrics.compute_disagreement(probs), [[0, 25], [25, 0]])
    np.testing.assert_allclose(metrics.compute_correlation(probs), [[1, 0.5], [0.5, 1]])


def test_paired_interval_ignores_repeated_folds():
    differences = np.random.default_rng(0).choice([-100.0, 0, 100], 500, p=[0.1, 0.7, 0.2])
    expected = (differences.mean(), 1.959964 * sem(differences))
    assert compute_paired_interval(differences[None, None]) == pytest.approx(expected)
    assert compute_paired_interval(np.tile(differences, (1, 20, 1))) == pytest.approx(expected)


def test_paired_interval_widens_with_seed_variance():
    differences = 100.0 * (np.random.default_rng(0).random((3, 1, 5000)) < np.reshape([0.01, 0.05, 0.12], (3, 1, 1)))
    interval = compute_paired_interval(differences)
    assert (interval.low, interval.high) == pytest.approx(
        ttest_1samp(differences.mean((1, 2)), 0).confidence_interval()
    )


def test_mean_interval_pools_shared_test_set():
    column = np.random.default_rng(0).choice([-100.0, 0, 100], (1, 1, 500))
    margin = compute_paired_interval(column).margin
    assert compute_mean_interval({"a": [column, column]}).margin == pytest.approx(margin)
    assert compute_mean_interval({"a": [column], "b": [column]}).margin == pytest.approx(margin / 2**0.5)


def test_verdict_is_undecided_without_differing_examples():
    interval = compute_paired_interval(np.zeros((1, 1, 200)))
    assert decide_verdict(interval, [interval], -1) == "too close to call"


def test_paired_interval_has_nominal_coverage():
    """The truth is what `weighted`, fitted on a fifth, gains over `average` on endless new examples."""
    size, skill = 1000, [0.6, 1.2, 1.8]
    masks = fitting_masks(size, 10)
    endless, labels = make_noisy_members(60_000, skill=skill, seed=10**6)
    endless = endless.astype(np.float32)
    intervals, gains = [], []
    for seed in range(300):
        members = Predictions(*make_noisy_members(size, skill=skill, seed=seed))
        correct = np.zeros_like(masks)
        for fold, mask in enumerate(masks):
            fit_data = Predictions(members.probs[mask], members.labels[mask])
            probs, fitted = fit_and_predict("weighted", ensembler("weighted"), fit_data, members.probs[~mask])
            correct[fold, ~mask] = probs.argmax(1) == members.labels[~mask]
        gains.append((fitted.predict(endless) != labels).mean())
        baseline = members.probs.mean(1).argmax(1) == members.labels
        intervals.append(compute_paired_interval(compute_error_differences(correct, baseline, ~masks)[None]))
    true_labels = 100 * (np.mean(gains) - (endless.mean(1).argmax(1) != labels).mean())
    assert 0.93 <= np.mean([interval.low <= true_labels <= interval.high for interval in intervals]) < 1


@pytest.mark.parametrize(
    ("overall", "columns", "expected"),
    [
        ((-0.5, 0.3), [], "holds"),
        ((-0.05, 0.02), [], "holds"),
        ((0.5, 0.3), [], "does not hold"),
        ((-0.02, 0.07), [], "does not hold"),
        ((-0.2, 0.3), [(-0.5, 0.4), (0.1, 0.4)], "too close to call"),
        ((0.0, 0.3), [(-1, 0.4), (1, 0.4)], "mixed"),
    ],
)
def test_verdict_follows_interval(overall, columns, expected):
    assert decide_verdict(Interval(*overall), [Interval(*column) for column in columns], -1) == expected


def test_cross_validation_never_fits_on_scored_labels():
    probs, labels = make_noisy_members(skill=[0.5, 1.5, 2.5])
    changed = np.where(fitting_masks(200, 1)[0], labels, (labels + 1) % 4)
    results, other = (cross_validate_ensemblers(all_methods(), Predictions(probs, y), 1) for y in (labels, changed))
    for name in all_methods():  # the counts and confidences of the bins depend on the predictions alone
        np.testing.assert_array_equal(results.bins[name][0][:2], other.bins[name][0][:2])
        np.testing.assert_array_equal(results.member_weights[name], other.member_weights[name])


def test_train_protocol_ignores_test_labels(stored_run):
    logits = {name: stored_run.split(name) for name in stored_run.splits}
    changed = {**logits, "test": {**logits["test"], "labels": (logits["test"]["labels"] + 1) % 3}}
    (scores, analysis), (other_scores, other) = (
        compute_scores(arrays, all_methods(), 2) for arrays in (logits, changed)
    )
    fitted = [key for key in analysis if key.startswith(("weights.train", "weights.holdout")) and "on_test" not in key]
    assert len(fitted) > 10
    assert all(np.array_equal(analysis[key], other[key]) for key in fitted)
    assert not scores.equals(other_scores)


def test_score_run_matches_hand_calculation(stored_run):
    scores = score_run(stored_run, splits=5)
    probs, labels = stored_run.probs("test"), stored_run.labels("test")
    incorrect = probs.argmax(2) != labels[:, None]
    expected = {
        "average": (probs.mean(1).argmax(1) != labels).mean(),
        "last": incorrect[:, -1].mean(),
        "best_on_test": incorrect.mean(0).min(),
        "oracle": incorrect.all(1).mean(),
    }
    errors = mean_scores(stored_run.scores, "train")["error"]
    assert errors[list(expected)].tolist() == pytest.approx([100 * share for share in expected.values()])
    assert mean_scores(scores, "validation").loc["average", "error"] == pytest.approx(errors["average"])
    assert set(scores["protocol"]) == {"train", "validation", "holdout"}


def test_scoring_is_stale_after_version_or_fold_change(stored_run, monkeypatch):
    assert not is_scoring_current(stored_run.scoring, 2)  # it predates the released scoring code
    assert is_scoring_current({"code": "0be178351a9de33e", "splits": 2}, 2)
    score_run(stored_run, splits=2)
    assert describe_scoring(2).items() <= stored_run.scoring.items()
    assert [is_scoring_current(stored_run.scoring, count) for count in (2, 3)] == [True, False]
    monkeypatch.setattr(type(ensembler("vote")), "version", 2)
    assert not is_scoring_current(stored_run.scoring, 2)


def test_score_run_keeps_added_method(stored_run):
    added = mean_scores(score_run(stored_run, {**all_methods(), "mine": ensembler("last")}, 2), "validation")
    rescored = mean_scores(score_run(stored_run, splits=2), "validation")
    assert rescored.loc["mine", "error"] == pytest.approx(added.loc["last", "error"])
    assert "mine" in stored_run.scoring["methods"]
    assert "right.validation.mine" in stored_run.analysis


def test_binary_metrics_include_roc_auc():
    positive, labels = np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1])
    assert metrics.compute_metrics(np.column_stack([1 - positive, positive]), labels)[0]["roc_auc"] == 0.75


def test_risk_coverage_matches_hand_calculation():
    probs = np.array([[0.6, 0.4], [0.1, 0.9], [0.8, 0.2], [0.3, 0.7]])
    assert metrics.compute_risk_coverage(probs, np.array([1, 1, 0, 0])) == pytest.approx([0, 0, 100 / 3, 50])


def test_quantized_logits_keep_prediction_and_probabilities():
    logits = 4 * np.random.default_rng(0).normal(size=(500, 3, 20))
    assert quantize_logits(np.array([0, np.log(1e-5) / 4, -99])).tolist() == [0, 128, 255]
    np.testing.assert_allclose(softmax(dequantize_logits(quantize_logits(logits))), softmax(logits), atol=0.01)
