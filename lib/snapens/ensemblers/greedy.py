import numpy as np

from snapens.ensemblers.base import MemberWeights
from snapens.predictions import compute_floored_log, select_true_class


class Greedy(MemberWeights):
    """Forward selection with replacement for log-loss, keeping the best round (Caruana et al. 2004)."""

    def __init__(self, rounds: int = 25) -> None:
        self.rounds = rounds

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        likelihoods = select_true_class(probs, labels).astype(np.float64)
        counts = np.zeros(probs.shape[1])
        rounds = []
        for size in range(1, self.rounds + 1):
            losses = -compute_floored_log(((likelihoods @ counts)[:, None] + likelihoods) / size).mean(axis=0)
            counts[losses.argmin()] += 1
            rounds.append((losses.min(), counts / size))
        return min(rounds, key=lambda result: result[0])[1]
