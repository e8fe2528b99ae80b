"""Showing results in a notebook, and exporting the same content as files."""

import re
from collections.abc import Sequence
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from snapens import files

THREE_DECIMALS = ("Log-loss", "Calibrated log-loss", "Brier", "Correlation")
VERDICT_COLORS = {"holds": "#dcf1e2", "does not hold": "#fbe4dc"}


def _format_cells(table: pd.DataFrame, missing: str) -> pd.DataFrame:
    def format_column(column: pd.Series) -> pd.Series:
        form = "" if column.dtype.kind != "f" else "z.3f" if column.name in THREE_DECIMALS else "z.2f"
        return column.astype(object).map(
            lambda value: missing if pd.isna(value) else " ".join(format(value, form).split())
        )

    return table.apply(format_column)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def _color_verdict(cell: str) -> str:
    color = VERDICT_COLORS.get(cell.partition(":")[0])
    return f"background: {color}; color: black" if color else ""


class Page:
    """All text is escaped, since names come from users. `export` is a directory for CSV, Markdown, LaTeX and PNG."""

    def __init__(self, export: files.PathLike | None = None) -> None:
        self.export = Path(export) if export else None

    def show_paragraphs(self, paragraphs: Sequence[str], otherwise: str = "") -> None:
        if html := "\n".join(f"<p>{escape(text)}</p>" for text in paragraphs or [otherwise] if text):
            display(HTML(html))

    def show_table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        if not table.empty:
            cells = _format_cells(table, "")
            styler = cells.style.hide().map(_color_verdict)
            numeric = {
                column: [{"selector": "", "props": "text-align: right"}] for column in table.select_dtypes("number")
            }
            self._show_styler(name, styler.set_table_styles(numeric) if numeric else styler, caption, table, cells)

    def show_error_table(self, name: str, table: pd.DataFrame, caption: str) -> None:
        """Show methods by (experiment, source). The last row is a difference; each column's best error is bold."""
        errors = table.iloc[:-1].round(2)
        differences = table.iloc[-1:].map(lambda value: "–" if pd.isna(value) else format(value, "+z.2f"))
        cells = pd.concat([_format_cells(errors, "–"), differences])
        is_best = (errors == errors.min()).reindex(table.index, fill_value=False)
        styler = cells.rename_axis(index=None, columns=[None, None]).style.apply(
            lambda _: is_best.map(lambda flag: "font-weight: bold" * flag), axis=None
        )
        flat = (
            one.set_axis([": ".join(pair) for pair in table.columns], axis=1).reset_index(names="Method")
            for one in (table, cells)
        )
        self._show_styler(
            name, styler.set_table_attributes('class="errors"').format_index(escape="html"), caption, *flat
        )

    def show_figure(self, name: str, figure: Figure | None, caption: str) -> None:
        if figure is None:
            return
        image = BytesIO()
        figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
        display(Image(image.getvalue(), width=int(figure.get_figwidth() * 98), alt=name.replace("_", " ")))
        display(HTML(f'<p class="caption">{escape(caption)}</p>'))
        if self.export:
            with files.write_atomically(self.export / f"{name}.png") as temporary:
                temporary.write_bytes(image.getvalue())

    def _show_styler(self, name: str, styler: Any, caption: str, table: pd.DataFrame, cells: pd.DataFrame) -> None:
        styler = (
            styler.set_uuid(name).format(escape="html").format_index(escape="html", axis=1).set_caption(escape(caption))
        )
        with pd.option_context("display.max_colwidth", None):
            display({"text/html": styler.to_html(), "text/plain": cells.to_string(index=False)}, raw=True)
            if self.export:
                files.write_text(self.export / f"{name}.csv", files.format_csv(table.round(4)))
                markdown = (
                    cells.map(_escape_markdown)
                    .rename(columns=_escape_markdown)
                    .to_markdown(index=False, disable_numparse=True)
                )
                files.write_text(self.export / f"{name}.md", markdown + "\n")
                files.write_text(self.export / f"{name}.tex", cells.to_latex(index=False, escape=True))
