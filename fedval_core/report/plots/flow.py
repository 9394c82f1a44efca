"""The cohort flow, as boxes."""

from functools import partial

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from fedval_core.report.display import count, plural
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots.canvas import BLUE, QUIET, figure_spec, fitted, write
from fedval_core.report.reading import Reading

_STEP, _BOX, _MOST_STEPS = 0.72, 0.4, 11


def flow_figure(reading: Reading) -> list[FigureSpec]:
    """Left out where there is no filter to show, or too many for a page."""
    steps = reading.lines("flow")
    if not 1 < len(steps) <= _MOST_STEPS:
        return []
    size = 5.4, _STEP * (len(steps) - 1) + _BOX + 0.1
    caption = "Rows read, and those that each of the study's filters removed, in order."
    paint = partial(_paint, steps, len(reading.result.sites))
    stamp = "Synthetic data" * reading.study.file.synthetic
    return [figure_spec("flow", "Cohort flow", caption, size, paint, stamp)]


def _paint(steps: list[dict], sites: int, figure: Figure) -> None:
    across, up = figure.get_size_inches()

    def box(left: float, middle: float, width: float, text: str, face: str, edge: str) -> None:
        corner = left / across, (middle - _BOX / 2) / up
        shape = Rectangle(corner, width / across, _BOX / up, fc=face, ec=edge, lw=0.7)
        figure.add_artist(shape)
        write(figure, left + width / 2, middle, text, ha="center", va="center")

    def arrow(x: list[float], y: list[float], head: str) -> None:
        points = [each / across for each in x], [each / up for each in y]
        figure.add_artist(Line2D(*points, color=QUIET, lw=0.7, marker=head, ms=3.5, markevery=[1]))

    for i, step in enumerate(steps):
        middle = 0.05 + _BOX / 2 + _STEP * (len(steps) - 1 - i)
        what = "included" if i == len(steps) - 1 else "remaining"
        text = f"{count(step['remaining'])} {what}"
        if i == 0:
            text = f"{plural(step['remaining'], 'row')} read\nat {plural(sites, 'site')}"
        box(0.05, middle, 1.8, text, "#e7f0f4", BLUE)
        if i:
            between = middle + _STEP / 2
            arrow([0.95, 0.95], [middle + _STEP - _BOX / 2, middle + _BOX / 2 + 0.03], "v")
            arrow([0.95, 2.22], [between, between], ">")
            text = f"{count(step['excluded'])} excluded\n{fitted('Filter: ' + step['step'], 48)}"
            box(2.25, between, 3.1, text, "white", QUIET)
