import numpy as np
from scipy.optimize import minimize

from snapens.ensemblers.base import MemberWeights
from snapens.predictions import FLOOR, select_true_class


class Simplex(MemberWeights):
    """The mixture of members with the least log-loss, as in titu1994/Snapshot-Ensembles."""

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        likelihoods = np.maximum(select_true_class(probs, labels), FLOOR).astype(np.float64)
        member_count = probs.shape[1]

        def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            # Adding Σw puts the minimum at Σw = 1, so bounds are the only constraint.
            mixture = likelihoods @ weights
            return weights.sum() - np.log(mixture).mean(), 1 - (1 / mixture) @ likelihoods / len(labels)

        start, bounds = np.full(member_count, 1 / member_count), [(1e-12, None)] * member_count
        weights = minimize(compute_objective, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-12).x
        return weights / weights.sum()
