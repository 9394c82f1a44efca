"""Turns an analysis's numbers into rows, tables and notes of the result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedval_core.analysis.scheduler import Analysis, attempt, together
from fedval_core.analysis.scored import Scored
from fedval_core.results import Cell, Estimate, Finding, Table, finite
from fedval_core.statistics.values import NotEstimable, Value, blank

Findings: TypeAlias = Analysis[list[Finding]]


def estimate(model: str, subset: str, measure: str, term: str, value: Value) -> Estimate:
    low, high = value.interval
    note = value.note or ("undefined for these patients" if math.isnan(value.estimate) else "")
    return Estimate(
        model=model,
        subset=subset,
        measure=measure,
        term=term,
        estimate=finite(value.estimate),
        se=finite(value.se),
        low=finite(low),
        high=finite(high),
        p=finite(value.p),
        note=note,
    )


def row(view: Scored, measure: str, value: Value, term: str = "") -> Estimate:
    """With the view's own note, such as which of its scores were merged."""
    found = estimate(view.model, view.subset, measure, term, value)
    if view.note and view.note not in found.note:
        return found.model_copy(update={"note": "; ".join(filter(None, [found.note, view.note]))})
    return found


def table(view: Scored | None, kind: str, term: str = "", /, **columns: Any) -> Table:
    stored = {name: _cells(values) for name, values in columns.items()}
    where = {"model": view.model, "subset": view.subset} if view else {}
    return Table(kind=kind, term=term, columns=stored, **where)


def or_blank(view: Scored, rows: Iterable[str | tuple[str, str]], analysis: Findings) -> Findings:
    """The analysis's findings or, if it cannot be estimated, these rows with the reason."""
    found = yield from attempt(analysis)
    if not isinstance(found, NotEstimable):
        return found
    named = [(each, "") if isinstance(each, str) else each for each in rows]
    return [row(view, measure, blank(found), term) for measure, term in named]


def gathered(analyses: Sequence[Findings] | Mapping[Any, Findings]) -> Findings:
    """Run analyses side by side and join their findings."""
    named = analyses if isinstance(analyses, Mapping) else dict(enumerate(analyses))
    return [finding for found in (yield from together(named)).values() for finding in found]


def threshold_term(threshold: float) -> str:
    return f"{threshold:.15g}"


def _cells(values: Any) -> list[Cell]:
    if isinstance(values, np.ndarray) and np.isfinite(values).all():
        return values.astype(float).tolist()
    return [each if isinstance(each, str) else finite(each) for each in values]
