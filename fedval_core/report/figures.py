"""A result's figures, one by one, for download or for a notebook."""

import io
from typing import Any, Literal, TypeAlias

from fedval_core.report.compose import compose
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots.canvas import drawing
from fedval_core.results import Result

ImageFormat: TypeAlias = Literal["svg", "png", "pdf"]

# Without the date of drawing, a figure is the same bytes each time.
_METADATA: dict[str, dict[str, Any]] = {
    "svg": {"Date": None, "Creator": None, "Format": None, "Type": None},
    "png": {"Software": None},
    "pdf": {"CreationDate": None},
}


def figures(result: Result) -> list[FigureSpec]:
    """In the order of the report. Nothing is drawn until it is asked for."""
    return compose(result).figures


def image(spec: FigureSpec, kind: ImageFormat, *, dpi: int = 300) -> bytes:
    """Safe to call from several threads, which take turns."""
    stream = io.BytesIO()
    with drawing():
        spec.draw().savefig(stream, format=kind, dpi=dpi, metadata=_METADATA[kind])
    return stream.getvalue()
