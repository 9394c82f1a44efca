"""The report as one self-contained HTML file."""

from html import escape

from fedval_core.report.estimates import COLUMNS
from fedval_core.results import Result


def render_report(result: Result, *, run: str = "") -> str:
    rows = [COLUMNS, *([getattr(row, column) for column in COLUMNS] for row in result.estimates)]
    body = "".join(
        "<tr>" + "".join(f"<td>{escape('' if cell is None else str(cell))}" for cell in row)
        for row in rows
    )
    title = escape(result.study.title + " (synthetic data)" * result.study.file.synthetic)
    return (
        f'<!doctype html><meta charset="utf-8"><title>{title}</title><h1>{title}</h1>'
        f"<p>Run {escape(run)}</p><table>{body}</table>"
    )
