"""Schedules: the learning rate at every step, and the steps after which a snapshot is taken."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from snapens.errors import SnapensError, make_choice_error

MAX_STEPS = 20_000_000
MAX_CYCLES = 100


@dataclass(frozen=True, eq=False)
class Plan:
    """A schedule.

    Args:
        rates: Shape (steps,). `rates[t - 1]` is the learning rate of step t.
        snapshots: Strictly increasing steps, counted from 1, that end at `len(rates)`.
        reinitialize: Whether the network gets new initial weights after each snapshot.
    """

    rates: np.ndarray
    snapshots: np.ndarray
    reinitialize: bool = False

    def __post_init__(self) -> None:
        if not (np.isfinite(self.rates).all() and np.min(self.rates) >= 0):
            raise SnapensError(f"`rates` must be finite and non-negative; got a minimum of {np.min(self.rates)}.")
        if np.diff(self.snapshots, prepend=0).min() < 1 or self.snapshots[-1] != len(self.rates):
            raise SnapensError(
                f"`snapshots` must be strictly increasing and end at len(rates)={len(self.rates)}; "
                f"got {np.asarray(self.snapshots).tolist()}."
            )

    def hold_learning_rates(self, steps: int) -> "Plan":
        """Return the schedule with the learning rate updated only every `steps` steps."""
        return replace(self, rates=self.rates[np.arange(len(self.rates)) // steps * steps])

    def add_warmup(self, step_count: int) -> "Plan":
        """Return the schedule with its first `step_count` learning rates scaled by a linear ramp."""
        ramp = np.minimum(np.arange(1, len(self.rates) + 1) / max(step_count, 1), 1)
        return replace(self, rates=self.rates * ramp)


def count_epoch_steps(example_count: int, batch_size: int) -> int:
    """A last, partial batch is dropped, unless it is the only one."""
    return max(example_count // batch_size, 1)


def compute_cycle_ends(total_steps: int, cycles: int) -> np.ndarray:
    if not 1 <= total_steps <= MAX_STEPS:
        raise SnapensError(f"A run has 1 to {MAX_STEPS:,} steps, not {total_steps:,}. Change epochs or batch_size.")
    max_cycles = min(total_steps, MAX_CYCLES)
    if cycles not in range(1, max_cycles + 1):
        raise SnapensError(f"cycles must be from 1 to {max_cycles} for a run of {total_steps:,} steps; got {cycles}.")
    return np.arange(1, cycles + 1) * total_steps // cycles


def cyclic_cosine(t: ArrayLike, total_steps: int, cycles: int, alpha0: float) -> np.ndarray:
    """Return the learning rate at steps `t` (any shape, counted from 1) of `cycles` cosine cycles from `alpha0`.

    Cycle m ends at step ⌊m · total_steps / cycles⌋, and is annealed over its own length.
    """
    steps = np.asarray(t)
    ends = compute_cycle_ends(total_steps, cycles)
    if steps.min() < 1 or steps.max() > total_steps:
        raise SnapensError(f"t counts from 1 to total_steps, here {total_steps}.")
    cycle = np.searchsorted(ends, steps)
    start = np.append(0, ends)[cycle]
    return alpha0 / 2 * (np.cos(np.pi * (steps - 1 - start) / (ends[cycle] - start)) + 1)


def _make_snapshot_schedule(total_steps: int, cycles: int, alpha0: float) -> Plan:
    ends = compute_cycle_ends(total_steps, cycles)
    return Plan(cyclic_cosine(np.arange(1, total_steps + 1), total_steps, cycles, alpha0), ends)


def _make_single_schedule(total_steps: int, cycles: int, alpha0: float) -> Plan:
    return replace(_make_snapshot_schedule(total_steps, 1, alpha0), snapshots=compute_cycle_ends(total_steps, cycles))


def _make_independent_schedule(total_steps: int, cycles: int, alpha0: float) -> Plan:
    return replace(_make_snapshot_schedule(total_steps, cycles, alpha0), reinitialize=True)


def _make_fge_schedule(total_steps: int, cycles: int, alpha0: float) -> Plan:
    """After Garipov et al. 2018: one long decay to α₀/10, then short triangles up to α₀/2."""
    first = total_steps * 4 // 5
    max_cycles = (total_steps - first) // 2 + 1
    if not 2 <= cycles <= max_cycles:
        raise SnapensError(
            f"strategy='fge' needs at least 2 cycles, and at most {max_cycles} in {total_steps:,} steps; got {cycles}."
        )
    low = alpha0 / 10
    ends = np.append(first, first + compute_cycle_ends(total_steps - first, cycles - 1))
    corners = np.interp(np.arange(2 * cycles - 1) / 2, np.arange(cycles), ends)
    triangles = np.interp(np.arange(first, total_steps) + 1, corners, np.resize([low, alpha0 / 2], len(corners)))
    return Plan(np.append(low + _make_snapshot_schedule(first, 1, alpha0 - low).rates, triangles), ends)


def _make_linear_schedule(total_steps: int, cycles: int, alpha0: float) -> Plan:
    """A linear decay, with the snapshots in its last fifth."""
    lead = (total_steps - compute_cycle_ends(total_steps, cycles)) // 5
    ends = total_steps - np.maximum(lead, np.arange(cycles)[::-1])
    return Plan(alpha0 * (1 - np.arange(total_steps) / total_steps), ends)


STRATEGIES = {
    "snapshot": _make_snapshot_schedule,
    "single": _make_single_schedule,
    "independent": _make_independent_schedule,
    "fge": _make_fge_schedule,
    "linear": _make_linear_schedule,
}


def make_schedule(strategy: str, total_steps: int, cycles: int, alpha0: float) -> Plan:
    if strategy not in STRATEGIES:
        raise make_choice_error("strategy", strategy, STRATEGIES)
    if not 0 < alpha0 < np.inf:
        raise SnapensError(f"alpha0 must be finite and positive; got {alpha0}.")
    return STRATEGIES[strategy](total_steps, cycles, alpha0)
