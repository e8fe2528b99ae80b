import numpy as np
from scipy.sparse import csr_array

from snapens.ensemblers.base import Ensembler


def _compute_bucket_keys(probs: np.ndarray) -> np.ndarray:
    """The members' top classes, as one sortable value per example."""
    return probs.argmax(axis=2).astype(np.uint32, order="C").view(f"S{4 * probs.shape[1]}").ravel()


class Buckets(Ensembler):
    """Li and Xi's shortcut for `local`: the labels of the examples on which every member chose the same classes.

    The answer is (label counts + average) / (n + 1), so an unseen bucket gives the average.
    `hit_rate_` is the fraction of the latest queries that fell in a seen bucket.
    """

    def learn(self, probs: np.ndarray, labels: np.ndarray) -> None:
        self._bucket_keys, bucket = np.unique(_compute_bucket_keys(probs), return_inverse=True)
        shape = (len(self._bucket_keys) + 1, probs.shape[2])  # the last row stays empty, for unseen buckets
        self._counts = csr_array((np.ones(len(labels), np.float32), (bucket, labels)), shape=shape)

    def combine(self, probs: np.ndarray) -> np.ndarray:
        keys = _compute_bucket_keys(probs)
        nearest = np.minimum(np.searchsorted(self._bucket_keys, keys), len(self._bucket_keys) - 1)
        hit = self._bucket_keys[nearest] == keys
        self.hit_rate_ = float(hit.mean())
        return self._counts[np.where(hit, nearest, len(self._bucket_keys))].toarray() + probs.mean(axis=1)
