"""Each site's own results, their random-effects summary, and whether it needs its own intercept."""

import math
from dataclasses import replace

import numpy as np
from statsmodels.stats.multitest import multipletests

from fedval_core.analysis import performance
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, estimate, gathered, table, threshold_term
from fedval_core.analysis.scheduler import Analysis, attempt, together
from fedval_core.analysis.scored import Scored
from fedval_core.analysis.withholding import POOLING_SCALES, releasing, site_statements
from fedval_core.protocol.queries import SITE_MEASURES, Array, SiteResults
from fedval_core.results import Finding, Note
from fedval_core.statistics.meta import random_effects
from fedval_core.statistics.values import NotEstimable, Scale, Value, blank, from_scale

# Odds within a tenth of the pooled model's are not worth a model of one's own; odds half as high
# again would be, so "no" needs an interval that rules them out.
_NEGLIGIBLE, _IMPORTANT = math.log(1.1), math.log(1.5)


def analyse(federation: Federation) -> Findings:
    return gathered({name: _by_site(federation, view) for name, view in federation.main.items()})


def _by_site(federation: Federation, view: Scored) -> Findings:
    names, thresholds = [site.name for site in federation.roster.sites], federation.study.thresholds
    needed: dict[str, Analysis] = {
        "stated": site_statements(view),
        "line": attempt(performance.recalibration(view)),
    }
    stated, line = (yield from together(needed)).values()
    compared = not isinstance(line, NotEstimable) and len(names) > 1
    pooled_line = (line[0].estimate, line[1].estimate) if compared else None
    releases = releasing(stated, view.min_group)
    query = SiteResults(
        view.model, view.population.sets, view.merged, pooled_line, len(thresholds), stated
    )
    answers = (yield query) if any(releases) else np.full((len(names), *query.shape), np.nan)

    rows = [(name, "") for name in SITE_MEASURES]
    rows[SITE_MEASURES.index("intercept")] = "recalibration", "intercept"
    rows += [("net_benefit", threshold_term(each)) for each in thresholds]
    values: dict[tuple[str, str], list[Value]] = {each: [] for each in rows}
    for size, able, released, answer in zip(
        stated.sizes, stated.able, releases, answers, strict=True
    ):
        reason = _reason(view, size, able=able, released=released)
        for (measure, term), numbers in zip(rows, answer, strict=True):
            values[measure, term].append(
                Value(size) if measure == "n" else _value(measure, numbers, reason)
            )
    own = _adjusted(values.pop(("own_intercept", "")))
    findings: list[Finding] = []
    if compared:
        values["own_intercept", ""] = own
        verdicts, texts = zip(*map(_own_intercept, own), strict=True)
        findings.append(table(view, "own_intercept", site=names, answer=verdicts, text=texts))
    for i, name in enumerate(names):
        findings += [
            estimate(view.model, f"site:{name}", *key, each[i]) for key, each in values.items()
        ]
    if trimmed := view.patients - sum(stated.sizes):
        text = (
            f"The sites' own results leave out {trimmed} of the patients. At their sites, two "
            f"models' results would otherwise have differed by fewer than {view.min_group}."
        )
        findings.append(Note(topic="privacy", model=view.model, text=text))
    if len(names) > 1:
        for measure, scale in POOLING_SCALES.items():
            findings += _meta(view, measure, scale, values[measure, ""])
        if silent := [name for name, released in zip(names, releases, strict=True) if not released]:
            text = f"The random-effects summary lacks these sites' results: {', '.join(silent)}."
            findings.append(Note(topic="sites", model=view.model, text=text))
    return findings


def _reason(view: Scored, size: int, *, able: bool, released: bool) -> str:
    if not size:
        return "the model scores no patient at this site"
    if not able:
        return f"withheld: fewer than {2 * view.min_group} events or non-events"
    if not released:
        return "withheld, or the total would give away another site's or a few patients' results"
    return "the score has no risk table" if view.risks is None else "not estimable at this site"


def _value(measure: str, numbers: Array, reason: str) -> Value:
    value, se, df = numbers.tolist()
    if math.isnan(value):
        return blank(reason)
    scale = POOLING_SCALES.get(measure, "plain")
    if math.isnan(df):
        return Value(value, se, scale="unit" if scale == "logit" else scale)
    return Value(value, se, df, scale)


def _adjusted(values: list[Value]) -> list[Value]:
    """With Holm-Šidák p-values, since every site asks the same question."""
    tested = [i for i, value in enumerate(values) if not math.isnan(value.se)]
    raw = [values[i].wald_p for i in tested]
    adjusted = (
        dict(zip(tested, multipletests(raw, method="holm-sidak")[1], strict=True)) if raw else {}
    )
    return [replace(value, p=adjusted.get(i, math.nan)) for i, value in enumerate(values)]


def _own_intercept(value: Value) -> tuple[str, str]:
    if math.isnan(value.se):
        return "withheld", f"No answer: {value.note}."
    low, high = value.interval
    odds = [from_scale(each, "log") for each in (value.estimate, low, high)]
    finding = "the odds here are {:.2f} times ({:.2f} to {:.2f}) the pooled recalibration's".format(
        *odds
    )
    if value.p < 0.05 and abs(value.estimate) >= _NEGLIGIBLE:
        return "yes", f"Yes: {finding}. Add {value.estimate:+.2f} to its intercept."
    if max(-low, high) < _IMPORTANT:
        return "no", f"No: {finding}. Use it as it is."
    return "unclear", f"Too few patients to say: {finding}. Use it, and check again with more."


def _meta(view: Scored, measure: str, scale: Scale, values: list[Value]) -> list[Finding]:
    def row(name: str, term: str, value: Value) -> Finding:
        return estimate(view.model, "meta", name, term, value)

    def back(limits: tuple[float, float]) -> tuple[float, float]:
        return from_scale(limits[0], scale), from_scale(limits[1], scale)

    usable = np.array([value.for_pooling(scale) for value in values if value.se > 0]).reshape(-1, 2)
    try:
        pooled = random_effects(*usable.T)
    except NotEstimable as reason:
        return [row(measure, "", blank(reason)), row("tau2", measure, blank(reason))]
    mean, note = from_scale(pooled.mean, scale), f"{pooled.sites} sites"
    se = pooled.se * (mean * (1 - mean) if scale == "logit" else 1)
    rows = [
        row(measure, "", Value(mean, se, limits=back(pooled.interval(pooled.se)), note=note)),
        row("tau2", measure, Value(pooled.tau2)),
        row("i2", measure, Value(pooled.i2, p=pooled.p, note="p is of Cochran's Q")),
    ]
    if pooled.ordinary_se > pooled.se:
        wider = Value(mean, limits=back(pooled.interval(pooled.ordinary_se)))
        rows.append(row("conservative_interval", measure, wider))
    try:
        predicted = Value(mean, limits=back(pooled.prediction_interval))
    except NotEstimable as reason:
        predicted = blank(reason)
    return [*rows, row("prediction_interval", measure, predicted)]
