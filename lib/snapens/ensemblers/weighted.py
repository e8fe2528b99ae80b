import numpy as np

from snapens.ensemblers.base import MemberWeights, split_blocks
from snapens.predictions import select_true_class


class Weighted(MemberWeights):
    """Li and Xi's weighted average: least squares against one-hot labels. Weights may be negative."""

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        member_count = probs.shape[1]
        gram = np.zeros((member_count, member_count))
        for block in split_blocks(probs):
            columns = block.transpose(1, 0, 2).astype(np.float64, order="C").reshape(member_count, -1)
            gram += columns @ columns.T
        weights = np.linalg.lstsq(gram, select_true_class(probs, labels).sum(axis=0, dtype=np.float64), rcond=1e-13)[0]
        return weights / weights.sum() if weights.sum() > 1e-8 else np.full(member_count, 1 / member_count)
