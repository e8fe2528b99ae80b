"""Members from run directories, files and arrays, aligned on the same examples and classes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snapens.datasets import cifar, load_dataset
from snapens.errors import SnapensError
from snapens.files import validate_memory
from snapens.labels import encode_labels, flatten_labels
from snapens.prediction_files import classes as class_matching
from snapens.prediction_files.sources import ReadOptions, Source, estimate_bytes, read_labels, read_member
from snapens.prediction_files.tables import LABEL_NAMES
from snapens.predictions import Predictions, softmax
from snapens.runs import Run, load_run


@dataclass(frozen=True, eq=False)
class Members(Predictions):
    """`labels` is empty if there are none."""

    names: list[str]
    classes: list[str]
    descriptions: list[str]  # what was read from each input
    template: Source  # the first input, whose values are dropped
    template_rows: np.ndarray  # each example's row in it


def _read_runs(runs: Sequence[Run], last: bool, align_with_files: bool) -> tuple[list[Source], np.ndarray]:
    """Return sources in the order of the source data, and the hash order, which the folds refer to."""
    data, sources = runs[0].definition.data, []
    split = "test" if "test" in data.sizes else "holdout"
    rows = runs[0].split(split)["rows"]
    name = next((name for name, release in cifar.RELEASES.items() if release.fingerprint == data.fingerprint), None)
    if name and align_with_files:  # copies of CIFAR list their images in different orders
        if not cifar.find_local_copy(name) or (local := load_dataset(name)).fingerprint != data.fingerprint:
            raise SnapensError(f"Aligning {runs[0].folder} with your files needs your copy of {name} in $SNAPENS_DATA.")
        rows = local.splits["test"].order
    order = np.argsort(rows)
    for run in runs:
        if run.definition.data.fingerprint != data.fingerprint:
            raise SnapensError(f"{run.folder} and {runs[0].folder} were trained on different data.")
        arrays, class_names = run.split(split), list(map(str, data.classes))
        probs = softmax(arrays["logits"][order, -1 if last else 0 :])
        sources.append(Source(str(run.folder), probs, "snapshots", [class_names] * probs.shape[1]))
        sources[-1].others["label"] = np.array(class_names)[arrays["labels"][order]]
    return sources, np.argsort(order)


def _is_row_counter(ids: pd.Index) -> bool:
    return ids.dtype.kind in "iuf" and ids[0] in (0, 1) and bool((np.diff(ids) == 1).all())


def _join_rows(sources: Sequence[Source]) -> list[np.ndarray]:
    """Return each source's row indices. If all have ids, rows are in id order, so file order changes no score."""
    ids = {index: pd.Index(source.ids) for index, source in enumerate(sources) if source.ids is not None}
    if len({one.dtype.kind == "O" for one in ids.values()}) > 1:
        ids = {index: one if _is_row_counter(one) else one.astype(str) for index, one in ids.items()}
    informative = [index for index in ids if not _is_row_counter(ids[index])]
    first = min(informative or ids, default=0, key=lambda index: (sources[index].kind == "labels", index))
    row_count = len(sources[0].values)
    # A row counter that numbers other ids says nothing.
    ids = {
        index: one for index, one in ids.items() if index in informative or (informative and ids[first].isin(one).all())
    }
    if len(ids) == len(sources) and not (
        ids[first].has_duplicates and all(one.equals(ids[first]) for one in ids.values())
    ):
        if ids[0].is_unique and all(one.equals(ids[0]) for one in ids.values()):
            return [ids[0].argsort()] * len(sources)
        expected, rows = ids[0].sort_values(), []
        for source, one in zip(sources, ids.values(), strict=True):
            if one.has_duplicates:
                raise SnapensError(
                    f"{source.name} repeats the id {one[one.duplicated()][0]}. Name another column with --id-column."
                )
            rows.append(one.get_indexer(expected))
            if rows[-1].min() < 0 or (len(one) != row_count and source.kind != "labels"):
                raise SnapensError(
                    f"{source.name} and {sources[0].name} have different ids, such as "
                    f"{one.symmetric_difference(expected)[0]}."
                )
        return rows
    for index, source in enumerate(sources):
        if len(source.values) != row_count:
            raise SnapensError(
                f"{source.name} has {len(source.values)} examples, but {sources[0].name} has {row_count}."
            )
        if (
            index in informative
            and len(ids) < len(sources)
            and (not ids[index].equals(ids[first]) or _is_row_counter(ids[index].sort_values()))
        ):
            without_ids = next(other.name for other_index, other in enumerate(sources) if other_index not in ids)
            raise SnapensError(
                f"{source.name} lists its ids in a different order, and {without_ids} has none to join on. Sort "
                "it, or add ids."
            )
    return [np.arange(row_count)] * len(sources)


def _holds_labels(source: Source, values: np.ndarray, is_named: bool) -> bool:
    """A label column holds classes, agrees with the predictions above chance, and is not derived from them."""
    classes = class_matching.resolve_classes([source], flatten_labels(values))
    probs, labels = class_matching.get_member_probs(source, -1, classes), encode_labels(values, np.array(classes))
    predicted = probs.argmax(axis=1)
    if source.groups is not None and (predicted == labels).all():
        return False
    if is_named:
        return True
    if len(classes) > 2 or not 0 < labels.sum() < len(labels):
        return (predicted == labels).mean() > class_matching.compute_chance_ceiling(predicted, labels, len(classes))
    # Accuracy says little about a rare class. A column that a threshold separates is a prediction.
    is_separable = probs[labels == 0, 1].max() <= probs[labels == 1, 1].min()
    return not is_separable and np.corrcoef(probs[:, 1], labels)[0, 1] > 4 / np.sqrt(len(labels))


