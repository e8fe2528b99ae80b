"""What one file, array or DataFrame holds. Columns are chosen by option, or by what their values prove."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snapens.errors import SnapensError
from snapens.files import read_arrays, translate_read_errors
from snapens.labels import flatten_labels, is_one_hot
from snapens.prediction_files.tables import ID_NAMES, LABEL_NAMES, detect_layout, read_table
from snapens.predictions import SUM_TOLERANCE, softmax

ARRAY_NAMES = ("probs", "probabilities", "predictions", "logits")
SAMPLE_ROW_COUNT = 5000
READ_HINT = "Predictions and labels are .npy, .npz or UTF-8 CSV files."


@dataclass(frozen=True)
class ReadOptions:
    logits: bool = False
    columns: Sequence[str] | None = None
    label_column: str | None = None
    id_column: str | None = None


@dataclass(eq=False)
class Source:
    name: str
    values: np.ndarray  # (examples, members, columns): probabilities, or one column of predicted classes
    kind: str = "probabilities"  # as stored: or "percentages", "logits", "classes", "labels"
    groups: list[list[Any]] | None = None  # each member's column names; integers mean that there is no header
    ids: pd.Series | None = None
    others: dict[Any, np.ndarray] = field(default_factory=dict)  # the columns that may hold labels
    layout: dict[str, Any] | None = None  # of a CSV file


def estimate_bytes(path: Path) -> int:
    """Return about how much memory the file's content takes, without reading it."""
    with translate_read_errors(path, READ_HINT):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return sum(entry.file_size for entry in archive.infolist())
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r")
            return max(array.nbytes, 4 * array.size)
        return 2 * path.stat().st_size


def _has_row_sum(values: np.ndarray, total: float) -> bool:
    """Whether the last axis holds non-negative values with this sum, to within their rounding."""
    sample = values[:100] / total
    decimals = next((count for count in (1, 2, 3, 4) if np.allclose(sample, sample.round(count), rtol=0, atol=1e-7)), 9)
    tolerance = np.clip(values.shape[-1] * 0.5 * 10.0**-decimals + 1e-6, SUM_TOLERANCE, 0.5)
    return bool(
        values.shape[-1] > 1 and values.min() >= 0 and np.abs(values.sum(axis=-1) / total - 1).max() <= tolerance
    )


def _convert_scores(name: str, values: np.ndarray, may_be_logits: bool) -> tuple[np.ndarray, str]:
    """Return (examples, members, columns) probabilities, and the kind of the stored values."""
    values = values.astype(np.result_type(values, np.float32), copy=False)
    if not np.isfinite([values.min(), values.max()]).all():
        raise SnapensError(
            f"{name}: example {np.isfinite(values).all(axis=(1, 2)).argmin() + 1} has a missing or infinite value."
        )
    for kind, total in (("probabilities", 1), ("percentages", 100)):
        if _has_row_sum(values, total):
            return values / values.sum(axis=2, keepdims=True), kind
    is_bounded = values.min() >= 0 and values.max() <= 1
    if is_bounded and values.shape[2] == 1:
        return values, "probabilities"
    if may_be_logits and (values.min() < 0 or (not is_bounded and values.shape[2] > 1)):
        return softmax(values) if values.shape[2] > 1 else softmax(np.dstack([0 * values, values]))[..., 1:], "logits"
    sums = values.sum(axis=2)
    raise SnapensError(
        f"{name} does not hold probabilities: its values span [{values.min():.3g}, {values.max():.3g}], and its "
        f"row sums [{sums.min():.3g}, {sums.max():.3g}]. "
        + ("If they are logits, pass --logits." if values.min() < 0 else "Normalize them first.")
    )


def _find_column(name: str, table: pd.DataFrame, requested: str) -> Any:
    matches = [column for column in table if str(column).casefold() == requested.casefold()]
    if not matches:
        raise SnapensError(f"{name} has no column {requested!r}; it has {list(table)}.")
    return requested if requested in matches else matches[0]


def _is_fractional(cells: pd.Series) -> bool:
    return cells.dtype.kind == "f" and bool((cells % 1 > 0).any())


