"""What all figures share: the style, panels on fixed margins, and one thread at a time.

Nothing here measures text to lay it out, which is what makes matplotlib slow.
"""

import math
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon, Rectangle
from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator
from numpy.typing import ArrayLike

from fedval_core.report.display import Format, significant, writable
from fedval_core.report.document import FigureSpec, letters

Style: TypeAlias = Mapping[str, Any]

WIDTH = 7.2  # inches: a journal's two columns
LINE_HEIGHT = 0.14
INK, QUIET, BLUE, ORANGE = "#17222c", "#52606d", "#0b5d7a", "#c2570c"
MAIN: Style = {"color": BLUE, "linewidth": 1.4}
SECOND: Style = {"color": ORANGE, "linewidth": 1.3, "linestyle": (0, (4, 1.5))}
REFERENCE: Style = {"color": QUIET, "linewidth": 0.7, "linestyle": (0, (1, 2))}
BAND: Style = {"facecolor": "#cfe2ea"}
DOTS: Style = {"color": INK, "linestyle": "none", "marker": "o", "markersize": 3}
WHISKER: Style = {"color": INK, "linewidth": 0.7}
# Each differs from the others in more than colour.
SERIES: list[Style] = [
    {"color": colour, "linestyle": dashes, "linewidth": 1.3}
    for colour, dashes in (
        (BLUE, "solid"),
        (ORANGE, (0, (4, 1.5))),
        ("#1b7f5c", (0, (1, 1))),
        ("#8a3d8f", (0, (5, 1.2, 1, 1.2))),
        (INK, (0, (8, 2))),
        ("#9a7b00", (0, (3, 1, 1, 1, 1, 1))),
        ("#3d8fd1", (0, (2, 2.5))),
        ("#b3261e", (0, (7, 1, 3, 1))),
    )
]
_RC = {
    "font.family": ["sans-serif", "DejaVu Sans"],
    "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 8,
    "text.color": INK,
    "text.parse_math": False,
    "axes.edgecolor": QUIET,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.solid_capstyle": "butt",
    **{
        f"{axis}tick.{key}": value
        for axis in "xy"
        for key, value in {"color": QUIET, "major.size": 2.5, "major.width": 0.6}.items()
    },
    "svg.fonttype": "none",
    "svg.hashsalt": "fedval",
    "pdf.fonttype": 42,
}
# matplotlib's settings and fonts belong to the whole process.
_LOCK = threading.RLock()


@contextmanager
def drawing() -> Iterator[None]:
    with _LOCK, matplotlib.style.context(["default", _RC]), warnings.catch_warnings():
        # An SVG is shown in the reader's fonts, which may well have the letter.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


@dataclass(frozen=True)
class Scale:
    label: str
    low: float
    high: float
    shown: Format = significant
    ticks: Sequence[float] | None = None

    def positions(self) -> list[float]:
        if self.ticks is not None:
            return list(self.ticks)
        found = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [round(at, 12) for at in found if self.low - 1e-9 <= at <= self.high + 1e-9]


@dataclass(frozen=True)
class Panel:
    title: str
    x: Scale
    y: Scale
    paint: Callable[[Axes], None]


@dataclass(frozen=True)
class Layout:
    """One panel's size and the room around it, in inches."""

    columns: int = 3
    rows: int = 3  # in one figure; further panels go on to another
    width: float = 1.76
    height: float = 1.76
    left: float = 0.52
    right: float = 0.12
    below: float = 0.46


THREE_ACROSS = Layout()


def risk_scale(label: str, highest: float) -> Scale:
    """From 0 to a round number, in per cent."""
    tops = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)
    return Scale(f"{label}, %", 0, next((top for top in tops if highest <= top), 1), in_percent)


def in_percent(share: float) -> str:
    return significant(100 * share)


