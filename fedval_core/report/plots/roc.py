"""ROC curves: together, each with its band, and with a marker added."""

from functools import partial

from matplotlib.axes import Axes

from fedval_core.report.display import inline, sentences
from fedval_core.report.document import FigureSpec
from fedval_core.report.plots import canvas
from fedval_core.report.plots.canvas import Panel, Scale, Style
from fedval_core.report.reading import Reading, column
from fedval_core.results import Table

_X, _Y = Scale("1 − specificity", 0, 1), Scale("Sensitivity", 0, 1)
_CHANCE = {"Chance": canvas.REFERENCE}


def roc_figures(reading: Reading) -> list[FigureSpec]:
    curves = {model: found for model in reading.models if (found := reading.table("roc", model))}
    panels = [
        Panel(
            reading.names[model],
            _X,
            _Y,
            partial(
                _paint,
                [(curve, canvas.MAIN)],
                reading.table("roc_band", model),
                f"AUC {inline(reading.cell(model, 'auc', subset=reading.observed))}",
            ),
        )
        for model, curve in curves.items()
    ]
    caption = sentences(
        "Sensitivity against the false-positive rate at every cut-off. Bands are pointwise 95% "
        "bootstrap intervals of sensitivity",
        reading.observed_note,
    )
    key = {"Model": canvas.MAIN, "95% band": canvas.BAND} | _CHANCE
    return _together(reading, curves) + canvas.panel_figures(
        "roc", "ROC curves with their bands", caption, panels, key=key, stamp=reading.stamp()
    )


def _together(reading: Reading, curves: dict[str, Table]) -> list[FigureSpec]:
    """Only for models of one outcome, and no more than can be told apart."""
    models = reading.study.models
    shared = [name for name in curves if models[name].outcome.root == reading.study.outcome.root]
    if not 1 < len(shared) <= len(canvas.SERIES):
        return []
    styles = dict(zip(shared, canvas.SERIES, strict=False))
    key = {
        f"{canvas.fitted(reading.names[name], 44)}: AUC "
        f"{reading.cell(name, 'auc', subset=reading.observed).text}": style
        for name, style in styles.items()
    }
    paint = partial(_paint, [(curves[name], style) for name, style in styles.items()], None, "")
    caption = sentences(
        "Each curve is of the patients whom that model can score; the dotted diagonal is chance",
        reading.observed_note,
    )
    return canvas.panel_figures(
        "roc-together",
        "ROC curves of the models together",
        caption,
        [Panel(reading.describe(reading.study.outcome), _X, _Y, paint)],
        key=key,
        stamp=reading.stamp(),
        layout=canvas.Layout(width=3.3, height=3.3, right=0.5),
    )


def extension_figures(reading: Reading) -> list[FigureSpec]:
    panels = []
    for model in reading.models:
        original = reading.table("roc", model)
        for curve in reading.tables("roc", model):
            if curve.term:
                curves = [(original, canvas.MAIN)] if original else []
                paint = partial(_paint, [*curves, (curve, canvas.SECOND)], None, "")
                panels.append(Panel(f"{reading.names[model]} + {curve.term}", _X, _Y, paint))
    given, extended = ("complete cases", "imputed data, ") if reading.imputes else ("", "")
    key = {
        "As given" + f" ({given})" * bool(given): canvas.MAIN,
        f"Extended ({extended}apparent)": canvas.SECOND,
    }
    caption = (
        "The extended model is shown on the patients that it was fitted to, so its curve is "
        "optimistic. The two curves can be of different patients, and are no test of the marker."
    )
    stamp = "Synthetic data" * reading.study.file.synthetic
    title = "ROC curves with a marker added"
    return canvas.panel_figures("extension", title, caption, panels, key=key | _CHANCE, stamp=stamp)


def _paint(curves: list[tuple[Table, Style]], band: Table | None, label: str, axes: Axes) -> None:
    if band:
        rates, low, high = (column(band, name) for name in ("false_positive_rate", "low", "high"))
        canvas.band(axes, rates, low, high, canvas.BAND)
    canvas.line(axes, [0, 1], [0, 1], canvas.REFERENCE)
    for curve, style in curves:
        points = column(curve, "false_positive_rate"), column(curve, "sensitivity")
        canvas.line(axes, *points, style, clip_on=False)
    if label:
        axes.text(1, 0.04, label, ha="right", size=7.5)
