"""Observed against predicted risk: by score, as a curve, and as GiViTI's belt."""

import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from fedval_core.report.display import p_phrase, sentences
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots import canvas
from fedval_core.report.plots.canvas import Panel, Scale, Style, risk_scale
from fedval_core.report.reading import Reading, column
from fedval_core.report.score_bands import score_bands
from fedval_core.results import Table

_MOST_SCORES = 25
_INNER_BAND: Style = {"facecolor": "#8fb9ca"}
_BARS: Style = {"facecolor": "#9aa5af"}
_RECALIBRATED: Style = {**canvas.SECOND, "marker": "s", "markersize": 2, "linewidth": 0.9}
_IDEAL = {"Perfect calibration": canvas.REFERENCE}
_BELT_KEY = {"95% band or belt": canvas.BAND, "80% belt": _INNER_BAND}
_BELT = (
    "Where the belt lies wholly below the diagonal the model overestimates risk, and where it "
    "lies wholly above, underestimates it"
)


def score_figures(reading: Reading) -> list[FigureSpec]:
    panels, key = [], {"Observed, with 95% interval": canvas.DOTS}
    for model in reading.models:
        if table := _scores(reading, model):
            scores = [str(each).replace(" to ", "–") for each in table.columns["score"]]
            widest = sorted(map(len, scores))[len(scores) * 3 // 4] + 2
            ticks = range(0, len(scores), math.ceil(len(scores) * widest / 26))
            x = Scale("Score", -0.6, len(scores) - 0.4, partial(_score_at, scores), ticks)
            y = risk_scale("Risk", _highest(table, "high", "predicted", "recalibrated"))
            panels.append(Panel(reading.names[model], x, y, partial(_paint_scores, table)))
            if _highest(table, "predicted"):
                key["Predicted"] = canvas.MAIN
            if _highest(table, "recalibrated"):
                key["Recalibrated (apparent)"] = _RECALIBRATED
    stored = reading.result.tables_of("scores")
    banded = any(len(each.columns["score"]) > _MOST_SCORES for each in stored)
    caption = sentences(
        "The share of patients with the event at each score, with Wilson intervals, beside the "
        "risk that the score's table gives, if it has one",
        f"Scores with over {_MOST_SCORES} values are in bands of about equal size" * banded,
        reading.observed_note,
    )
    title = "Observed risk by score"
    return canvas.panel_figures("scores", title, caption, panels, key=key, stamp=reading.stamp())


def calibration_figure(reading: Reading, model: str) -> list[FigureSpec]:
    tenths, spline = reading.table("groups", model, "tenth"), reading.table("spline", model)
    points = tenths or _scores(reading, model)
    if not points or not _highest(points, "predicted"):
        return []
    key = {f"Observed by {'tenth of risk' if tenths else 'score'}": canvas.DOTS}
    top = _highest(points, "predicted", "high")
    if spline:
        key |= {"Fitted curve": canvas.MAIN, "95% band or belt": canvas.BAND}
        top = max(top, _highest(spline, "predicted"))
    if histogram := reading.table("risk_histogram", model):
        key["Spread of risks"] = _BARS
    paint = partial(_paint_curve, points, spline, histogram)
    panels = [Panel("Observed and predicted", *_risk_scales(top), paint)]
    parts = [
        "Points are observed risks with Wilson intervals"
        + ", and the curve beside them is a restricted cubic spline" * bool(spline)
    ]
    belts = _belt_panels(
        reading, model, {reading.observed: "Belt, as given", "apparent": "Recalibrated (apparent)"}
    )
    if belts:
        key |= {"Fitted curve": canvas.MAIN} | _BELT_KEY
        parts += ["The belts are GiViTI's", _BELT]
    if reading.table("belt", model, subset="apparent"):
        parts.append("The recalibrated model is shown on the patients that it was fitted to")
    return canvas.panel_figures(
        f"calibration-{reading.slugs[model]}",
        f"Calibration of {reading.names[model]}",
        sentences(*parts, reading.observed_note),
        panels + belts,
        key=key | _IDEAL,
        stamp=reading.stamp(),
    )


def subgroup_belt_figures(reading: Reading, model: str) -> list[FigureSpec]:
    panels = _belt_panels(reading, model, reading.levels(*reading.study.file.subgroup_belts))
    four_across = canvas.Layout(columns=4, width=1.22, height=1.22, left=0.48, right=0.1)
    key = {"Fitted curve": canvas.MAIN, "95% belt": canvas.BAND, "80% belt": _INNER_BAND}
    return canvas.panel_figures(
        f"belts-{reading.slugs[model]}",
        f"Calibration belts of {reading.names[model]} by subgroup",
        sentences(_BELT, reading.observed_note),
        panels,
        key=key | _IDEAL,
        stamp=reading.stamp(),
        layout=four_across if len(panels) % 4 == 0 else canvas.THREE_ACROSS,
    )


def _belt_panels(reading: Reading, model: str, titles: dict[str, str]) -> list[Panel]:
    """On one scale, so that they can be compared."""
    belts = {each: belt for each in titles if (belt := reading.table("belt", model, subset=each))}
    top = max((_highest(belt, "predicted", "high95") for belt in belts.values()), default=1)
    panels = []
    for subset, belt in belts.items():
        test = reading.estimate(model, "giviti", subset=subset)
        label = p_phrase(test.p) if test and test.p is not None else ""
        panels.append(Panel(titles[subset], *_risk_scales(top), partial(_paint_belt, belt, label)))
    return panels


def _scores(reading: Reading, model: str) -> Table | None:
    found = reading.table("scores", model)
    return found and score_bands(found, _MOST_SCORES)


def _score_at(scores: list[str], place: float) -> str:
    return scores[int(place)]


def _highest(table: Table, *names: str) -> float:
    return max(float(np.nan_to_num(column(table, name)).max(initial=0)) for name in names)


def _risk_scales(top: float) -> tuple[Scale, Scale]:
    return risk_scale("Predicted risk", top), risk_scale("Observed risk", top)


def _observed(axes: Axes, x: np.ndarray, table: Table) -> None:
    limits = canvas.strokes(column(table, "low"), column(table, "high"))
    canvas.line(axes, canvas.strokes(x, x), limits, canvas.WHISKER, clip_on=False)
    canvas.line(axes, x, column(table, "observed"), canvas.DOTS, clip_on=False)


def _paint_scores(table: Table, axes: Axes) -> None:
    x = np.arange(len(table.columns["score"]))
    # A lone score makes no line, so it gets a dash.
    lone = {"marker": "_", "markersize": 14} if len(x) == 1 else {}
    canvas.line(axes, x, column(table, "predicted"), canvas.MAIN, **lone)
    canvas.line(axes, x, column(table, "recalibrated"), _RECALIBRATED)
    _observed(axes, x, table)


def _paint_curve(points: Table, spline: Table | None, histogram: Table | None, axes: Axes) -> None:
    if spline:
        x = column(spline, "predicted")
        canvas.band(axes, x, column(spline, "low"), column(spline, "high"), canvas.BAND)
        canvas.line(axes, x, column(spline, "observed"), canvas.MAIN)
    if histogram:
        # Hung from the top, where a calibration curve seldom goes at the common, low risks.
        top, starts, shares = (
            axes.get_ylim()[1],
            column(histogram, "risk"),
            column(histogram, "share"),
        )
        edges = np.column_stack([starts, starts + 0.01]).ravel()
        depths = np.repeat(0.12 * top * shares / shares.max(), 2)
        canvas.band(axes, edges, top - depths, np.full(len(edges), top), _BARS)
    canvas.line(axes, [0, 1], [0, 1], canvas.REFERENCE)
    _observed(axes, column(points, "predicted"), points)


def _paint_belt(belt: Table, label: str, axes: Axes) -> None:
    x = column(belt, "predicted")
    for level, style in (("95", canvas.BAND), ("80", _INNER_BAND)):
        canvas.band(axes, x, column(belt, f"low{level}"), column(belt, f"high{level}"), style)
    canvas.line(axes, [0, 1], [0, 1], canvas.REFERENCE)
    canvas.line(axes, x, column(belt, "fitted"), canvas.MAIN, linewidth=1)
    axes.text(0.05, 0.92, label, transform=axes.transAxes, size=7.5)
