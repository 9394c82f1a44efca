"""Decision curves: the model as given beside its recalibration."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from fedval_core.report.display import sentences
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots import canvas
from fedval_core.report.plots.canvas import Panel, Scale, Style
from fedval_core.report.reading import Reading, column
from fedval_core.results import Table

_TREAT_ALL: Style = {"color": canvas.QUIET, "linewidth": 0.9, "linestyle": (0, (5, 1.2, 1, 1.2))}


def decision_figure(reading: Reading, model: str) -> list[FigureSpec]:
    given = reading.table("decision", model, "original")
    events, patients = (reading.value(model, n, subset=reading.observed) for n in ("events", "n"))
    if not given or not events or not patients:
        return []
    rate, updated = events / patients, reading.table("decision", model, "recalibrated")
    x = canvas.risk_scale("Threshold", max([2.5 * rate, 0.05, *reading.study.thresholds]))
    drawn = column(given, "threshold") <= x.high
    avoided = np.nan_to_num([column(each, "avoided_per_100") for each in (given, updated) if each])
    most = max(1.05 * avoided[:, drawn].max(), 5)
    paint = partial(_paint, given, updated)
    panels = [
        Panel(
            "Net benefit",
            x,
            Scale("Net benefit", -0.25 * rate, 1.08 * rate),
            partial(paint, "net_benefit", "", "treat_all"),
        ),
        Panel(
            "Standardised",
            x,
            Scale("Net benefit ÷ event rate", -0.25, 1.08),
            partial(paint, "standardised", "standardised_", "treat_all_standardised"),
        ),
        Panel(
            "Treatments avoided",
            x,
            Scale("Net, per 100 patients", -most * 0.25 / 1.08, most),
            partial(paint, "avoided_per_100", None, None),
        ),
    ]
    key = {"As given": canvas.MAIN, "95% band": canvas.BAND}
    key |= {"Recalibrated (apparent)": canvas.SECOND} if updated else {}
    caption = sentences(
        "A model helps at the thresholds where its curve lies above both treating everyone and "
        "treating no one. Treatments avoided are against treating everyone. Curves leave the panel "
        "where they fall far below zero",
        reading.observed_note,
    )
    return canvas.panel_figures(
        f"decision-{reading.slugs[model]}",
        f"Decision curves of {reading.names[model]}",
        caption,
        panels,
        key=key | {"Treat all": _TREAT_ALL, "Treat none": canvas.REFERENCE},
        stamp=reading.stamp(),
        layout=canvas.Layout(width=1.7, height=1.7, left=0.6, right=0.1),
    )


def _paint(
    given: Table,
    updated: Table | None,
    measure: str,
    limits: str | None,
    treat_all: str | None,
    axes: Axes,
) -> None:
    x = column(given, "threshold")
    if limits is not None:
        low, high = (column(given, limits + side) for side in ("low", "high"))
        canvas.band(axes, x, low, high, canvas.BAND)
    if treat_all:
        canvas.line(axes, x, column(given, treat_all), _TREAT_ALL)
    canvas.line(axes, [0, 1], [0, 0], canvas.REFERENCE if treat_all else _TREAT_ALL)
    canvas.line(axes, x, column(given, measure), canvas.MAIN)
    if updated:
        canvas.line(axes, column(updated, "threshold"), column(updated, measure), canvas.SECOND)
