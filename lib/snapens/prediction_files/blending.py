"""Writing blended predictions in the layout of the first input."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd

from snapens import files
from snapens.labels import normalize_class_name
from snapens.prediction_files.classes import match_columns
from snapens.prediction_files.members import Members
from snapens.prediction_files.tables import read_table
from snapens.predictions import compute_floored_log

# Narrower than the default: an id such as -x7Q must stay as it is, to match the other files.
FORMULA_PATTERN = r" *([=@]|[-+].*[(!|])"


def _convert_blend(members: Members, blend: np.ndarray) -> np.ndarray:
    """Return (examples, columns) values of the template's kind."""
    template = members.template
    if template.kind == "classes":
        return np.array(members.classes)[blend.argmax(axis=1), None]
    indices = match_columns(template, 0, members.classes)
    if template.kind == "logits":
        logs = compute_floored_log(blend)
        return logs[:, indices] - (logs[:, [1 - indices[0]]] if len(indices) == 1 else 0)
    return blend[:, indices] * (100 if template.kind == "percentages" else 1)


def _refresh_derived_columns(table: pd.DataFrame, members: Members, before: np.ndarray, blend: np.ndarray) -> None:
    """Recompute the columns that held the first member's top class or top probability."""
    keys = np.array(list(map(normalize_class_name, members.classes)))
    for column in table:
        codes, distinct = pd.factorize(table[column].head(1000))
        if np.array_equal(
            np.array(list(map(normalize_class_name, distinct)))[codes], keys[before[:1000].argmax(axis=1)]
        ):
            spellings = dict(zip(keys, members.classes, strict=True)) | {
                normalize_class_name(one): one for one in distinct
            }
            table[column] = np.array([spellings[key] for key in keys])[blend.argmax(axis=1)]
        elif np.allclose(
            pd.to_numeric(table[column].head(1000), errors="coerce"), before[:1000].max(axis=1), atol=1e-3
        ):
            table[column] = blend.max(axis=1)


def write_blend(members: Members, blend: np.ndarray, path: Path) -> None:
    """Write (examples, classes) `blend`, which is in the order of `members`, in the template's row order."""
    template, order = members.template, np.argsort(members.template_rows)
    blend = blend[order]
    values = _convert_blend(members, blend)
    if path.suffix.lower() == ".npy":
        with files.write_atomically(path) as temporary:
            np.save(temporary, values[:, 0] if values.shape[1] == 1 else values)
        return
    if template.layout is None or template.groups is None:
        table, layout = pd.DataFrame(blend, columns=members.classes), {"sep": ",", "decimal": ".", "header": 0}
    else:
        # Read again as strings, so that ids such as 007 keep their form.
        table, layout = read_table(Path(template.name), template.layout, dtype=str), template.layout
        others = table.drop(columns=[column for group in template.groups for column in group])
        _refresh_derived_columns(others, members, members.probs[order[:1000], 0], blend)
        table = table.drop(columns=[column for group in template.groups[1:] for column in group])
        table[others.columns], table[template.groups[0]] = others, values
        if len(template.groups) > 1 and values.shape[1] == 1:
            table = table.rename(columns={template.groups[0][0]: "blend"})
        table = table.rename(columns=lambda name: "" if str(name).startswith("Unnamed: ") else name)
    options = {
        "sep": layout["sep"] if table.shape[1] > 1 else ",",
        "decimal": layout["decimal"],
        "header": layout["header"] == 0,
    }
    files.write_text(path, files.format_csv(table, FORMULA_PATTERN, quoting=csv.QUOTE_MINIMAL, **options))
