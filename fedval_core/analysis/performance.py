"""The main measures of one model on one population: the whole cohort, a subgroup or a site."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedval_core.analysis.fitting import fit, polynomial
from fedval_core.analysis.scheduler import Analysis, attempt, shared, together
from fedval_core.analysis.scored import Scored, both_classes, count_outcomes, event_table
from fedval_core.analysis.terms import cross_products
from fedval_core.protocol.queries import Array, Key, Lookup, Moments, Transform
from fedval_core.statistics.decisions import Treated
from fedval_core.statistics.discrimination import delong, placements
from fedval_core.statistics.values import NotEstimable, Value, blank, combine

_POISSON_UPPER_LIMIT_OF_ZERO = -math.log(0.025)


def patients(view: Scored) -> Analysis[Value]:
    yield from ()
    return Value(view.patients) if view.patients or not view.note else blank(view.note)


def events(view: Scored) -> Analysis[Value]:
    return Value(round((yield from event_table(view)).sum()))


def auc(view: Scored) -> Analysis[Value]:
    """The chance that a patient with the event scores above one without. Never flipped."""
    return (yield from shared((*view.path, "auc"), _auc(view)))


def _auc(view: Scored) -> Analysis[Value]:
    with_event, without = yield from both_classes(view)
    if np.count_nonzero(view.sizes) == 1:
        cell = int(view.sizes.argmax())
        if view.values[cell, 0] < view.values[cell, 2] or len(view.points) > 1:
            raise NotEstimable("too few patients to tell any two scores apart")
        return Value(0.5, note="every patient has the same score, so there is no interval")
    if view.parent or view.population.sets:
        areas, covariances = yield from joint_aucs([view])
        areas, variances = np.clip(areas[:, 0], 0, 1), covariances[:, 0, 0]
    else:
        areas, variances = (np.array([each]) for each in delong(with_event, without))
    if not np.all(np.isfinite(variances)):
        return Value(areas.mean(), note="an interval needs two patients in each outcome class")
    if variances.max() < 1e-18 or abs(areas.mean() - 0.5) > 0.5 - 1e-9:
        return Value(areas.mean(), note="the score separates the outcomes, so there is no interval")
    return combine(areas, variances, scale="unit", complete_df=view.patients - 1)


def joint_aucs(views: Sequence[Scored]) -> Analysis[tuple[Array, Array]]:
    """By set, the AUCs of several models on the same patients, and DeLong's covariance.

    Sites add up each patient's placement in a pooled table. That table may be a guess or an
    average: its error cancels between the two classes, because its cell sizes are right.
    """
    tables = yield from together({i: both_classes(view) for i, view in enumerate(views)})
    columns, guessed = [], []
    for view, table in zip(views, tables.values(), strict=True):
        of_event, of_other, area = placements(*table)
        columns.append(
            Lookup(view.key, tuple(of_other.tolist()), view.outcome, tuple(of_event.tolist()))
        )
        guessed.append(area)
    first = views[0]
    query = Moments(
        first.population, tuple(columns), "all", Key(first.outcome, 2), (), first.patients
    )
    products = cross_products((yield query), len(views))
    sizes = products[..., :1, :1]
    means = products[..., :1, 1:] / sizes
    spread = products[..., 1:, 1:] - sizes * means * np.swapaxes(means, -1, -2)
    covariances = (spread / np.where(sizes > 1, sizes * (sizes - 1), np.nan)).sum(axis=1)
    return means[:, :, 0].sum(axis=1) - guessed, covariances


def risk_sums(view: Scored) -> Analysis[dict[str, Array]]:
    """By set, sums of the risk, the squared error, its square, and its variance if calibrated."""
    view.need_risks()
    return shared((*view.path, "risk sums"), _risk_sums(view))


def _risk_sums(view: Scored) -> Analysis[dict[str, Array]]:
    if view.from_table:
        risk, with_event = view.need_risks(), (yield from event_table(view))
        without = view.sizes - with_event
        sums = [view.sizes @ risk, view.sizes @ null_variance(risk)]
        sums += [with_event @ (1 - risk) ** power + without @ risk**power for power in (2, 4)]
        totals = np.array([sums])
    else:
        error = Transform(view.risk, "squared_error", view.outcome)
        columns = (view.risk, Transform(view.risk, "null_variance"), error)
        query = Moments(view.population, columns, "squares", patients=view.patients)
        totals = (yield query)[:, 0, [1, 2, 3, 6]]
    return dict(zip(("risk", "null_variance", "error", "error_squared"), totals.T, strict=True))


def null_variance(risk: Array) -> Array:
    """Of a patient's squared error, if the risk is right."""
    return (1 - 2 * risk) ** 2 * risk * (1 - risk)


