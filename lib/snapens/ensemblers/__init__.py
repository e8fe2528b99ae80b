"""Ways to combine members: arrays in, arrays out. To add one, write its class and name it in ENSEMBLERS."""

from typing import Any

import numpy as np

from snapens.ensemblers.base import Ensembler
from snapens.ensemblers.buckets import Buckets
from snapens.ensemblers.gaussian import Gaussian, RandomMember
from snapens.ensemblers.greedy import Greedy
from snapens.ensemblers.local import Local
from snapens.ensemblers.pooled import Pooled
from snapens.ensemblers.selection import Average, Best, Last, LastK
from snapens.ensemblers.simplex import Simplex
from snapens.ensemblers.vote import Vote
from snapens.ensemblers.weighted import Weighted
from snapens.errors import make_choice_error

__all__ = ["ENSEMBLERS", "Ensembler", "ensembler", "fit_serving_weights"]

ENSEMBLERS: dict[str, type[Ensembler]] = {
    "best": Best,
    "last": Last,
    "average": Average,
    "last_k": LastK,
    "weighted": Weighted,
    "simplex": Simplex,
    "local": Local,
    "buckets": Buckets,
    "gaussian": Gaussian,
    "random": RandomMember,
    "vote": Vote,
    "greedy": Greedy,
    "pooled": Pooled,
}
RECOMMENDED = "pooled"


def ensembler(name: str = RECOMMENDED, **options: Any) -> Any:
    """Return a new, unfitted ensembler. `name` is a key of ENSEMBLERS, and `options` go to its constructor."""
    if name not in ENSEMBLERS:
        raise make_choice_error("ensembler", name, ENSEMBLERS)
    return ENSEMBLERS[name](**options)


def fit_serving_weights(member_count: int, fit_data: tuple[np.ndarray, np.ndarray] | None) -> tuple[np.ndarray, str]:
    """Return member weights and their space: the recommended ensembler's on (probs, labels), or the average's."""
    if fit_data is None:
        return np.full(member_count, 1 / member_count), Average.space
    fitted = ensembler().fit(*fit_data)
    return fitted.weights_, fitted.space
