"""What was found, in plain words, over the table of performance."""

from collections import defaultdict

from fedval_core.report.display import (
    MEASURE_NAMES,
    count,
    inline,
    listed,
    percent,
    plural,
    quoted,
    sentences,
    span,
    threshold,
)
from fedval_core.report.document import Block, Paragraph, Table, row
from fedval_core.report.reading import Reading

_UPDATES = {
    "original": "no change to",
    "intercept": "a new intercept for",
    "recalibration": "a new intercept and slope for",
    "refit": "refitting every coefficient of",
}
_TOTALS = {
    "below": "Risk was overestimated by",
    "above": "Risk was underestimated by",
    "around": "Overall risk was not clearly too high or too low for",
}
_MARKER_TESTS = ("extension", "extension_with_slope")
_MARKER_VERDICTS = {
    (True, True): "improved its fit",
    (False, True): "improved its fit once the slope was corrected",
    (True, False): "did not clearly improve its fit once the slope was corrected",
    (False, False): "did not clearly improve its fit",
}
# Large-sample intervals and tests mislead below this, so the summary draws no verdict from them.
_FEWEST_EVENTS = 10
_SPREADS = {"below": "too extreme (a slope below 1)", "above": "too alike (a slope above 1)"}


def summary(reading: Reading) -> list[Block]:
    findings = {
        "Ranking patients.": _ranking(reading),
        "Accuracy of the risks.": _calibration(reading),
        "Use for decisions.": _decisions(reading),
        "Between subgroups.": _subgroups(reading),
        "Between sites.": _sites(reading),
        "Updating.": _updating(reading),
        "New markers.": _markers(reading),
        "Precision.": _precision(reading),
    }
    blocks: list[Block] = [Paragraph(_scope(reading))]
    blocks += [Paragraph(text, lead) for lead, text in findings.items() if text]
    return [*blocks, _performance(reading)]


def _performance(reading: Reading) -> Table:
    rows = [
        row(reading.names[model], *reading.cells(model, MEASURE_NAMES)) for model in reading.models
    ]
    legend = sentences(
        "Estimates with 95% intervals, for the models as given. AUC: 0.5 is chance and 1 is "
        "perfect. O/E is observed over expected events. A perfectly calibrated model has O/E 1, "
        "intercept (calibration-in-the-large) 0 and slope 1. A lower Brier score is better",
        reading.pooled_note,
    )
    return Table("Performance of the models", ["Model", *MEASURE_NAMES.values()], rows, legend)


def _scope(reading: Reading) -> str:
    study = reading.study
    included = reading.lines("flow")[-1]["remaining"]
    text = (
        f"This study checked {plural(len(reading.models), 'model')} on "
        f"{plural(included, 'patient')} at {plural(len(reading.result.sites), 'site')}"
    )
    totals, outcome = reading.lines("table1")[0], ""
    if totals["event"] is not None:
        known = totals["event"] + totals["no_event"]
        whom = "these" if known == included else f"the {count(known)} whose outcome was counted"
        outcome = (
            f"Of {whom}, {count(totals['event'])} ({percent(totals['event'] / known)}) had the "
            f"event, “{reading.describe(study.outcome)}”"
        )
    others = [
        reading.in_prose[name]
        for name, each in study.models.items()
        if each.outcome.root != study.outcome.root
    ]
    judged = _judged(reading)
    scant = [model for model in reading.models if model not in judged]
    return sentences(
        text,
        outcome,
        f"Another outcome applies to {listed(others)}" * bool(others),
        "Missing predictors were imputed" * reading.imputed,
        f"Fewer than {_FEWEST_EVENTS} patients were counted with, or without, the event, which is "
        f"too few to judge {reading.named(scant) if judged else 'any model'}" * bool(scant),
    )


def _judged(reading: Reading) -> list[str]:
    """The models with enough patients in both outcome classes for a verdict."""
    counts = {m: [reading.value(m, each) or 0 for each in ("n", "events")] for m in reading.models}
    return [m for m, (n, events) in counts.items() if min(events, n - events) >= _FEWEST_EVENTS]


def _ranking(reading: Reading) -> str:
    areas = {
        model: area
        for model in _judged(reading)
        if (area := reading.value(model, "auc")) is not None
    }
    if not areas:
        return ""

    def named(model: str) -> str:
        return f"{inline(reading.cell(model, 'auc'))} for {reading.in_prose[model]}"

    meaning = "The AUC is the chance that a patient with the event outranks one without"
    ranked = sorted(areas, key=lambda model: -areas[model])
    outcomes = {reading.study.models[model].outcome.root for model in ranked}
    if len(ranked) == 1 or len(outcomes) > 1:
        return sentences(meaning, f"It was {listed([named(model) for model in ranked], 6)}")
    extremes = f"It ranged from {named(ranked[-1])} to {named(ranked[0])}"
    order = sorted(ranked[:2], key=reading.models.index)
    test = reading.estimate(order[0], "auc_difference", order[1])
    close = test is not None and test.p is not None and test.p >= 0.05
    tie = f"The highest was not clearly above the next, {reading.in_prose[ranked[1]]}"
    return sentences(meaning, extremes, tie * close)


def _side(reading: Reading, model: str, measure: str) -> str | None:
    """Where the interval lies against 1."""
    found = reading.estimate(model, measure)
    if found is None or found.low is None or found.high is None:
        return None
    return "below" if found.high < 1 else "above" if found.low > 1 else "around"


