"""Does a new marker add to a model?

The marker always stands beside a free intercept, or it would be credited with repairing the
model's calibration. It is tested by likelihood ratio, never by comparing nested models' AUCs.
"""

from dataclasses import replace

import numpy as np

from fedval_core.analysis import performance, scored
from fedval_core.analysis.census import scored_by
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, gathered, or_blank, row
from fedval_core.analysis.fitting import (
    Fit,
    fit,
    fit_from,
    likelihood_ratio,
    polynomial,
    regression,
)
from fedval_core.analysis.measures.roc import roc_table
from fedval_core.analysis.publishing import origin, published
from fedval_core.analysis.scheduler import Analysis, attempt, together
from fedval_core.analysis.scored import Scored
from fedval_core.analysis.terms import screen
from fedval_core.models.updating import equation, with_equation
from fedval_core.protocol.queries import Count, Linear, Population, Term, Transform
from fedval_core.results import Finding
from fedval_core.statistics.values import NotEstimable, Value, blank


def analyse(federation: Federation) -> Findings:
    return gathered(
        {
            (name, i): or_blank(view, [("extension", marker.text)], _extend(federation, view, i))
            for name, view in federation.main.items()
            for i, marker in enumerate(federation.study.models[name].markers)
        }
    )


def _extend(federation: Federation, whole: Scored, index: int) -> Findings:
    study, column = federation.study, f"marker:{index}:{whole.model}"
    population = scored_by(whole.model, column, sets=study.sets)
    patients = federation.census.size(population)
    if patients < 2 * whole.min_group:
        raise NotEstimable("too few patients have both the score and the marker")
    first: dict[str, Analysis] = {
        "view": _narrowed_and_fitted(federation, whole, population),
        "term": screen(population, [column], whole.min_group, patients=patients),
    }
    view, (term,) = (yield from together(first)).values()
    if term is None:
        raise NotEstimable("the marker is constant, or singles out too few patients")
    marker = study.models[view.model].markers[index].text
    return (
        yield from gathered(
            {
                "offset": _beside_intercept(federation, view, term, marker),
                "slope": or_blank(
                    view, [("extension_with_slope", marker)], _beside_slope(view, term, marker)
                ),
            }
        )
    )


def _narrowed_and_fitted(
    federation: Federation, whole: Scored, population: Population
) -> Analysis[Scored]:
    """The fit without the marker is shared, so making it during the screening saves rounds."""
    view = yield from federation.narrowed(whole, population)
    yield from _without(view, 0)
    return view


def _without(view: Scored, degree: int) -> Analysis[Fit]:
    return (yield from fit(view, polynomial(view, degree))).finite()


def _with_marker(view: Scored, term: Term, degree: int) -> Analysis[tuple[Fit, Fit]]:
    """The fits with and without the marker."""
    without = yield from _without(view, degree)
    query = regression(view, without.query.basis, [term])
    start = np.column_stack([without.maximum.coefficients, np.zeros(view.sets)])
    return (yield from fit_from(query, start)).finite(), without


def _beside_slope(view: Scored, term: Term, marker: str) -> Findings:
    fitted, without = yield from _with_marker(view, term, 1)
    test = yield from likelihood_ratio(view, fitted, without)
    return [row(view, "extension_with_slope", replace(fitted.values[-1], p=test.p), marker)]


def _beside_intercept(federation: Federation, view: Scored, term: Term, marker: str) -> Findings:
    fitted, without = yield from _with_marker(view, term, 0)
    shift, weight = fitted.values
    linear = Linear(shift.estimate, (view.logit, term.column), (1.0, weight.estimate))
    needed: dict[str, Analysis] = {
        "test": likelihood_ratio(view, fitted, without),
        "own": attempt(_performance(federation, view, linear, marker)),
        "events": performance.events(view),
    }
    test, own, events = (yield from together(needed)).values()
    wald = Value((weight.estimate / weight.se) ** 2, p=weight.wald_p)
    findings: list[Finding] = [
        row(view, "extension", replace(weight, p=test.p, note=f"{view.patients} patients"), marker),
        row(view, "extension_lr", test, marker),
        row(view, "extension_wald", wald, marker),
        *(
            [row(view, "extension_auc", blank(own), marker)]
            if isinstance(own, NotEstimable)
            else own
        ),
    ]
    model = federation.study.models[view.model].model
    if model.kind != "points":
        intercept, terms = equation(model)
        terms[marker] = terms.get(marker, 0.0) + weight.estimate
        made_by = origin(federation, view, "extension", events.estimate)
        extended = with_equation(
            model, intercept + shift.estimate, terms, made_by, federation.study.variables
        )
        findings += published(view, model, extended, marker=marker)
    return findings


def _performance(federation: Federation, view: Scored, linear: Linear, marker: str) -> Findings:
    risk = Transform(linear, "risk")
    columns = Transform(risk, "risk_bin"), risk, linear
    histogram = (yield Count(view.population, (federation.bins.key(columns[0]),)))[0]
    identity = view.identity("extended", marker)
    extended = scored.continuous(identity, federation.bins, histogram, columns=columns)
    needed: dict[str, Analysis] = {
        "extension_auc": performance.auc(extended),
        "extension_brier": performance.brier(extended),
    }
    values = yield from together(needed)
    return [
        *(
            row(view, name, replace(value, note="apparent"), marker)
            for name, value in values.items()
        ),
        roc_table(view, *(yield from scored.both_classes(extended)), marker),
    ]
