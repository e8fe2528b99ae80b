"""Ensemblers that choose members, and weight the chosen ones alike."""

import numpy as np

from snapens.ensemblers.base import MemberWeights, compute_member_errors
from snapens.errors import SnapensError


def _make_last_k_weights(count: int, member_count: int) -> np.ndarray:
    return (np.arange(member_count) >= member_count - count) / count


class Average(MemberWeights):
    """The mean of all members (Huang et al. 2017)."""

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return _make_last_k_weights(probs.shape[1], probs.shape[1])


class Last(MemberWeights):
    """The last member alone."""

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return _make_last_k_weights(1, probs.shape[1])


class Best(MemberWeights):
    """The member with the lowest error on the fitting examples; on a tie, the latest."""

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.eye(probs.shape[1])[::-1][compute_member_errors(probs, labels)[::-1].argmin()]


def sum_last_members(probs: np.ndarray) -> np.ndarray:
    """Along the member axis: the last member, the sum of the last two, and so on."""
    sums = probs[:, ::-1].copy()
    for member in range(1, sums.shape[1]):
        sums[:, member] += sums[:, member - 1]
    return sums


class LastK(MemberWeights):
    """The mean of the last k members. Unless given, k has the lowest error; on a tie, the largest."""

    def __init__(self, k: int | None = None) -> None:
        self.k = k

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        member_count = probs.shape[1]
        if self.k is None:
            return _make_last_k_weights(
                member_count - int(compute_member_errors(sum_last_members(probs), labels)[::-1].argmin()), member_count
            )
        if self.k not in range(1, member_count + 1):
            raise SnapensError(f"k must be from 1 to the number of members, {member_count}; got {self.k}.")
        return _make_last_k_weights(self.k, member_count)