def fitted(text: str, width: int, lines: int = 1) -> str:
    """Cut in the middle if it must be, since names often differ only at the end."""
    text = " ".join(writable(text).split())
    for room in range(min(len(text), width * lines), 0, -1):
        head, tail = text[: room // 2], text[len(text) - (room - 1) // 2 :]
        wrapped = textwrap.wrap(text if room == len(text) else f"{head}…{tail}", width)
        if len(wrapped) <= lines:
            return "\n".join(wrapped)
    return ""


def line(axes: Axes, x: ArrayLike, y: ArrayLike, style: Style, **more: Any) -> None:
    # add_artist skips the search for data limits, which are fixed anyway.
    axes.add_artist(Line2D(x, y, **{**style, **more}))


def band(axes: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: Style) -> None:
    points = np.array([x, low, high], dtype=float)
    at, below, above = points[:, np.isfinite(points).all(axis=0)]
    if at.size:
        outline = np.column_stack([np.append(at, at[::-1]), np.append(below, above[::-1])])
        axes.add_artist(Polygon(outline, linewidth=0, **style))


def strokes(starts: ArrayLike, ends: ArrayLike) -> np.ndarray:
    """One coordinate of many separate strokes, so that a single line draws them all."""
    starts = np.asarray(starts, dtype=float)
    return np.column_stack([starts, ends, np.full(len(starts), np.nan)]).ravel()


def new_axes(
    figure: Figure,
    box: tuple[float, float, float, float],
    x: Scale,
    y: Scale,
    label_at: float = 0.4,
) -> Axes:
    """`box` is left, bottom, width and height, in inches."""
    across, up = figure.get_size_inches()
    axes = figure.add_axes((box[0] / across, box[1] / up, box[2] / across, box[3] / up))
    axes.set_xlim(x.low, x.high)
    axes.set_ylim(y.low, y.high)
    # A fixed height stops matplotlib from measuring the whole panel to place the title.
    axes.set_title("", y=1)
    places = (0.5, -0.23 / box[3]), (-(label_at - 0.07) / box[2], 0.5)
    for axis, scale, place in zip((axes.xaxis, axes.yaxis), (x, y), places, strict=True):
        positions = scale.positions()
        axis.set_major_locator(FixedLocator(positions))
        axis.set_major_formatter(FixedFormatter([scale.shown(at) for at in positions]))
        axis.set_label_text(scale.label)
        axis.set_label_coords(*place)
        axis.set_visible(bool(positions))
    return axes


def write(figure: Figure, x: float, y: float, text: str, **style: Any) -> None:
    """At a place in inches from the bottom left."""
    across, up = figure.get_size_inches()
    figure.text(x / across, y / up, text, **style)


def figure_spec(
    name: str,
    title: str,
    caption: str,
    size: tuple[float, float],
    paint: Callable[[Figure], None],
    stamp: str,
) -> FigureSpec:
    """`paint` may use `size`; the stamp gets a line above that."""
    size = size[0], size[1] + LINE_HEIGHT * bool(stamp)

    def draw() -> Figure:
        with drawing():
            figure = Figure(figsize=size)
            paint(figure)
            if stamp:
                write(figure, size[0] - 0.05, size[1] - 0.11, stamp, ha="right", size=7, c=QUIET)
            return figure

    return FigureSpec(name, title, caption, size, draw)


def in_parts(name: str, title: str, total: int, most: int) -> list[tuple[str, str, range]]:
    """The name, title and items of each figure, so that none is taller than a page."""
    parts = [range(start, min(start + most, total)) for start in range(0, total, most)]
    if len(parts) == 1:
        return [(name, title, parts[0])]
    return [
        (f"{name}--{number}", f"{title} (part {number} of {len(parts)})", part)
        for number, part in enumerate(parts, start=1)
    ]


def panel_figures(
    name: str,
    title: str,
    caption: str,
    panels: Sequence[Panel],
    *,
    key: Mapping[str, Style],
    stamp: str = "",
    layout: Layout = THREE_ACROSS,
) -> list[FigureSpec]:
    """Panels in a grid, above the key to their lines and bands."""
    specs = []
    for part_name, part_title, part in in_parts(
        name, title, len(panels), layout.columns * layout.rows
    ):
        grid = _Grid([panels[i] for i in part], layout, key)
        specs.append(figure_spec(part_name, part_title, caption, grid.size, grid.paint, stamp))
    return specs


class _Grid:
    def __init__(self, panels: Sequence[Panel], layout: Layout, key: Mapping[str, Style]) -> None:
        if len(panels) == 1 and layout == THREE_ACROSS:
            layout = Layout(width=2.8, height=2.8, right=0.28)
        self.panels, self.layout = panels, layout
        square = (len(panels), layout.columns) == (4, 3)
        self.columns = 2 if square else min(layout.columns, len(panels))
        self.titles = [
            fitted(f"{letters(i).upper()}. " * (len(panels) > 1) + each.title, self._room(), 2)
            for i, each in enumerate(panels)
        ]
        self.above = 0.14 + LINE_HEIGHT * (1 + any("\n" in title for title in self.titles))
        self.across = layout.left + layout.width + layout.right
        self.down = self.above + layout.height + layout.below
        width = self.columns * self.across
        self.key = _key_lines(key, width - layout.left)
        self.foot = 0.17 * len(self.key) + 0.04
        self.size = width, math.ceil(len(panels) / self.columns) * self.down + self.foot

    def _room(self) -> int:
        return int((self.layout.width + self.layout.right + 0.3) * 14)

    def paint(self, figure: Figure) -> None:
        layout = self.layout
        for i, (panel, title) in enumerate(zip(self.panels, self.titles, strict=True)):
            left = i % self.columns * self.across + layout.left
            bottom = self.size[1] - (i // self.columns + 1) * self.down + layout.below
            box = left, bottom, layout.width, layout.height
            panel.paint(new_axes(figure, box, panel.x, panel.y, min(layout.left - 0.12, 0.48)))
            top = bottom + layout.height + 0.1
            write(figure, left - 0.3, top, title, weight="bold", va="bottom")
        for i, entries in enumerate(self.key):
            for start, label, style in entries:
                x, y = layout.left + start, self.foot - 0.17 * i - 0.1
                sample(figure, x, y, style)
                write(figure, x + 0.35, y - 0.04, label)


def sample(figure: Figure, x: float, y: float, style: Style) -> None:
    """A short piece of a line or band, starting at a place in inches."""
    across, up = figure.get_size_inches()
    if "facecolor" in style:
        corner = x / across, (y - 0.045) / up
        figure.add_artist(Rectangle(corner, 0.3 / across, 0.09 / up, linewidth=0, **style))
    else:
        along = (x + np.array([0, 0.15, 0.3])) / across
        figure.add_artist(Line2D(along, [y / up] * 3, markevery=[1], **style))


def _key_lines(key: Mapping[str, Style], width: float) -> list[list[tuple[float, str, Style]]]:
    """Each entry with where it starts: on one line if they fit, or else in columns."""
    widths = [0.56 + 0.057 * len(label) for label in key]
    starts = np.cumsum([0, *widths]).tolist()
    if starts[-1] > width:
        starts = [max(widths) * i for i in range(max(int(width / max(widths)), 1) + 1)]
    across = max(len(starts) - 1, 1)
    entries = [(starts[i % across], *entry) for i, entry in enumerate(key.items())]
    return [entries[first : first + across] for first in range(0, len(entries), across)]
