"""What every ensembler shares: input validation and normalized output."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from snapens.errors import SnapensError
from snapens.labels import encode_labels, find_classes
from snapens.predictions import compute_floored_log, softmax, validate_probs

BLOCK_VALUES = 2**20


def validate_examples(probs: Any, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probabilities, the class indices and the classes: the DataFrames' columns, or the sorted labels."""
    members, classes = validate_probs(probs), find_classes(labels)
    if isinstance(probs, list | tuple) and hasattr(probs[0], "columns"):
        classes = np.array(sorted(probs[0].columns))
    elif len(classes) != members.shape[2] or classes.dtype.kind in "iub":
        classes = np.arange(members.shape[2])
    class_indices = encode_labels(labels, classes)
    if len(class_indices) != len(members):
        raise SnapensError(
            f"There are {len(class_indices)} labels, but probabilities of shape {members.shape}, "
            "which must be (examples, members, classes)."
        )
    return members, class_indices, classes


class Ensembler:
    """Combines (examples, members, classes) probabilities into (examples, classes).

    A subclass implements `combine`, and `learn` if it has parameters to fit. `probs` may also be a list with one
    (examples, classes) array or DataFrame per member.
    """

    version = 1  # increment it when a built-in method's output changes, so that stored runs are scored again
    _fitted_shape: tuple[int, ...] | None = None

    def fit(self, probs: ArrayLike, labels: ArrayLike) -> Self:
        """Fit to `labels` of shape (examples,): class indices, one-hot rows or strings."""
        members, class_indices, self.classes_ = validate_examples(probs, labels)
        self.learn(members, class_indices)
        self._fitted_shape = members.shape[1:]
        return self

    def predict_proba(self, probs: ArrayLike) -> np.ndarray:
        """Return probabilities of shape (examples, classes), in the order of `classes_`."""
        members = validate_probs(probs)
        if self._fitted_shape is None:
            raise SnapensError(f"Call fit on this {type(self).__name__} before predict_proba.")
        if members.shape[1:] != self._fitted_shape:
            raise SnapensError(f"Fitted on (members, classes) = {self._fitted_shape}; got shape {members.shape}.")
        combined = self.combine(members)
        return combined / combined.sum(axis=1, keepdims=True)

    def predict(self, probs: ArrayLike) -> np.ndarray:
        """Return the most probable class of each example."""
        indices = self.predict_proba(probs).argmax(axis=1)
        return self.classes_[indices]

    def learn(self, probs: np.ndarray, labels: np.ndarray) -> None:
        """Fit to validated probabilities and class indices."""

    def combine(self, probs: np.ndarray) -> np.ndarray:
        """Return a non-negative score for each class; `predict_proba` normalizes each row."""
        raise NotImplementedError


class MemberWeights(Ensembler):
    """An ensembler that is one weight per member, in a space. These can be exported."""

    space = "probability"
    weights_: np.ndarray

    def learn(self, probs: np.ndarray, labels: np.ndarray) -> None:
        self.weights_ = self.find_weights(probs, labels)

    def find_weights(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def combine(self, probs: np.ndarray) -> np.ndarray:
        return apply_weights(probs, self.weights_, self.space)


def apply_weights(probs: np.ndarray, member_weights: np.ndarray, space: str) -> np.ndarray:
    member_weights = member_weights.astype(probs.dtype)
    if space != "log":
        return np.maximum(member_weights @ probs, 0)
    return np.concatenate([softmax(member_weights @ compute_floored_log(block)) for block in split_blocks(probs)])


def split_blocks(probs: np.ndarray) -> list[np.ndarray]:
    """Split along the examples, so that temporary arrays stay small."""
    return np.array_split(probs, min(probs.size // BLOCK_VALUES + 1, len(probs)))


def compute_member_errors(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each member's error, in percent."""
    return 100 * (probs.argmax(axis=2) != labels[:, None]).mean(axis=0)
