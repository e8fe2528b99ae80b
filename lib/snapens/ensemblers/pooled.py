import numpy as np
from scipy.optimize import minimize

from snapens.ensemblers.base import MemberWeights
from snapens.predictions import compute_floored_log, select_true_class


def fit_log_weights(logs: np.ndarray, labels: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """The w ≥ 0 that minimize the summed log-loss of softmax(Σ wᵢ logsᵢ), plus (w - u)ᵀ penalty (w - u) / 2.

    u holds the equal weights that sum to 1.
    """
    example_count, member_count, class_count = logs.shape
    equal = np.full(member_count, 1 / member_count)
    # Measured from the true class, the loss is one logsumexp, and keeps its precision in float32.
    gaps = (logs - select_true_class(logs, labels)[:, :, None]).transpose(1, 0, 2).reshape(member_count, -1)

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = (weights.astype(gaps.dtype) @ gaps).reshape(example_count, class_count)
        peak = scores.max(axis=1, keepdims=True)
        scores -= peak
        totals = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
        scores /= totals
        penalty_gradient = penalty @ (weights - equal)
        loss = (peak + np.log(totals)).sum(dtype=np.float64) + (weights - equal) @ penalty_gradient / 2
        return loss / example_count, (gaps @ scores.ravel() + penalty_gradient) / example_count

    options = {"ftol": 1e-7, "maxls": 8}
    return minimize(
        compute_objective, equal, jac=True, bounds=[(0, None)] * member_count, method="L-BFGS-B", options=options
    ).x


class Pooled(MemberWeights):
    """softmax(Σ wᵢ log pᵢ) with w ≥ 0, which weights and calibrates at once. The recommended ensembler.

    A Gaussian prior keeps few examples from overfitting: `uniformity_penalty` pulls the weights toward each other, and
    `sum_penalty` pulls their sum toward 1. Both matter less as examples are added.
    """

    space = "log"

    def __init__(self, uniformity_penalty: float = 3, sum_penalty: float = 16) -> None:
        self.uniformity_penalty, self.sum_penalty = uniformity_penalty, sum_penalty

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        member_count = probs.shape[1]
        penalty = self.uniformity_penalty * (member_count * np.eye(member_count) - 1) + self.sum_penalty
        return fit_log_weights(compute_floored_log(probs), labels, penalty)