def _find_id_column(name: str, table: pd.DataFrame, requested: str | None) -> Any:
    """The requested column; else one named like an id; else the last leading column of distinct integers or strings."""
    if requested and requested.casefold() in (str(column).casefold() for column in table):
        return _find_column(name, table, requested)
    if table.shape[1] == 1:
        return None
    discrete = [column for column in table if not _is_fractional(table[column])]
    named = [
        one for one in discrete if str(one).lower() in ID_NAMES or re.search(r"[_ ](?i:id)$|[a-z]I[dD]$", str(one))
    ]
    named = [one for one in named if str(one).lower() == "id" or table[one].is_unique]
    leading = []
    for column in table.columns[:-1]:
        if named or column not in discrete or len(table) < 3 or not table[column].is_unique:
            break
        leading.append(column)
    candidates = sorted(named, key=lambda one: str(one).lower() in ("index", "idx", "row")) or leading[::-1]
    if requested and candidates:
        _find_column(name, table, requested)
    return next(iter(candidates), None)


def _find_distributions(table: pd.DataFrame) -> list[list[Any]]:
    """Return the sets of columns that sum to 1 or 100: equal consecutive blocks, or else one subset."""
    for total in (1, 100):
        bounded = [one for one in table if table[one].dtype.kind in "fiub" and table[one].between(0, total).all()]
        columns = [
            one
            for one in bounded
            if _is_fractional(table[one]) or (table[one].dtype.kind == "f" and not table[one].any())
        ]
        for candidates in (columns, bounded):
            values = table[candidates].head(SAMPLE_ROW_COUNT).to_numpy(float)
            block_count = round(float(values.sum(axis=1).mean()) / total)
            if (
                block_count
                and not len(candidates) % block_count
                and _has_row_sum(values.reshape(len(values), block_count, -1), total)
            ):
                return [list(block) for block in np.array(candidates, object).reshape(block_count, -1)]
        values = table[columns].head(SAMPLE_ROW_COUNT).to_numpy(float)
        if len(columns) > 2:
            mask = (np.linalg.lstsq(values, np.full(len(values), total))[0] > 0.5) | ~values.any(axis=0)
            if mask.any() and _has_row_sum(values[:, mask], total):
                return [[column for column, is_used in zip(columns, mask, strict=True) if is_used]]
    return []


def _group_columns(name: str, table: pd.DataFrame, options: ReadOptions) -> list[list[Any]]:
    """Return each member's columns."""
    if groups := _find_distributions(table):
        return groups
    fractional = [column for column in table if _is_fractional(table[column])]
    bounded = [column for column in fractional if table[column].between(0, 1).all()]
    if not fractional:  # predicted classes
        return [
            [one]
            for one in table
            if options.columns or table.shape[1] == 1 or str(one).lower() not in (*LABEL_NAMES, "fold", "kfold")
        ]
    if bounded == fractional or (len(bounded) == 1 and not options.logits):
        return [[column] for column in bounded]
    if bounded and not options.logits:
        raise SnapensError(f"{name}: any of the columns {bounded} could be probabilities. Name them with --columns.")
    stems = {re.sub(r"[^\W_]+$", "", str(column)) if "_" in str(column) else "" for column in fractional}
    if len(stems) > 1 and not options.columns:
        raise SnapensError(f"{name}: none of the columns {fractional} sum to 1. Name the predictions with --columns.")
    return [fractional]


def _load_content(content: Any) -> tuple[Any, dict[str, Any] | None]:
    if isinstance(content, pd.DataFrame | pd.Series):
        table = pd.DataFrame(content)
        has_index = not isinstance(table.index, pd.RangeIndex) or table.index.start or table.index.step != 1
        return (table.reset_index(names="index") if has_index else table).rename(columns=str), None
    if not isinstance(content, Path):
        return np.asarray(content), None
    with translate_read_errors(content, READ_HINT):
        if content.suffix.lower() == ".npz":
            return {key.lower(): array for key, array in read_arrays(content).items()}, None
        if content.suffix.lower() == ".npy":
            return np.load(content), None
        layout = detect_layout(content)
        return read_table(content, layout), layout


