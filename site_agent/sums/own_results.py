"""A site's results for its own patients: the coordinator's analyses, as a federation of one."""

import math
from dataclasses import replace

import numpy as np

from fedval_core.analysis import performance, scored
from fedval_core.analysis.census import keep_apart, scored_by
from fedval_core.analysis.fitting import at_zero
from fedval_core.analysis.scheduler import Analysis, drive, together
from fedval_core.analysis.scored import Scored
from fedval_core.analysis.withholding import POOLING_SCALES, may_release
from fedval_core.protocol.queries import (
    SITE_MEASURES,
    Array,
    Basis,
    Context,
    Count,
    HeldOut,
    Key,
    Linear,
    Merged,
    SiteResults,
)
from fedval_core.statistics.regression import design, likelihood, maximise
from fedval_core.statistics.values import NotEstimable, Value, blank
from fedval_core.study.evaluation import logit
from site_agent.sums.engine import Engine


def own_context(engine: Engine, context: Context, min_group: int) -> Context:
    """Leaves out the few patients by whom two models' results at this site would differ."""
    study, key = engine.study, ("own context", context, min_group)
    if min_group == 1 or len(study.models) == 1:
        return context
    if key not in engine.memo:
        sets = study.file.imputation.sets if study.file.imputation else 0
        populations = [scored_by(name, sets=sets) for name in study.models]
        engine.memo[key] = drive(
            keep_apart(populations, context, min_group), engine.answer, context
        )[0]
    return engine.memo[key]


def size_and_ability(
    engine: Engine, model: str, sets: int, context: Context, min_group: int
) -> tuple[int, bool]:
    keys = Key(f"score:{model}", 1), Key(f"outcome:{model}", 2)
    without, events = engine.sums(Count(scored_by(model, sets=sets), keys), context).ravel().round()
    return int(without + events), may_release(events, without + events, min_group)


def site_results(engine: Engine, query: SiteResults, context: Context) -> Array:
    def analysis() -> Analysis[list[Value]]:
        view = yield from _own_view(engine, query.model, query.sets, query.merged)
        measures = {name: each(view) for name, each in performance.MAIN_MEASURES.items()}
        measures["intercept"] = performance.intercept(view)
        measures["own_intercept"] = _beside(view, query.recalibration)
        values = yield from together(
            {name: performance.value_or_blank(measures[name]) for name in SITE_MEASURES}
        )
        thresholds = np.array(engine.study.thresholds)
        benefits = [blank("")] * len(thresholds)
        if view.risks is not None and len(thresholds):
            counts = yield from performance.treated(
                view, thresholds, engine.bins.least_treated(thresholds)
            )
            benefits = performance.by_threshold(counts, counts.net_benefit())
        return [*values.values(), *benefits]

    values = drive(analysis(), engine.answer, context)
    return np.array([(v.estimate, v.se, v.df if math.isfinite(v.df) else math.nan) for v in values])


def _own_view(engine: Engine, model: str, sets: int, merged: Merged | None) -> Analysis[Scored]:
    identity = scored.Identity(("own",), model, "", scored_by(model, sets=sets), 1)
    key = merged.key if merged else engine.bins.key(f"bin:{model}")
    sizes = (yield Count(identity.population, (key,)))[0]
    if merged is None:
        return scored.continuous(identity, engine.bins, sizes)
    risks = None if merged.risks is None else np.array(merged.risks)
    return scored.tabled(identity, key, sizes, risks, np.column_stack([np.arange(len(sizes))] * 3))


def _on_line(view: Scored, line: tuple[float, float]) -> Scored:
    return scored.rescaled(view, "line", Linear(line[0], (view.logit,), (line[1],)), *line)


def _beside(view: Scored, line: tuple[float, float] | None) -> Analysis[Value]:
    """What this site would add to the pooled recalibration's intercept."""
    if line is None:
        raise NotEstimable("there is no pooled recalibration")
    return (yield from performance.citl(_on_line(view, line)))


def held_out(engine: Engine, query: HeldOut, context: Context, *, releases: bool) -> Array:
    """This site's share of the leave-one-site-out sums. Its fold's coefficients stay here."""
    key = replace(query, tau2=(0.0, 0.0, 0.0, 0.0)), context
    if key not in engine.memo:
        engine.memo[key] = drive(_fold(engine, query), engine.answer, context)
    totals, values, positives = engine.memo[key]
    pooled = np.zeros((len(POOLING_SCALES), 5))
    for i, (measure, scale) in enumerate(POOLING_SCALES.items()):
        if releases and values[measure].se > 0:
            theta, variance = values[measure].for_pooling(scale)
            weight = 1 / (variance + query.tau2[i])
            pooled[i] = 1, weight, weight**2, weight * theta, weight * theta**2
    return np.concatenate([totals, pooled.ravel(), positives])


def _fold(engine: Engine, query: HeldOut) -> Analysis[tuple[Array, dict[str, Value], Array]]:
    own = yield from _own_view(engine, query.model, 0, query.merged)
    if not own.patients:
        return np.zeros(5), dict.fromkeys(POOLING_SCALES, blank("")), np.zeros(2 * query.thresholds)
    filled, basis = np.array(query.bins), Basis(1)
    logits = logit(own.need_risks()) if own.tabled else engine.bins.logits
    counts = np.bincount(filled, query.counts, len(logits))
    own_counts = (
        yield Count(
            own.population, (own.key if own.tabled else engine.bins.key(f"bin:{query.model}"),)
        )
    )[0]
    others, points = (counts - own_counts)[filled], logits[filled]
    gradient = np.array(query.gradient) - (yield from at_zero(own, basis)).gradient
    columns = design(points, basis)
    event_sums = gradient - likelihood(columns, points, others, 0.0, np.zeros((1, 2))).gradient
    fitted = maximise(columns, points, np.maximum(others, 0), 0.0, event_sums=event_sums)
    a, b = (fitted.coefficients[0] + [0, 1]).tolist()
    # Where the others cannot recalibrate, the model stays as it was. Sitting out would shrink the
    # total by exactly this site's events.
    view = _on_line(own, (a, b) if fitted.converged and b > 0 else (0.0, 1.0))

    needed: dict[str, Analysis] = {
        "sums": performance.risk_sums(view),
        "events": performance.events(view),
    }
    needed |= {
        name: performance.value_or_blank(performance.MAIN_MEASURES[name](view))
        for name in POOLING_SCALES
    }
    found = yield from together(needed)
    sums = [found["sums"][name][0] for name in ("risk", "error", "error_squared")]
    thresholds = np.array(engine.study.thresholds[: query.thresholds])
    treated = yield from performance.treated(
        view, thresholds, engine.bins.least_treated(thresholds)
    )
    positives = np.append(treated.true_positives, treated.false_positives)
    return np.array([own.patients, found["events"].estimate, *sums]), found, positives
