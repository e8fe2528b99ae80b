"""Matching each member's columns to the classes, and verifying the match against the labels."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from snapens.errors import SnapensError
from snapens.files import validate_memory
from snapens.labels import encode_labels, normalize_class_name
from snapens.prediction_files.sources import Source

MIN_CLASS_EXAMPLES = 5
MAX_VERIFIED_EXAMPLES = 100_000
MAX_PERMUTATION_GAIN = 0.1


def sort_class_names(values: Any) -> list[str]:
    """Return the distinct values as strings, in numeric order if all are integers."""
    names = {normalize_class_name(value): str(value) for value in np.unique(values)[::-1].tolist()}
    if all(key.lstrip("-").isdecimal() for key in names):
        return [names[key] for key in sorted(names, key=int)]
    return sorted(names.values())


def _strip_affixes(keys: Sequence[str]) -> list[str]:
    """Remove what all headers share up to a separator, such as `prob_` or `p(` and `)`."""
    prefix = re.sub(r"[^\W_]*$", "", os.path.commonprefix(keys))  # noqa: RUF071
    suffix = re.sub(r"[^\W_]*$", "", os.path.commonprefix([key[::-1] for key in keys]))[::-1]  # noqa: RUF071
    return [normalize_class_name(key.removeprefix(prefix).removesuffix(suffix)) for key in keys]


def _find_named_class(header: str, keys: Sequence[str]) -> str | None:
    """Return the one class whose name the header contains as a word. Of `churn` and `not_churn`, the longer wins."""
    words = " {} ".format(" ".join(re.findall(r"[^\W_]+", header)))
    matches = [key for key in keys if " {} ".format(" ".join(re.findall(r"[^\W_]+", key))) in words]
    matches = [key for key in matches if not any(key != other and key in other for other in matches)]
    return matches[0] if len(matches) == 1 else None


def _name_columns(headers: Sequence[Any] | None, keys: Sequence[str]) -> list[str] | list[int] | None:
    """Return each column's class name; or its rank, if the headers only number the columns; or None without headers."""
    if headers is None or not isinstance(headers[0], str):
        return None
    names = list(map(normalize_class_name, headers))
    stripped = _strip_affixes(names)
    for candidate in (names, stripped):
        if keys and set(keys) <= set(candidate):
            return candidate
    contained = [_find_named_class(name, keys) for name in names] if len(keys) == len(names) < 200 else []
    if contained and set(contained) == set(keys):
        return list(map(str, contained))
    numbers = [re.fullmatch(r"([^\W\d]*)(\d+)", name) for name in stripped]
    if all(numbers) and len({match[1] for match in numbers if match}) == 1:
        digits = [str(int(match[2])) for match in numbers if match]
        return digits if keys and set(keys) <= set(digits) else np.argsort(np.argsort(list(map(int, digits)))).tolist()
    return stripped


def resolve_classes(sources: Sequence[Source], labels: np.ndarray | None) -> list[str]:
    """Return the class names in the order that headerless columns follow. Headers may add classes that no label has."""
    votes = [source.values.astype(str).ravel() for source in sources if source.kind == "classes"]
    observed = (
        sort_class_names(labels) if labels is not None else sort_class_names(np.concatenate(votes)) if votes else []
    )
    keys = list(map(normalize_class_name, observed))
    wide = [source for source in sources if source.values.shape[2] > 1]
    if not wide:
        return observed if len(observed) > 1 else ["0", "1"]
    width = wide[0].values.shape[2]
    stated = [
        names
        for one in wide
        if (names := _name_columns(one.groups and one.groups[0], keys)) and isinstance(names[0], str)
    ]
    stated.sort(key=lambda names: all(str(name).isdecimal() for name in names))  # prefer real names to numbers
    are_indices = set(keys) <= set(map(str, range(width)))
    if stated and set(keys) <= set(stated[0]):
        return observed if len(keys) == width else sort_class_names(stated[0])
    if stated and are_indices:  # the labels are indices into the named columns
        if any(names != stated[0] and set(names) == set(stated[0]) for names in stated):
            raise SnapensError(
                "The labels are indices, and the members order their classes differently. Use class names as labels."
            )
        return list(map(str, stated[0]))
    if len(keys) != width and not are_indices:
        raise SnapensError(
            f"There are {len(keys)} distinct labels ({', '.join(observed[:12])}) for the {width} columns of "
            f"{wide[0].name}. "
            "Name the classes in a header, or select the columns with --columns."
        )
    return observed if len(keys) == width else list(map(str, range(width)))