def _select_array(name: str, arrays: dict[str, np.ndarray], keys: Sequence[str]) -> str:
    if not (matches := [key for key in keys if key in arrays] or list(arrays)[: len(arrays) == 1]):
        raise SnapensError(f"{name} has no array named {keys[0]!r}; it has {', '.join(arrays)}.")
    return matches[0]


def read_member(content: Any, name: str, options: ReadOptions) -> Source:
    content, layout = _load_content(content)
    if isinstance(content, pd.DataFrame):
        id_column = _find_id_column(name, content, options.id_column)
        table = content.drop(columns=[] if id_column is None else id_column)
        selected = [
            one
            for one in table
            if str(one).casefold() != (options.label_column or "").casefold() and not str(one).startswith("Unnamed: ")
        ]
        if options.columns:
            selected = [_find_column(name, table, column) for column in options.columns]
        for column in selected:
            numbers = pd.to_numeric(table[column].head(SAMPLE_ROW_COUNT), errors="coerce")
            if (
                _is_fractional(numbers)
                and numbers.dropna().between(0, 1).all()
                and (invalid := pd.to_numeric(table[column], errors="coerce").isna()).any()
            ):
                raise SnapensError(
                    f"{name}: example {invalid.argmax() + 1} has no number in column {column}. If that column "
                    "holds no predictions, name them with --columns."
                )
        if not (groups := _group_columns(name, table[selected], options)):
            raise SnapensError(
                f"{name} has no predictions among its columns {list(content)}. Name them with --columns."
            )
        values = np.stack([table[group].to_numpy() for group in groups], axis=1)
        used = {column for group in groups for column in group}
        others = {one: table[one].to_numpy() for one in table if one not in used and not _is_fractional(table[one])}
        source = Source(
            name,
            values,
            groups=groups,
            ids=None if id_column is None else content[id_column],
            others=others,
            layout=layout,
        )
        is_logits = False
    else:
        arrays = content if isinstance(content, dict) else {"probs": content}
        values = arrays[key := _select_array(name, arrays, ARRAY_NAMES)]
        if values.ndim not in (1, 2, 3) or not values.size:
            raise SnapensError(f"{name} must have the shape (examples, classes); got {values.shape}.")
        values, is_logits = values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1), key == "logits"
        class_names = arrays.get("classes", arrays.get("class_names"))
        names = None if class_names is None else [list(map(str, class_names))[-values.shape[2] :]] * values.shape[1]
        source = Source(name, values, groups=names, others={key: arrays[key] for key in LABEL_NAMES if key in arrays})
    if values.shape[2] == 1 and not (values.dtype.kind == "f" and (values % 1 != 0).any()):
        source.kind = "classes"
    else:
        source.values, source.kind = _convert_scores(name, values, options.logits or is_logits)
    return source


def read_labels(content: Any, name: str, options: ReadOptions, example_count: int) -> Source:
    content, _ = _load_content(content)
    ids = None
    if isinstance(content, dict):
        content = content[_select_array(name, content, (options.label_column or "label", *LABEL_NAMES))]
    elif isinstance(content, pd.DataFrame):
        if not isinstance(content.columns[0], str) and len(content) == example_count + 1:  # a header of unknown names
            first = content.iloc[0].astype(str)
            if (content.iloc[1:, -1].astype(str) == first.iloc[-1]).any():
                raise SnapensError(
                    f"{name} has one row more than there are examples. If '{first.iloc[-1]}' is a header, make it "
                    "'label'."
                )
            content = content.iloc[1:].set_axis(first, axis=1).reset_index(drop=True)
        if (id_column := _find_id_column(name, content, options.id_column)) is not None:
            ids, content = content[id_column], content.drop(columns=id_column)
        content = content.drop(
            columns=[one for one in content if str(one).startswith("Unnamed: ") and content.shape[1] > 1]
        )
        named = [column for column in content if str(column).lower() in LABEL_NAMES]
        if options.label_column:
            content = content[_find_column(name, content, options.label_column)]
        elif content.shape[1] > 1 and not is_one_hot(content.to_numpy()):
            if len(named) != 1:
                raise SnapensError(f"{name} has the columns {list(content)}. Name the labels with --label-column.")
            content = content[named[0]]
    return Source(name, flatten_labels(content, f"labels of {name}"), "labels", ids=ids)
