import numpy as np

from snapens.ensemblers.base import Ensembler

QUERIES_PER_BLOCK, EXAMPLES_PER_BLOCK = 1024, 4096
NEGLIGIBLE = 1e-12  # products of smaller values are denormal, which some CPUs multiply 2.5 times slower


def _flatten_examples(probs: np.ndarray) -> np.ndarray:
    """Each example as one float32 row, with a spare last column."""
    points = np.ones((len(probs), probs[0].size + 1), np.float32)
    points[:, :-1] = probs.reshape(len(probs), -1)
    points *= points >= NEGLIGIBLE
    return points


class Local(Ensembler):
    """Li and Xi's locally weighted method, exact: the fitting labels, weighted by exp(-Σᵢ ‖pᵢ(a) - pᵢ(b)‖²)."""

    def learn(self, probs: np.ndarray, labels: np.ndarray) -> None:
        order = np.argsort(labels, kind="stable")
        self._blocks = []
        for rows in np.array_split(order, -(-len(order) // EXAMPLES_PER_BLOCK)):
            # -‖a - b‖² = 2a·b - ‖b‖² - ‖a‖², and the last term cancels, so one product gives the exponent.
            points = _flatten_examples(probs[rows])
            points[:, -1] = -np.einsum("ij,ij->i", points[:, :-1], points[:, :-1]) / 2
            self._blocks.append((2 * points, *np.unique(labels[rows], return_index=True)))

    def combine(self, probs: np.ndarray) -> np.ndarray:
        blocks = range(0, len(probs), QUERIES_PER_BLOCK)
        return np.concatenate([self._compute_votes(probs[start : start + QUERIES_PER_BLOCK]) for start in blocks])

    def _compute_votes(self, probs: np.ndarray) -> np.ndarray:
        queries = _flatten_examples(probs)
        votes = np.zeros((len(probs), probs.shape[2]))
        peak = np.full((len(probs), 1), -np.inf, np.float32)  # subtracted, so that no row underflows to 0/0
        for points, classes, starts in self._blocks:
            exponents = queries @ points.T
            previous, peak = peak, np.maximum(peak, exponents.max(axis=1, keepdims=True))
            exponents -= peak
            votes *= np.exp(previous - peak)
            votes[:, classes] += np.add.reduceat(np.exp(exponents, out=exponents), starts, axis=1)
        return votes