def match_columns(source: Source, member: int, classes: Sequence[str]) -> list[int]:
    """Return the class index of each of a member's columns."""
    keys = list(map(normalize_class_name, classes))
    headers = source.groups and source.groups[member]
    width = source.values.shape[2]
    if width == 1:
        if len(classes) != 2:
            raise SnapensError(
                f"{source.name} has one probability per member ({source.groups}), but there are {len(classes)} "
                "classes. A class's columns must sum to 1; select them with --columns."
            )
        # Among several models' columns, `model_0` is no class name.
        names = [key for key in keys if source.values.shape[1] == 1 or not key.isdecimal()]
        named = headers and isinstance(headers[0], str) and _find_named_class(normalize_class_name(headers[0]), names)
        return [keys.index(named) if named else 1]
    if width != len(classes):
        raise SnapensError(
            f"{source.name} has {width} classes {headers or ''}, not {len(classes)}. Select the columns with --columns."
        )
    columns = _name_columns(headers, keys) or list(range(width))
    if isinstance(columns[0], str) and sorted(columns) != sorted(keys):
        raise SnapensError(f"The columns of {source.name} name different classes: {headers}, not {list(classes)}.")
    indices = {key: index for index, key in enumerate(keys)}
    return [indices[name] if isinstance(name, str) else name for name in columns]


def get_member_probs(source: Source, member: int, classes: Sequence[str]) -> np.ndarray:
    """Return (examples, classes) probabilities. Predicted classes become one-hot rows."""
    values = source.values[:, member]
    if source.kind == "classes":
        validate_memory(4 * len(values) * len(classes), source.name, "Are these predicted classes?")
        return np.eye(len(classes), dtype=np.float32)[
            encode_labels(values, np.array(classes), f"predictions of {source.name}")
        ]
    indices = match_columns(source, member, classes)
    if len(indices) == 1:
        return np.hstack([1 - values, values] if indices[0] else [values, 1 - values])
    return values if indices == sorted(indices) else values[:, np.argsort(indices)]


def compute_chance_ceiling(predicted: np.ndarray, labels: np.ndarray, class_count: int) -> float:
    """Return an accuracy that predictions unrelated to the labels do not reach: four standard errors above chance."""
    chance = (np.bincount(labels, minlength=class_count) / len(labels))[predicted].mean()
    return float(chance + 4 * np.sqrt(chance * (1 - chance) / len(labels)))


def verify_member(name: str, probs: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
    """Raise if the values contradict the order in which rows or columns were matched."""
    stride = len(labels) // MAX_VERIFIED_EXAMPLES + 1
    probs, labels = probs[::stride], labels[::stride]
    predicted, confidence = probs.argmax(axis=1), float(probs.max(axis=1).mean())
    accuracy, ceiling = float((predicted == labels).mean()), compute_chance_ceiling(predicted, labels, len(classes))
    if accuracy <= ceiling < confidence - 0.15:
        raise SnapensError(
            f"{name} has mean confidence {confidence:.2f} but accuracy {accuracy:.2f}, which is no better than chance. "
            "Check that its row and class order match the labels."
        )
    present = np.flatnonzero(np.bincount(labels) >= MIN_CLASS_EXAMPLES)
    mean_probs = np.array([probs[labels == label].mean(axis=0) for label in present]).reshape(-1, len(classes))
    rows, best = linear_sum_assignment(mean_probs, maximize=True)
    moved = rows[best != present]
    gains = mean_probs[moved, best[moved]] - mean_probs[moved, present[moved]]
    # A rare class's mean is noisy, so the gain must also exceed three standard errors of at most 0.5 / √n.
    if len(moved) and gains.mean() > MAX_PERMUTATION_GAIN + 1.5 / np.sqrt(np.bincount(labels)[present[moved]].sum()):
        first = moved[gains.argmax()]
        raise SnapensError(
            f"{name}: the column that was read as class {classes[best[first]]!r} fits the label "
            f"{classes[present[first]]!r}, "
            "so its classes are in another order than the labels'. Name each column's class in a header."
        )
