from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers import make_noisy_members
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import entropy, multivariate_normal
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier

from snapens import SnapensError, ensembler
from snapens.ensemblers import ENSEMBLERS
from snapens.ensemblers.base import apply_weights
from snapens.ensemblers.early_exit import calibrate_threshold, run_early_exit

PROBS, LABELS = make_noisy_members(skill=[0.5, 1.5, 2.5])
QUERIES, _ = make_noisy_members(50, seed=1)
CASES = {
    "one member": make_noisy_members(members=1),
    "identical members": (PROBS[:, [1, 1, 1]], LABELS),
    "exact zeros": (np.eye(4)[PROBS.argmax(2)], LABELS),
    "a class missing": (PROBS, np.minimum(LABELS, 2)),
    "no mistakes": (np.eye(4)[LABELS][:, None].repeat(3, 1), LABELS),
    "only mistakes": (np.eye(4)[LABELS - 1][:, None].repeat(3, 1), LABELS),
    "2 classes": make_noisy_members(classes=2),
    "100 classes": make_noisy_members(classes=100),
    "one example": (PROBS[:1], LABELS[:1]),
    "half precision": (PROBS.astype(np.float16), LABELS[:, None]),
}


def fit_and_combine(name, probs=PROBS, labels=LABELS, queries=QUERIES, **options):
    return ensembler(name, **options).fit(probs, labels).predict_proba(queries)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ENSEMBLERS)