def _calibration(reading: Reading) -> str:
    totals, spreads = defaultdict(list), defaultdict(list)
    for model in _judged(reading):
        totals[_side(reading, model, "oe_ratio")].append(model)
        if (reading.value(model, "slope") or 0) > 0:
            spreads[_side(reading, model, "slope")].append(model)
    parts = []
    for side, verdict in _TOTALS.items():
        if models := totals[side]:
            ratios = [100 * (reading.value(model, "oe_ratio") or 0) for model in models]
            seen = (
                [*map(count, ratios)]
                if len(models) <= 4
                else [span(min(ratios), max(ratios), count)]
            )
            names = reading.named(models)
            parts.append(f"{verdict} {names}: {listed(seen)} events for every 100 predicted")
    for side, text in _SPREADS.items():
        if spreads[side]:
            parts.append(f"The risks of {reading.named(spreads[side])} were {text}")
    lacking = [model for model in _judged(reading) if model not in reading.with_risks]
    return sentences(
        *parts, f"There is no table of risks to check for {reading.named(lacking)}" * bool(lacking)
    )


def _decisions(reading: Reading) -> str:
    """A model helps where both of its intervals, against all and against none, are above 0."""
    helping = defaultdict(list)
    for model in _judged(reading):
        lows = {
            at: [
                found.low if (found := reading.estimate(model, measure, term)) else None
                for measure in ("net_benefit", "net_benefit_gain")
            ]
            for term, at in reading.thresholds.items()
        }
        if any(None not in each for each in lows.values()):
            helps = tuple(at for at, each in lows.items() if all((low or 0) > 0 for low in each))
            helping[helps].append(model)
    if not any(helping):
        text = "No model was clearly better than treating everyone or no one at the thresholds of"
        return f"{text} {listed([*map(threshold, reading.study.thresholds)])}." * bool(helping)
    parts = [
        f"for {reading.named(models)} at "
        + (listed([*map(threshold, helps)]) or "none of those tried")
        for helps, models in sorted(helping.items(), key=lambda each: -len(each[0]))
    ]
    return sentences(
        "To help at a risk threshold, a model must clearly beat treating everyone and no one",
        f"That held {'; '.join(parts[:5])}",
        "The other models are under Decision curves" * (len(parts) > 5),
    )


def _subgroups(reading: Reading) -> str:
    tests = [
        (subgroup, found.p)
        for subgroup in reading.study.subgroups
        for model in _judged(reading)
        if (found := reading.estimate(model, "calibration_difference", subgroup))
        and found.p is not None
    ]
    differing = list(dict.fromkeys(quoted(subgroup) for subgroup, p in tests if p < 0.05))
    if not differing:
        return "Calibration did not clearly differ between them." * bool(tests)
    return sentences(
        f"Calibration differed by {listed(differing)}"
        + " for at least one model" * (len(reading.with_risks) > 1),
        f"With {len(tests)} tests made, chance may account for some of this" * (len(tests) > 1),
    )


def _sites(reading: Reading) -> str:
    answers = [
        line
        for model in reading.models
        for line in reading.lines("own_intercept", model, "", "all")
    ]
    if all(line["answer"] == "withheld" for line in answers):
        return ""
    needing = list(dict.fromkeys(line["site"] for line in answers if line["answer"] == "yes"))
    which = " for at least one model" * (len(reading.with_risks) > 1)
    found = "No site clearly needs its own intercept after a common recalibration"
    if needing:
        found = (
            f"Even after a common recalibration, {len(needing)} of {len(reading.result.sites)} "
            f"sites would need their own intercept{which}: {listed([*map(quoted, needing)], 6)}"
        )
    silent = {line["site"] for line in answers if line["answer"] == "withheld"}
    lacking = f"An answer is withheld or cannot be had for {plural(len(silent), 'site')}"
    return sentences(found, lacking * bool(silent))


def _updating(reading: Reading) -> str:
    chosen = defaultdict(list)
    for model in _judged(reading):
        chosen[reading.chosen_update(model)].append(model)
    clauses = [
        f"{text} {reading.named(chosen[key])}" for key, text in _UPDATES.items() if chosen[key]
    ]
    return sentences(
        f"The data favour {'; '.join(clauses)}" * bool(clauses),
        "An updated model needs its own validation"
        * any(chosen[key] for key in _UPDATES if key != "original"),
    )


def _markers(reading: Reading) -> str:
    """A wrong slope can hide a marker or flatter it, so both of its tests count."""
    parts = []
    for model in _judged(reading):
        for marker in reading.study.models[model].markers:
            tests = (reading.estimate(model, each, marker.text) for each in _MARKER_TESTS)
            if clear := [test.p < 0.05 for test in tests if test and test.p is not None]:
                verdict = _MARKER_VERDICTS[clear[0], clear[-1]]
                parts.append(f"Adding {marker.text} to {reading.in_prose[model]} {verdict}")
    return sentences(*parts[:4], "Further markers are under Extension" * (len(parts) > 4))


def _precision(reading: Reading) -> str:
    enough = {
        model: (reading.value(model, "n") or 0) >= needed
        for model in reading.models
        if (needed := reading.value(model, "sample_size", "validation"))
    }
    short = [model for model, met in enough.items() if not met]
    if not short:
        return "The cohort is large enough for a precise validation." * bool(enough)
    which = "" if len(short) == len(reading.models) else f" of {reading.named(short)}"
    return f"The cohort is smaller than a precise validation{which} needs, so mind the intervals."
