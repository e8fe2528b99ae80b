"""CSV files as people and their tools save them."""

import csv
import re
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from snapens.errors import SnapensError

SAMPLE_LINE_COUNT = 50
LABEL_NAMES = ("label", "labels", "y", "y_true", "y_test", "target", "truth", "class")
ID_NAMES = ("id", "index", "idx", "row", "file", "filename", "image", "example")
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?")


def _has_header(rows: list[list[str]]) -> bool:
    first, body = rows[0], rows[1:]
    if any(_NUMBER.fullmatch(cell) and re.search(r"[.,]\d*[1-9]", cell) for cell in first):
        return False
    if not first[0] or any(cell.lower() in (*LABEL_NAMES, *ID_NAMES) for cell in first) or not body:
        return True
    columns = [[row[index] for row in body if index < len(row) and row[index]] for index in range(len(first))]
    if any(
        cell and not _NUMBER.fullmatch(cell) and all(map(_NUMBER.fullmatch, column))
        for cell, column in zip(first, columns, strict=True)
    ):
        return True
    # Distinct integers above fractions, as pandas numbers its columns; or names above True and False.
    cells = [cell.lower() for column in columns for cell in column]
    is_numbered = (
        len(set(first)) == len(first) > 1 and all(map(str.isdecimal, first)) and not any(map(str.isdecimal, cells))
    )
    return is_numbered or (set(cells) <= {"true", "false"} and first[0].lower() not in ("true", "false"))


def detect_layout(path: Path) -> dict[str, Any]:
    """Return the arguments of `pandas.read_csv`: the separator, the decimal mark, the title rows and the header."""
    with path.open(encoding="utf-8-sig") as file:
        lines = dict(
            islice(((index, line) for index, line in enumerate(file) if line.strip(' \t\n,;|"')), SAMPLE_LINE_COUNT)
        )
    if not lines:
        raise SnapensError(f"{path} is empty.")
    last = re.sub(r'"[^"]*"', "", list(lines.values())[-1]).strip("\n ")
    is_spaced = re.fullmatch(r"[-+.\deE]+( +[-+.\deE]+)+", last)  # as numpy.savetxt writes
    separator = next((mark for mark in "\t;|," if mark in last), " " if is_spaced else "\t")
    rows = {
        index: [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        for index, line in lines.items()
    }
    is_wide = sum(map(bool, list(rows.values())[-1])) > 1
    for index, row in list(rows.items())[:-1]:
        if not (row[0].startswith(("sep=", "# ")) or (is_wide and row[0] and not any(row[1:]))):
            break
        del rows[index]  # a title
    body = list(rows.values())
    decimal = "," if any("," in cell and _NUMBER.fullmatch(cell) for row in body for cell in row) else "."
    return {"sep": separator, "decimal": decimal, "skiprows": min(rows), "header": 0 if _has_header(body) else None}


def _clean_column(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind != "O":
        return cells
    text = cells.astype(str).str.strip()
    text = text.where(text != "").str.replace(r"^'(?= *[-=+@])", "", regex=True)  # undoes the escaping of formulas
    if text.dropna().head(SAMPLE_LINE_COUNT).str.fullmatch(_NUMBER.pattern).all():
        numbers = pd.to_numeric(text.str.rstrip("%").str.replace("−", "-").str.replace(",", "."), errors="coerce")
        if numbers.count() == text.count():
            return numbers / 100 if text.str.endswith("%").any() else numbers
    return text


def read_table(path: Path, layout: dict[str, Any], **options: Any) -> pd.DataFrame:
    """Return the table without empty rows and columns. Column names are strings, or integers if there is no header."""
    table = pd.read_csv(
        path, encoding="utf-8-sig", skipinitialspace=True, keep_default_na=False, na_values=[""], **layout, **options
    )
    table = table if "dtype" in options else table.apply(_clean_column)
    if table.isna().any(axis=None):
        table = table.dropna(how="all").dropna(axis="columns", how="all").reset_index(drop=True)
    if table.empty:
        raise SnapensError(f"{path} has no rows below its header.")
    return table.rename(columns=lambda name: name.strip() if isinstance(name, str) else name)
