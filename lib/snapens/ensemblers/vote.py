import numpy as np

from snapens.ensemblers.base import Ensembler


class Vote(Ensembler):
    """Plurality vote. The members' average counts as one more, divided vote, which only ever breaks ties."""

    def combine(self, probs: np.ndarray) -> np.ndarray:
        votes = probs.mean(axis=1)
        for choices in probs.argmax(axis=2).T:
            votes[np.arange(len(probs)), choices] += 1
        return votes
