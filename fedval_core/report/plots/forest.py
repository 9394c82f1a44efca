"""Forest plots of the sites' results, over their random-effects summary."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedval_core.report.display import MEASURE_NAMES, blank, sentences, significant
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots import canvas
from fedval_core.report.plots.canvas import Scale
from fedval_core.report.reading import Reading
from fedval_core.results import Estimate

_IDEAL = {"auc": math.nan, "oe_ratio": 0.0, "citl": 0.0, "slope": 1.0}  # O/E is drawn as its log
_SUMMARIES = ("Random-effects mean", "Prediction for a new site")
_MOST_SITES, _ROW, _NAMES, _GAP = 50, 0.155, 1.65, 0.2


@dataclass(frozen=True)
class _Column:
    """One measure. Estimates are rows of value, low and high."""

    measure: str
    sites: np.ndarray
    mean: np.ndarray
    prediction: np.ndarray
    withheld: list[bool]


def forest_figures(reading: Reading, model: str) -> list[FigureSpec]:
    columns = [_column(reading, model, measure) for measure in _IDEAL]
    columns = [each for each in columns if np.isfinite(each.sites[:, 0]).any()]
    if not columns:
        return []
    caption = sentences(
        "Squares are the sites' estimates with 95% intervals; an arrow marks one that runs off the "
        "scale. The diamond spans the interval of the random-effects mean, and the bar is the 95% "
        "prediction interval",
        "Dotted lines mark perfect calibration" * (columns[-1].measure != "auc"),
        reading.pooled_note,
    )
    sites, specs = reading.result.sites, []
    for name, title, part in canvas.in_parts(
        f"sites-{reading.slugs[model]}", f"{reading.names[model]} by site", len(sites), _MOST_SITES
    ):
        size = canvas.WIDTH if len(columns) > 1 else 4.2, _ROW * (len(part) + 3) + 0.55
        paint, stamp = partial(_paint, sites, columns, part), reading.stamp(observed=False)
        specs.append(canvas.figure_spec(name, title, caption, size, paint, stamp))
    return specs


def _column(reading: Reading, model: str, measure: str) -> _Column:
    def placed(found: Estimate | None) -> np.ndarray:
        values = np.array([found.estimate, found.low, found.high] if found else [None] * 3, float)
        return np.log(np.maximum(values, 1e-3)) if measure == "oe_ratio" else values

    found = [reading.estimate(model, measure, subset=f"site:{s}") for s in reading.result.sites]
    return _Column(
        measure,
        np.array([placed(each) for each in found]),
        placed(reading.estimate(model, measure, subset="meta")),
        placed(reading.estimate(model, "prediction_interval", measure, subset="meta")),
        [bool(each and blank(each.note).text == "withheld") for each in found],
    )


def _scale(column: _Column) -> Scale:
    """Wide enough for every estimate, but not stretched by a small site's interval."""
    centres = np.append(column.sites[:, 0], _IDEAL[column.measure])
    widths = column.sites[:, 2] - column.sites[:, 1]
    reach = max(np.nanmax(centres) - np.nanmin(centres), np.median(np.nan_to_num(widths)), 0.1)
    ends = np.concatenate([centres, column.sites.ravel(), column.mean, column.prediction])
    low = max(np.nanmin(ends), np.nanmin(centres) - 0.6 * reach) - 0.06 * reach
    high = min(np.nanmax(ends), np.nanmax(centres) + 0.6 * reach) + 0.06 * reach
    if column.measure != "oe_ratio":
        ticks = Scale("", low, high).positions()
        return Scale("", low, high, ticks=ticks[:: math.ceil(len(ticks) / 4)])
    ticks = np.log(Scale("", math.exp(low), math.exp(high)).positions()).tolist()
    if high - low > math.log(4):
        step = math.log(2) * math.ceil((high - low) / math.log(2) / 4)
        ticks = [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
    ticks = ticks[:: math.ceil(len(ticks) / 4)]
    return Scale("", low, high, lambda at: significant(math.exp(at), 3), ticks)


def _paint(sites: list[str], columns: list[_Column], part: range, figure: Figure) -> None:
    rows = len(part) + 3
    top, width = 0.28 + _ROW * rows, (figure.get_figwidth() - _NAMES) / len(columns) - _GAP
    places = [*(np.arange(len(part)) + 0.5), rows - 1.7, rows - 0.7]
    names = [*(canvas.fitted(sites[i], 26) for i in part), *_SUMMARIES]
    for place, name in zip(places, names, strict=True):
        style = "italic" if place > len(part) else "normal"
        baseline = top - _ROW * place - 0.035
        canvas.write(figure, _NAMES - 0.1, baseline, name, size=7.5, style=style, ha="right")
    for i, column in enumerate(columns):
        left = _NAMES + i * (width + _GAP)
        box, y = (left, 0.28, width, _ROW * rows), Scale("", rows, 0, ticks=())
        axes = canvas.new_axes(figure, box, _scale(column), y)
        axes.spines["left"].set_visible(False)
        heading = MEASURE_NAMES[column.measure]
        canvas.write(figure, left + width / 2, top + 0.07, heading, ha="center", weight="bold")
        _paint_column(axes, column, part, np.array(places))


def _paint_column(axes: Axes, column: _Column, part: range, places: np.ndarray) -> None:
    left, right = axes.get_xlim()
    value, low, high = column.sites[part].T
    y, (at_mean, at_prediction) = places[:-2], places[-2:]
    stripes = y[::2]
    across = canvas.strokes([left] * len(stripes), [right] * len(stripes))
    pale = {"color": "#f1f4f6", "linewidth": 72 * _ROW, "zorder": 0}
    canvas.line(axes, across, canvas.strokes(stripes, stripes), pale)
    # The line of perfect calibration breaks for the words that stand in for an estimate.
    blanks = places[np.isnan([*value, column.mean[0], column.prediction[0]])]
    runs = canvas.strokes([0, *(blanks + 0.5)], [*(blanks - 0.5), axes.get_ylim()[0]])
    canvas.line(axes, np.full(len(runs), _IDEAL[column.measure]), runs, canvas.REFERENCE)
    canvas.line(axes, canvas.strokes(low, high), canvas.strokes(y, y), canvas.WHISKER)
    canvas.line(axes, value, y, canvas.DOTS, marker="s", color=canvas.BLUE)

    mean, mean_low, mean_high = column.mean
    tips = np.array([0, 0.38, 0])
    diamond = [mean_low, mean, mean_high], at_mean - tips, at_mean + tips
    canvas.band(axes, *diamond, {"facecolor": canvas.INK})
    canvas.line(axes, column.prediction[1:], [at_prediction] * 2, {"color": canvas.ORANGE, "lw": 3})

    limits = np.vstack([column.sites[part], column.mean, column.prediction])
    for edge, beyond, head in (
        (left, limits[:, 1] < left, "<"),
        (right, limits[:, 2] > right, ">"),
    ):
        if beyond.any():
            at = places[beyond]
            canvas.line(axes, [edge] * len(at), at, canvas.DOTS, marker=head, clip_on=False)
    withheld = [*(column.withheld[i] for i in part), False, False]
    for i in np.flatnonzero(np.isnan(limits[:, 0])):
        text = "withheld" if withheld[i] else "not estimable"
        axes.text((left + right) / 2, places[i] + 0.22, text, ha="center", size=7, c=canvas.QUIET)
