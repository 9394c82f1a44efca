"""Leave-one-site-out validation of the logistic recalibration.

Each site fits the recalibration to the other sites' sums, scores its own patients, and adds the
outcome to a masked sum. The pooled total less a fold would be that site's own table, so the folds'
coefficients never leave the sites.
"""

import math
from dataclasses import replace

import numpy as np

from fedval_core.analysis import performance
from fedval_core.analysis.cells import whole
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, gathered, or_blank, row, threshold_term
from fedval_core.analysis.fitting import at_zero, distinct_risks, polynomial
from fedval_core.analysis.scheduler import Analysis, together
from fedval_core.analysis.scored import Scored, both_classes
from fedval_core.analysis.withholding import POOLING_SCALES, site_statements
from fedval_core.protocol.queries import Array, HeldOut
from fedval_core.results import Finding
from fedval_core.statistics.decisions import Treated
from fedval_core.statistics.meta import RandomEffects, moment_tau2, typical_variance
from fedval_core.statistics.values import NotEstimable, Value, blank, from_scale


def analyse(federation: Federation) -> Findings:
    analyses = {}
    for name, view in federation.observed.items():
        if len(federation.roster.sites) > 1 and view.risks is not None:
            named = replace(view, subset="held_out")
            analyses[name] = or_blank(named, POOLING_SCALES, _validate(federation, named))
    return gathered(analyses)


def _validate(federation: Federation, view: Scored) -> Findings:
    basis = polynomial(view, 1)
    if distinct_risks(view) < 2:
        raise NotEstimable("too few distinct risks to recalibrate")
    needed: dict[str, Analysis] = {
        "stated": site_statements(federation.main[view.model]),
        "zero": at_zero(view, basis),
        "classes": both_classes(view),
    }
    stated, zero, _ = (yield from together(needed)).values()
    if np.count_nonzero(stated.sizes) < 2:
        raise NotEstimable("only one site has patients that the model scores")
    level, tilt = zero.gradient[0].tolist()
    histogram = view.sizes if view.tabled else federation.census.histograms[view.model, 0, ""]
    filled = np.flatnonzero(histogram)
    # A fold that treats one more score at one site would show that site's count for the score.
    thresholds = () if view.tabled and view.min_group > 1 else federation.study.thresholds
    gradient = level, tilt * basis.scale + level * basis.centre
    pooled = tuple(filled.tolist()), whole(histogram[filled]), gradient
    query = HeldOut(view.model, view.merged, *pooled, stated, len(thresholds))
    sums = yield query
    (size, events, expected, error, error_squared), fixed = sums[:5], sums[5:25].reshape(4, 5)

    tau2 = tuple(moment_tau2(*each) for each in fixed)
    random = (yield replace(query, tau2=tau2))[5:25].reshape(4, 5) if any(tau2) else fixed
    size, events = round(size), round(events)
    findings: list[Finding] = [
        row(view, "n", Value(size)),
        row(view, "events", Value(events)),
        row(
            view,
            "brier",
            performance.mean_error(np.array([error]), np.array([error_squared]), size),
        ),
        row(
            view,
            "oe_ratio",
            performance.observed_over_expected(events, np.array([expected]), size),
            "overall",
        ),
    ]
    for i, measure in enumerate(POOLING_SCALES):
        findings += _pooled(view, measure, fixed[i], random[i], tau2[i])
    true_positives, false_positives = sums[25:].reshape(2, 1, len(thresholds))
    counts = Treated(np.array(thresholds), true_positives, false_positives, events, size)
    benefits = zip(thresholds, performance.by_threshold(counts, counts.net_benefit()), strict=True)
    return findings + [
        row(view, "net_benefit", value, threshold_term(at)) for at, value in benefits
    ]


def _pooled(view: Scored, measure: str, fixed: Array, random: Array, tau2: float) -> list[Finding]:
    """Random effects from the sums of 1, w, w², w·θ and w·θ² over the sites."""
    sites, weight, _, total, squares = random
    if sites < 1.5:
        return [row(view, measure, blank("fewer than two sites could release this measure"))]
    scale, mean = POOLING_SCALES[measure], total / weight
    se = math.sqrt(max(squares - total * mean, 0) / ((sites - 1) * weight))
    i2 = tau2 / (tau2 + typical_variance(*fixed[:3]))
    pooled = RandomEffects(round(sites), mean, se, weight**-0.5, tau2, i2, math.nan)
    low, high = (from_scale(each, scale) for each in pooled.interval(max(se, pooled.ordinary_se)))
    value = Value(from_scale(mean, scale), limits=(low, high), note=f"{pooled.sites} sites")
    return [
        row(view, measure, value),
        row(view, "tau2", Value(tau2), measure),
        row(view, "i2", Value(i2), measure),
    ]
