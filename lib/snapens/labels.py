"""The label encoder: integers, one-hot rows or strings to class indices."""

import re
import unicodedata

import numpy as np
from numpy.typing import ArrayLike

from snapens.errors import SnapensError


def flatten_labels(labels: ArrayLike, name: str = "labels") -> np.ndarray:
    """Return one integer, boolean or string per example. A one-hot DataFrame gives its column names."""
    values = np.asarray(labels)
    if values.dtype.kind in "OT":  # pandas strings and nullable types
        if any(value is None or str(value) in ("nan", "<NA>") for value in values.flat):
            raise SnapensError(f"Some {name} are missing.")
        values = np.array(values.tolist())
    if values.dtype.kind == "S":
        values = np.strings.decode(values)
    if values.ndim == 2 and values.shape[1] > 1:
        if not is_one_hot(values):
            raise SnapensError(f"The {name} have {values.shape[1]} columns, but are not one-hot rows.")
        return find_classes(labels)[values.argmax(axis=1)]
    if values.ndim not in (1, 2) or not values.size:
        raise SnapensError(f"The {name} must hold one class per example; got shape {values.shape}.")
    if values.dtype.kind == "f":
        if not (np.isfinite(values).all() and (values % 1 == 0).all()):
            raise SnapensError(f"The {name} hold NaN or fractions, but must be integers, one-hot rows or strings.")
        values = values.astype(np.int64)
    return values.ravel()


def is_one_hot(values: np.ndarray) -> bool:
    return bool(values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())


def find_classes(labels: ArrayLike) -> np.ndarray:
    """Return the sorted distinct labels, or one class per column of one-hot rows."""
    if np.ndim(labels) == 2 and np.shape(labels)[1] > 1:
        return np.array(list(getattr(labels, "columns", range(np.shape(labels)[1]))))
    return np.unique(flatten_labels(labels))


def normalize_class_name(name: object) -> str:
    """Return the form in which names are compared: NFC, case-folded, with 1.0 as 1 and True as 1."""
    text = unicodedata.normalize("NFC", str(name)).strip().casefold()
    if re.fullmatch(r"-?\d+\.0*(e\+?\d\d?)?", text):
        return str(int(float(text)))
    return {"true": "1", "false": "0"}.get(text, text)


def encode_labels(labels: ArrayLike, classes: np.ndarray, name: str = "labels") -> np.ndarray:
    """Return each label's index in `classes`.

    Labels match by value, then by normalized name. One-hot arrays are already indices, and so are integers if no
    class has a numeric name.
    """
    flat = flatten_labels(labels, name)
    keys = [normalize_class_name(value) for value in classes.tolist()]
    if np.size(labels) > len(flat) and not hasattr(labels, "columns"):
        if np.shape(labels)[1] != len(classes):
            raise SnapensError(f"The {name} have {np.shape(labels)[1]} one-hot columns for {len(classes)} classes.")
        return flat
    if flat.dtype.kind in "iu" and not any(key.lstrip("-").isdecimal() for key in keys):
        keys = list(map(str, range(len(classes))))
    indices = {key: index for index, key in enumerate(keys)}
    indices |= {value: index for index, value in enumerate(classes.tolist())}
    distinct, inverse = np.unique(flat, return_inverse=True)
    encoded = [indices.get(label, indices.get(normalize_class_name(label))) for label in distinct.tolist()]
    if None in encoded:
        shown = ", ".join(map(repr, classes[:10].tolist())) + (", ..." if len(classes) > 10 else "")
        label = distinct.tolist()[encoded.index(None)]
        raise SnapensError(f"The {name} hold {label!r}, which is not among the {len(classes)} classes ({shown}).")
    return np.array(encoded)[inverse]