def oe_ratio(view: Scored) -> Analysis[Value]:
    """Observed over expected events. Above 1, the model underestimates risk."""
    expected = (yield from risk_sums(view))["risk"]
    return observed_over_expected((yield from events(view)).estimate, expected, view.patients)


def observed_over_expected(observed: float, expected: Array, size: int) -> Value:
    if expected.min() < 1e-12:
        raise NotEstimable("the model expects no events")
    if observed == 0:
        return Value(0.0, limits=(0.0, _POISSON_UPPER_LIMIT_OF_ZERO / expected.mean()))
    if observed == size:
        return Value(observed / expected.mean(), note="every patient had the event: no interval")
    variance = np.full(len(expected), 1 / observed - 1 / size)
    return combine(observed / expected, variance, scale="log", complete_df=size - 1)


def brier(view: Scored) -> Analysis[Value]:
    """The mean squared error of the risks, with its empirical standard error."""
    sums = yield from risk_sums(view)
    return mean_error(sums["error"], sums["error_squared"], view.patients)


def mean_error(total: Array, squares: Array, size: int) -> Value:
    if size < 2:
        return Value(float(total.mean()))
    variance = (squares - total**2 / size) / (size * (size - 1))
    return combine(total / size, variance, complete_df=size - 1)


def citl(view: Scored) -> Analysis[Value]:
    """Calibration-in-the-large: the intercept, with the linear predictor as offset."""
    return (yield from fit(view, polynomial(view, 0))).values[0]


def recalibration(view: Scored) -> Analysis[list[Value]]:
    """a and b of logit P = a + b x."""
    return (yield from fit(view, polynomial(view, 1))).values


def intercept(view: Scored) -> Analysis[Value]:
    return (yield from recalibration(view))[0]


def slope(view: Scored) -> Analysis[Value]:
    return (yield from recalibration(view))[1]


def treated(view: Scored, thresholds: Array, least_treated: Array) -> Analysis[Treated]:
    """By set, who is treated at each threshold. NaN where the small-group rule forbids the cut."""
    chosen = view.need_risks() >= least_treated[:, None]
    if view.parent or view.population.sets:
        changes = np.flatnonzero(np.diff(chosen, axis=1).any(axis=0)) + 1
        permitted = [cell for cell in changes if view.boundaries is None or cell in view.boundaries]
        starts = np.array([0, *permitted])
        sizes = np.add.reduceat(view.sizes, starts)
        share = np.add.reduceat(chosen * view.sizes, starts, axis=1) / sizes
        table = yield from count_outcomes(view, view.joined(starts), sizes, per_set=True)
        sizes, with_event = table.sum(axis=-1), table[..., 1]
        chosen = np.where(np.abs(share - 0.5) < 0.5 - 1e-9, np.nan, np.nan_to_num(share).round())
    else:
        sizes, with_event = view.sizes, (yield from event_table(view))[None]
    positives = with_event @ chosen.T, (sizes - with_event) @ chosen.T
    return Treated(thresholds, *positives, round(with_event[0].sum()), view.patients)


def by_threshold(counts: Treated, measure: tuple[Array, Array]) -> list[Value]:
    """One of the measures of `counts`, pooled over the sets."""
    estimates, variances = measure
    finite = np.asarray(np.isfinite(estimates).all(axis=0))
    if np.isnan(counts.true_positives).any() or counts.events:
        reason = "too few patients on one side of this threshold"
    else:
        reason = "no events"
    return [
        combine(each, variance, complete_df=counts.patients - 1) if known else blank(reason)
        for each, variance, known in zip(estimates.T, variances.T, finite, strict=True)
    ]


MAIN_MEASURES: dict[str, Callable[[Scored], Analysis[Value]]] = {
    "n": patients,
    "events": events,
    "auc": auc,
    "oe_ratio": oe_ratio,
    "citl": citl,
    "slope": slope,
    "brier": brier,
}


def value_or_blank(analysis: Analysis[Value]) -> Analysis[Value]:
    found = yield from attempt(analysis)
    return blank(found) if isinstance(found, NotEstimable) else found


def main_measures(view: Scored) -> Analysis[dict[str, Value]]:
    return together({name: value_or_blank(each(view)) for name, each in MAIN_MEASURES.items()})