def test_ensembler_returns_probabilities(name, case):
    probs, labels = CASES[case]
    queries = np.concatenate([probs[:7], make_noisy_members(9, *probs.shape[1:])[0].astype(probs.dtype)])
    before = probs.copy()
    combined = fit_and_combine(name, probs, labels, queries)
    assert combined.shape == (len(queries), probs.shape[2])
    assert combined.min() >= 0
    np.testing.assert_allclose(combined.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(combined, fit_and_combine(name, probs, labels, queries))
    np.testing.assert_array_equal(probs, before)
    if case == "no mistakes":
        np.testing.assert_array_equal(combined[:7].argmax(1), labels[:7])


@pytest.mark.parametrize("name", ENSEMBLERS)
def test_ensembler_rejects_invalid_input(name):
    refusals = [
        ("logits", lambda: fit_and_combine(name, np.log(PROBS))),
        ("logits", lambda: fit_and_combine(name, queries=3 * QUERIES)),
        (r"\(examples, members, classes\)", lambda: fit_and_combine(name, PROBS[:, 0])),
        (r"\(examples, members, classes\)", lambda: fit_and_combine(name, PROBS.swapaxes(0, 1))),
        (r"\(examples, members, classes\)", lambda: fit_and_combine(name, PROBS.swapaxes(1, 2))),
        ("NaN", lambda: fit_and_combine(name, PROBS * np.nan)),
        ("hold 4", lambda: fit_and_combine(name, labels=LABELS + 1)),
        ("Fitted on", lambda: fit_and_combine(name, queries=QUERIES[:, :2])),
        ("Call fit", lambda: ensembler(name).predict_proba(QUERIES)),
    ]
    for message, call in refusals:
        with pytest.raises(SnapensError, match=message):
            call()


@given(st.sampled_from(sorted(ENSEMBLERS)), st.integers(0, 1000))
def test_ensembler_is_equivariant_to_class_order(name, seed):
    probs, labels = make_noisy_members(60, seed=seed)
    order = np.random.default_rng(seed).permutation(4)
    renumbered = fit_and_combine(name, probs[..., order], order.argsort()[labels], QUERIES[..., order])
    np.testing.assert_allclose(renumbered, fit_and_combine(name, probs, labels)[:, order], atol=1e-3)


def test_selection_matches_hand_calculation():
    # The first member is right three times and the others twice. Only the last two together are always right.
    true_class = np.array([[0.6, 0.9, 0.4], [0.6, 0.9, 0.4], [0.6, 0.4, 0.9], [0.0, 0.45, 0.6]])
    probs = np.stack([true_class, 1 - true_class], axis=2)
    labels = np.zeros(4, int)
    weights = {name: ensembler(name).fit(probs, labels).weights_.tolist() for name in ("best", "last", "last_k")}
    assert weights == {"best": [1, 0, 0], "last": [0, 0, 1], "last_k": [0, 0.5, 0.5]}
    np.testing.assert_allclose(fit_and_combine("average"), QUERIES.mean(1))
    np.testing.assert_allclose(fit_and_combine("last_k", k=2), QUERIES[:, 1:].mean(1))


def test_weighted_matches_linear_regression():
    probs = np.concatenate([PROBS, PROBS[:, :1], make_noisy_members(members=1, skill=-2)[0]], axis=1)
    fitted = LinearRegression(fit_intercept=False).fit(probs.swapaxes(1, 2).reshape(-1, 5), np.eye(4)[LABELS].ravel())
    assert fitted.coef_.min() < 0
    expected = np.maximum(fitted.coef_ @ probs, 0)
    np.testing.assert_allclose(
        fit_and_combine("weighted", probs, queries=probs), expected / expected.sum(1, keepdims=True)
    )
    np.testing.assert_allclose(ensembler("weighted").fit(probs, LABELS).weights_, fitted.coef_ / fitted.coef_.sum())
    assert ensembler("weighted").fit(*CASES["only mistakes"]).weights_ == pytest.approx([1 / 3] * 3)


def test_simplex_matches_expectation_maximization():
    probs, labels = make_noisy_members(skill=[0.3, 1, 1.2])
    likelihoods, weights = probs[np.arange(200), :, labels], np.full(3, 1 / 3)
    for _ in range(3000):
        weights = (likelihoods * weights / (likelihoods @ weights)[:, None]).mean(0)
    np.testing.assert_allclose(ensembler("simplex").fit(probs, labels).weights_, weights, atol=1e-4)


def test_local_matches_kernel_neighbours(monkeypatch):
    monkeypatch.setattr("snapens.ensemblers.local.EXAMPLES_PER_BLOCK", 37)
    monkeypatch.setattr("snapens.ensemblers.local.QUERIES_PER_BLOCK", 16)
    neighbours = KNeighborsClassifier(200, weights=lambda distance: np.exp(-(distance**2)))
    expected = neighbours.fit(PROBS.reshape(200, -1), LABELS).predict_proba(QUERIES.reshape(50, -1))
    np.testing.assert_allclose(fit_and_combine("local"), expected, atol=1e-6)


def test_local_avoids_underflow():
    probs = np.eye(3)[[0, 1]][:, None].repeat(500, axis=1)
    far = np.tile([0.0, 0.01, 0.99], (1, 500, 1))
    np.testing.assert_allclose(
        fit_and_combine("local", probs, [0, 1], far), [[np.exp(-10), 1, 0]], atol=1e-6, rtol=1e-3
    )


def test_buckets_matches_label_counts():
    counts = Counter((*root, label) for root, label in zip(PROBS.argmax(2), LABELS, strict=True))
    actual = np.array([[counts[(*root, label)] for label in range(4)] for root in QUERIES.argmax(2)])
    buckets = ensembler("buckets").fit(PROBS, LABELS)
    expected = (actual + QUERIES.mean(1)) / (actual.sum(1, keepdims=True) + 1)
    np.testing.assert_allclose(buckets.predict_proba(QUERIES), expected)
    assert 0 < buckets.hit_rate_ == actual.any(1).mean() < 1


def test_gaussian_selects_likeliest_member():
    def extract_features(probs):
        ranked = np.sort(probs)
        return np.column_stack([np.log(ranked[:, -1]), ranked[:, -1] - ranked[:, -2], entropy(probs, axis=1)])

    densities = []
    for member in range(3):
        fitted = LedoitWolf().fit(extract_features(PROBS[PROBS[:, member].argmax(1) == LABELS, member]))
        densities.append(
            multivariate_normal(fitted.location_, fitted.covariance_).logpdf(extract_features(QUERIES[:, member]))
        )
    np.testing.assert_allclose(fit_and_combine("gaussian"), QUERIES[np.arange(50), np.argmax(densities, axis=0)])


def test_random_selects_members_uniformly():
    probs = np.tile(np.eye(3), (3000, 1, 1))
    np.testing.assert_allclose(fit_and_combine("random", probs, np.zeros(3000), probs).mean(0), 1 / 3, atol=0.03)


def test_vote_breaks_ties_by_average():
    probs = np.array([[[0.5, 0.4, 0.1], [0.5, 0.4, 0.1], [0, 1, 0]], [[0.4, 0.3, 0.3], [0.3, 0.4, 0.3], [0, 0, 1]]])
    combined = fit_and_combine("vote", probs, [0, 0], probs)
    assert combined.argmax(1).tolist() == [0, 2]
    assert combined[0] == pytest.approx(np.array([2 + 1 / 3, 1 + 0.6, 0.2 / 3]) / 4)


def test_greedy_matches_forward_selection():
    probs, labels = make_noisy_members(skill=[0.3, 1.1, 1.2])
    chosen, rounds = [], []
    for _ in range(25):
        chosen.append(min(range(3), key=lambda member: log_loss(labels, probs[:, [*chosen, member]].mean(1))))
        rounds.append(list(chosen))
    best = min(rounds, key=lambda members: log_loss(labels, probs[:, members].mean(1)))
    np.testing.assert_allclose(fit_and_combine("greedy", probs, labels), QUERIES[:, best].mean(1))


def test_pooled_minimizes_penalized_log_loss():
    pooled = ensembler()

    def compute_loss(weights):
        fit = -log_softmax(weights @ np.log(PROBS), axis=1)[np.arange(200), LABELS].sum()
        spread = 3 * np.square(weights - weights.mean()).sum()
        return fit + (pooled.uniformity_penalty * spread + pooled.sum_penalty * (weights.sum() - 1) ** 2) / 2

    expected = minimize(compute_loss, np.ones(3), method="Nelder-Mead", bounds=[(0, None)] * 3).x
    np.testing.assert_allclose(pooled.fit(PROBS, LABELS).weights_, expected, atol=2e-3)
    np.testing.assert_allclose(
        pooled.predict_proba(QUERIES), np.exp(log_softmax(expected @ np.log(QUERIES), 1)), atol=5e-3
    )


@pytest.mark.parametrize("members", [3, 20])
@pytest.mark.parametrize("examples", [40, 2000])
def test_pooled_beats_averaging_on_unequal_members(members, examples):
    probs, labels = make_noisy_members(examples + 4000, members, 10, skill=np.linspace(0, 1.5, members))
    fit_data, queries, true_labels = (probs[:examples], labels[:examples]), probs[examples:], labels[examples:]
    ours, average = ensembler().fit(*fit_data).predict_proba(queries), queries.mean(1)
    assert log_loss(true_labels, ours) < log_loss(true_labels, average)
    assert (ours.argmax(1) != true_labels).mean() < (average.argmax(1) != true_labels).mean()


def test_ensembler_accepts_data_frames_and_text_labels():
    names = np.array(["ant", "bee", "cat", "dog"])
    frames = [pd.DataFrame(PROBS[:, member], columns=names).iloc[:, :: (-1) ** member] for member in range(3)]
    fitted = ensembler("weighted").fit(frames, pd.Series(names[LABELS]))
    np.testing.assert_allclose(fitted.predict_proba(frames), fit_and_combine("weighted", queries=PROBS))
    np.testing.assert_array_equal(
        fitted.predict(frames), names[fitted.predict_proba(list(PROBS.swapaxes(0, 1))).argmax(1)]
    )


def exit_by_loop(probs, weights, space, threshold):
    """One example at a time, from the definition."""
    for count in range(1, len(weights) + 1):
        scaled = weights[-count:] * weights.sum() / weights[-count:].sum()
        running = np.exp(log_softmax(scaled @ np.log(probs[-count:]))) if space == "log" else scaled @ probs[-count:]
        if np.diff(np.sort(running)[-2:]) > threshold:
            break
    return running.argmax(), count


@given(st.integers(0, 1000), st.sampled_from(["probability", "log"]))
def test_early_exit_matches_loop_and_is_exact_without_threshold(seed, space):
    probs = make_noisy_members(100, 4, seed=seed, skill=2)[0]
    weights = np.random.default_rng(seed).dirichlet(np.ones(4))
    exact, _ = run_early_exit(lambda member, rows: probs[rows, member], 100, weights, space, None)
    np.testing.assert_array_equal(exact.argmax(1), apply_weights(probs, weights, space).argmax(1))
    combined, counts = run_early_exit(lambda member, rows: probs[rows, member], 100, weights, space, 0.4)
    expected = np.array([exit_by_loop(example, weights, space, 0.4) for example in probs])
    np.testing.assert_array_equal(combined.argmax(1), expected[:, 0])
    assert (counts <= expected[:, 1]).all() and counts.mean() < 4


@pytest.mark.parametrize("space", ["probability", "log"])
def test_calibrated_threshold_is_lowest_within_tolerance(space):
    probs, weights = make_noisy_members(3000, 4, skill=2)[0].astype(np.float32), np.array([0.1, 0, 0.4, 0.5])
    threshold, full = calibrate_threshold(probs, weights, space), apply_weights(probs, weights, space).argmax(1)

    def count_changed(value):
        return (
            run_early_exit(lambda member, rows: probs[rows, member], 3000, weights, space, value)[0].argmax(1) != full
        ).sum()

    assert count_changed(threshold) <= 3 < min(map(count_changed, np.linspace(0, threshold - 1e-5, 30)))
