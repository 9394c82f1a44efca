"""The main measures of every model, in the whole cohort and in each subgroup."""

import math

import numpy as np

from fedval_core.analysis import performance
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, gathered, or_blank, row
from fedval_core.analysis.fitting import as_given, distinct_risks, fit, likelihood_ratio, polynomial
from fedval_core.analysis.scheduler import Analysis, together
from fedval_core.analysis.scored import Scored, both_classes
from fedval_core.results import Finding
from fedval_core.statistics.values import Value

_COEFFICIENTS = [("recalibration", "intercept"), ("recalibration", "slope")]
_FIT = ["scaled_brier", "r2_cox_snell", "r2_nagelkerke"]


def analyse(federation: Federation) -> Findings:
    analyses = {}
    for view in federation.cohorts + federation.subgroups:
        name = view.model, view.subset
        analyses[*name, "measures"] = _measures(view)
        analyses[*name, "recalibration"] = or_blank(view, _COEFFICIENTS, _recalibration(view))
    for view in federation.cohorts:
        name = view.model, view.subset
        analyses[*name, "fit"] = or_blank(view, _FIT, _overall_fit(view))
        analyses[*name, "test"] = or_blank(view, ["miscalibration"], _miscalibration(view))
    return gathered(analyses)


def _measures(view: Scored) -> Findings:
    values = yield from performance.main_measures(view)
    rows: list[Finding] = [row(view, name, value) for name, value in values.items()]
    for name, value in values.items():
        if not view.population.subgroup and not math.isnan(value.missing_information):
            rows.append(row(view, "missing_information", Value(value.missing_information), name))
    return rows


def _recalibration(view: Scored) -> Findings:
    values = yield from performance.recalibration(view)
    return [
        row(view, name, value, term)
        for (name, term), value in zip(_COEFFICIENTS, values, strict=True)
    ]


def _overall_fit(view: Scored) -> Findings:
    """Of the model as given. All three can be negative, and are never clipped."""
    needed: dict[str, Analysis] = {
        "sums": performance.risk_sums(view),
        "likelihood": as_given(view),
        "classes": both_classes(view),
    }
    found = yield from together(needed)
    size = view.patients
    rate, brier = found["classes"][0].sum() / size, found["sums"]["error"].mean() / size
    null = rate * math.log(rate) + (1 - rate) * math.log(1 - rate)
    cox_snell = float(np.mean(1 - np.exp(-2 * (found["likelihood"] / size - null))))
    values = [1 - brier / (rate * (1 - rate)), cox_snell, cox_snell / (1 - math.exp(2 * null))]
    note = "mean over the imputed sets" if view.population.sets else ""
    rows: list[Finding] = [
        row(view, name, Value(value, note=note)) for name, value in zip(_FIT, values, strict=True)
    ]
    if not view.population.sets:
        se = math.sqrt(found["sums"]["null_variance"][0]) / size
        rows.append(row(view, "brier", Value(brier, se), "if_calibrated"))
    return rows


def _miscalibration(view: Scored) -> Findings:
    """Intercept 0 and slope 1 together; a constant risk has only an intercept to test."""
    fitted = yield from fit(view, polynomial(view, int(distinct_risks(view) > 1)))
    return [row(view, "miscalibration", (yield from likelihood_ratio(view, fitted, None)))]
