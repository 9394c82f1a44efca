"""Kaplan-Meier curves by risk group, over the numbers at risk."""

import itertools
import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedval_core.report.display import count, p_phrase, sentences
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots import canvas
from fedval_core.report.plots.canvas import LINE_HEIGHT, Panel, Scale
from fedval_core.report.reading import Reading, column
from fedval_core.results import Table

_LEFT = 1.38


def survival_figures(reading: Reading, horizon: int) -> list[FigureSpec]:
    days = sorted({int(day) for day in Scale("", 0, horizon).positions()})
    x = Scale("Days", 0, horizon, count, days[:: math.ceil(len(days) / 4)])
    panels, most_groups = [], 0
    for model in reading.models:
        if curves := reading.tables("survival", model):
            lowest = min(np.nanmin([*column(c, "low"), *column(c, "survival")]) for c in curves)
            floor = max(math.floor(10 * lowest - 0.4) / 10, 0)
            y = Scale("Free of the event, %", floor, 1, canvas.in_percent)
            test = reading.estimate(model, "logrank", subset=reading.observed)
            label = f"Log-rank {p_phrase(test.p)}" if test and test.p is not None else ""
            panels.append(Panel(reading.names[model], x, y, partial(_paint, curves, x, label)))
            most_groups = max(most_groups, len(curves))
    below = 0.6 + LINE_HEIGHT * most_groups
    layout = canvas.Layout(2, max(int(9.3 / (below + 1.9)), 1), 1.97, 1.5, _LEFT, 0.25, below)
    caption = sentences(
        "Kaplan-Meier estimates with pointwise 95% bands. The vertical axes need not start at 0",
        reading.observed_note,
    )
    title, stamp = "Survival by risk group", reading.stamp()
    return canvas.panel_figures(
        "survival", title, caption, panels, key={}, stamp=stamp, layout=layout
    )


def _paint(curves: list[Table], x: Scale, label: str, axes: Axes) -> None:
    figure = axes.get_figure(root=True)
    assert isinstance(figure, Figure)
    box = axes.get_position().bounds * np.tile(figure.get_size_inches(), 2)
    left, y = box[0] - _LEFT + 0.05, box[1] - 0.45
    canvas.write(figure, left, y, "Number at risk", size=7, color=canvas.QUIET)
    for curve, style in zip(curves, itertools.cycle(canvas.SERIES)):
        days = np.repeat(column(curve, "day"), 2)[1:]
        low, high, survival = (
            np.repeat(column(curve, name), 2)[:-1] for name in ("low", "high", "survival")
        )
        canvas.band(axes, days, low, high, {"facecolor": style["color"], "alpha": 0.13})
        canvas.line(axes, [0, *days], [1, *survival], style, clip_on=False)
        y -= LINE_HEIGHT
        canvas.sample(figure, left, y + 0.035, style)
        canvas.write(figure, left + 0.34, y, canvas.fitted(curve.term, 14), size=7)
        for day in x.positions():
            at_risk = count(column(curve, "at_risk")[int(day)])
            canvas.write(figure, box[0] + box[2] * day / x.high, y, at_risk, ha="center", size=7)
    axes.text(0.04, 0.05, label, transform=axes.transAxes, size=7.5)
