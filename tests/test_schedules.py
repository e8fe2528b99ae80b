import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapens import SnapensError, cyclic_cosine
from snapens.schedules import Plan, count_epoch_steps, make_schedule
from snapens.settings import Settings


def test_cyclic_cosine_matches_paper_formula():
    expected = [0.1 / 2 * (math.cos(math.pi * ((t - 1) % 15600) / 15600) + 1) for t in range(1, 78001)]
    np.testing.assert_allclose(cyclic_cosine(np.arange(1, 78001), 78000, 5, 0.1), expected, atol=1e-15)
    assert cyclic_cosine(3, 8, 2, 0.1) == pytest.approx(0.05)


def test_schedule_keeps_snapshots_of_uneven_cycles():
    assert make_schedule("snapshot", 16, 5, 0.1).snapshots.tolist() == [3, 6, 9, 12, 16]


@given(st.integers(1, 20), st.integers(0, 300))
def test_schedule_decreases_and_restarts(cycles, spare):
    schedule = make_schedule("snapshot", cycles + spare, cycles, 0.3)
    pieces = np.split(schedule.rates, schedule.snapshots[:-1])
    assert len(pieces) == cycles
    assert all(piece[0] == 0.3 and (np.diff(piece) < 0).all() and piece[-1] > 0 for piece in pieces)


def test_single_schedule_has_one_cycle():
    schedule = make_schedule("single", 100, 5, 0.1)
    assert (np.diff(schedule.rates) < 0).all()
    assert schedule.snapshots.tolist() == [20, 40, 60, 80, 100]


def test_fge_schedule_decays_then_oscillates():
    schedule = make_schedule("fge", 40, 3, 1.0)
    assert schedule.snapshots.tolist() == [32, 36, 40]
    assert schedule.rates[[0, 16, 31]] == pytest.approx([1, 0.55, 0.1], abs=0.003)
    assert schedule.rates[32:] == pytest.approx([0.3, 0.5, 0.3, 0.1] * 2)


def test_reference_schedule_updates_per_epoch():
    schedule = Settings.parse({"recipe": "reference", "epochs": 4, "cycles": 2, "batch_size": 10}).plan(30)
    assert schedule.rates == pytest.approx(([0.1] * 3 + [0.05] * 3) * 2)


def test_reference_schedule_warms_up_in_first_tenth_of_an_epoch():
    rates = Settings.parse({"recipe": "reference", "epochs": 200}).plan(50_000).rates
    assert rates[[0, 1, 38, 389, 15_600]] == pytest.approx([0.1 / 39, 0.2 / 39, 0.1, 0.1, 0.1])


def test_epoch_drops_partial_batch():
    assert (count_epoch_steps(50_000, 128), count_epoch_steps(5, 128)) == (390, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cyclic_cosine(0, 10, 2, 0.1), "counts from 1"),
        (lambda: make_schedule("snapshot", 4, 5, 0.1), "1 to 4"),
        (lambda: make_schedule("fge", 100, 1, 0.1), "at least 2"),
        (lambda: make_schedule("snapshot", 10, 2, math.nan), "finite"),
        (lambda: Plan(np.ones(10), np.array([5, 9])), "end at len\\(rates\\)=10"),
    ],
)
def test_schedule_rejects_invalid_arguments(make, message):
    with pytest.raises(SnapensError, match=message):
        make()
