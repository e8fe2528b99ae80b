import numpy as np

from snapens.ensemblers.base import Ensembler
from snapens.predictions import compute_floored_log

RIDGE = 1e-9  # a member that is always certain has zero variance


def _extract_features(probs: np.ndarray) -> np.ndarray:
    """One member's top log-probability, margin and entropy."""
    second, root = np.partition(probs, -2, axis=1)[:, -2:].T
    entropy = -np.einsum("ij,ij->i", probs, compute_floored_log(probs))
    return np.column_stack([compute_floored_log(root), root - second, entropy]).astype(np.float64)


class Gaussian(Ensembler):
    """Li and Xi's proposal: answer with the member whose correct predictions most resemble this one.

    A member with fewer than two correct predictions is never chosen. If that is all of them, the last one answers.
    """

    def learn(self, probs: np.ndarray, labels: np.ndarray) -> None:
        from sklearn.covariance import ledoit_wolf  # takes a second to import

        self._gaussians = {}
        for member, member_probs in enumerate(probs.transpose(1, 0, 2)):
            correct = _extract_features(member_probs)[member_probs.argmax(axis=1) == labels]
            if len(correct) >= 2:
                self._gaussians[member] = (correct.mean(axis=0), ledoit_wolf(correct)[0] + RIDGE * np.eye(3))

    def combine(self, probs: np.ndarray) -> np.ndarray:
        negative_log_likelihood = np.full(probs.shape[:2], np.inf)
        for member, (mean, covariance) in self._gaussians.items():
            offsets = _extract_features(probs[:, member]) - mean
            distances = (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=1)
            negative_log_likelihood[:, member] = distances + np.linalg.slogdet(covariance)[1]
        return probs[np.arange(len(probs)), -1 - negative_log_likelihood[:, ::-1].argmin(axis=1)]


class RandomMember(Ensembler):
    """A member drawn anew for each example: the level that `gaussian` must beat to show any skill."""

    def combine(self, probs: np.ndarray) -> np.ndarray:
        return probs[np.arange(len(probs)), np.random.default_rng(0).integers(probs.shape[1], size=len(probs))]