def _find_label_column(source: Source, requested: str | None, by_name_only: bool) -> Any:
    if requested or source.kind in ("snapshots", "classes"):
        expected = (requested.casefold(),) if requested and source.kind != "snapshots" else LABEL_NAMES
        return next((name for name in source.others if str(name).casefold() in expected), None)
    named, candidates, errors = [name for name in source.others if str(name).lower() in LABEL_NAMES], [], {}
    for name in named if by_name_only else source.others:
        try:
            if name in named or len(pd.unique(source.others[name])) <= 4 * max(source.values.shape[2], 2):
                candidates += [name] * bool(_holds_labels(source, source.others[name], name in named))
        except SnapensError as error:
            errors[name] = error
    candidates = [name for name in candidates if name in named] or candidates
    if len(candidates) > 1:
        raise SnapensError(
            f"{source.name}: any of the columns {candidates} could hold the labels. Name one with --label-column."
        )
    if not (candidates or by_name_only) and named and named[0] in errors:
        raise errors[named[0]]
    return next(iter(candidates), None)


def _describe_source(source: Source, classes: Sequence[str], label_column: Any) -> str:
    parts = [source.kind]
    if source.groups and source.kind != "snapshots":
        columns = [str(name) for group in source.groups for name in group]
        parts[0] += " in " + ", ".join(columns if len(columns) < 9 else [*columns[:3], "...", columns[-1]])
    if source.values.shape[2] == 1 and source.kind != "classes":
        parts.append(f"of class {classes[class_matching.match_columns(source, 0, classes)[0]]}")
    parts += [f"ids in {source.ids.name}"] if source.ids is not None else []
    return f"{source.name}: " + "; ".join(parts + ([] if label_column is None else [f"labels in {label_column}"]))


def load_member_predictions(
    members: Sequence[Any],
    labels: Any = None,
    options: ReadOptions | None = None,
    *,
    last: bool = False,
    classes: Sequence[str] | None = None,
) -> Members:
    """Read and align runs, paths, arrays and DataFrames. With `classes`, no labels are looked for."""
    options = options or ReadOptions()
    contents = [Path(one) if isinstance(one, str | os.PathLike) else one for one in members]
    contents = [load_run(one) if isinstance(one, Path) and one.is_dir() else one for one in contents]
    validate_memory(
        sum(estimate_bytes(one) for one in contents if isinstance(one, Path)),
        "The predictions",
        "Use fewer members or examples.",
    )
    runs = [one for one in contents if isinstance(one, Run)]
    run_sources, order = _read_runs(runs, last, len(runs) < len(contents) or labels is not None) if runs else ([], ...)
    sources = [
        run_sources.pop(0)
        if isinstance(one, Run)
        else read_member(one, str(one) if isinstance(one, Path) else f"member {index + 1}", options)
        for index, one in enumerate(contents)
    ]
    label_sources = []
    if labels is not None:
        is_path = isinstance(labels, str | os.PathLike)
        if isinstance(labels, pd.Series) and any(source.ids is None for source in sources):
            labels = labels.to_numpy()
        label_sources = [
            read_labels(
                Path(labels) if is_path else labels,
                str(labels) if is_path else "labels",
                options,
                len(sources[0].values),
            )
        ]
    rows = [indices[order] for indices in _join_rows([*sources, *label_sources])]
    columns = [
        None if classes else _find_label_column(source, options.label_column, bool(label_sources or runs))
        for source in sources
    ]
    stated = {one.name: one.values[rows[-1]] for one in label_sources} | {
        one.name: flatten_labels(one.others[column])[indices]
        for one, column, indices in zip(sources, columns, rows, strict=False)
        if column is not None
    }
    if runs:
        classes = list(map(str, runs[0].definition.data.classes))
    classes = list(classes or class_matching.resolve_classes(sources, next(iter(stated.values()), None)))
    encoded = {name: encode_labels(values, np.array(classes), f"labels of {name}") for name, values in stated.items()}
    class_indices = next(iter(encoded.values()), np.zeros(0, int))
    for name, other in encoded.items():
        if (differing := np.flatnonzero(other != class_indices)).size:
            raise SnapensError(f"The labels of {name} and {next(iter(encoded))} differ, in {differing.size} examples.")
    descriptions = [_describe_source(source, classes, column) for source, column in zip(sources, columns, strict=True)]
    dtype = np.result_type(np.float32, *(source.values for source in sources if source.kind != "classes"))
    probs = np.empty((len(rows[0]), sum(one.values.shape[1] for one in sources), len(classes)), dtype)
    names = list[str]()
    for source, indices in zip(sources, rows, strict=False):
        for member in range(member_count := source.values.shape[1]):
            probs[:, len(names)] = class_matching.get_member_probs(source, member, classes)[indices]
            suffix = source.groups[member][0] if source.groups and source.values.shape[2] == 1 else member + 1
            names.append(source.name + f":{suffix}" * (member_count > 1))
            if source.kind != "snapshots" and (encoded or len(names) > 1):  # without labels, the first member stands in
                class_matching.verify_member(
                    names[-1],
                    probs[:, len(names) - 1],
                    class_indices if encoded else probs[:, 0].argmax(axis=1),
                    classes,
                )
        source.values = source.values[:1].copy()  # frees the rest
    return Members(probs, class_indices, names, classes, descriptions, sources[0], rows[0])
