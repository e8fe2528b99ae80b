"""The executed summary as one HTML file that loads nothing else."""

from pathlib import Path

import nbformat
from nbconvert import HTMLExporter

from snapens import files


def write_page(notebook_path: Path, target: Path) -> None:
    """The cells from the "## Appendix" heading on are folded."""
    exporter = HTMLExporter(template_name="basic", exclude_input=True, exclude_output_prompt=True)
    notebook = nbformat.read(notebook_path, 4)
    cells = notebook.cells
    start = next((index for index, cell in enumerate(cells) if cell.source.startswith("## Appendix")), len(cells))
    body, appendix = (
        exporter.from_notebook_node(nbformat.v4.new_notebook(cells=part, metadata=notebook.metadata))[0]
        for part in (cells[:start], cells[start:])
    )
    if start < len(cells):
        body += f"<details><summary>Appendix: every method, experiment and run</summary>{appendix}</details>"
    frame = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    files.write_text(target, frame.replace("<!-- body -->", body))
