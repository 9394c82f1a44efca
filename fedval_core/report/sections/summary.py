"""What was found, in plain words, over the table of performance."""

from collections import defaultdict

from fedval_core.report.display import (
    MEASURE_NAMES,
    count,
    inline,
    listed,
    number,
    percent,
    plural,
    sentences,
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


def summary(reading: Reading) -> list[Block]:
    findings = {
        "Ranking patients.": _ranking(reading),
        "Accuracy of the risks.": _calibration(reading),
        "Use for decisions.": _decisions(reading),
        "Between sites.": _sites(reading),
        "Updating.": _updating(reading),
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
        outcome = (
            f"Of the {count(known)} whose outcome was counted, {count(totals['event'])} "
            f"({percent(totals['event'] / known)}) had the event: {reading.describe(study.outcome)}"
        )
    others = [
        reading.names[name]
        for name, each in study.models.items()
        if each.outcome.root != study.outcome.root
    ]
    estimable = any(reading.value(model, "auc") is not None for model in reading.models)
    return sentences(
        text,
        outcome,
        f"Another outcome applies to {listed(others)}" * bool(others),
        "Missing predictors were imputed" * reading.imputes,
        "These data cannot show how well any model ranks patients; the table says why"
        * (not estimable),
    )


def _ranking(reading: Reading) -> str:
    areas = {
        model: area for model in reading.models if (area := reading.value(model, "auc")) is not None
    }
    if not areas:
        return ""

    def named(model: str) -> str:
        return f"{inline(reading.cell(model, 'auc'))} for {reading.names[model]}"

    meaning = "The AUC is the chance that a patient with the event outranks one without"
    ranked = sorted(areas, key=lambda model: -areas[model])
    outcomes = {reading.study.models[model].outcome.root for model in ranked}
    if len(ranked) == 1 or len(outcomes) > 1:
        return sentences(meaning, f"It was {listed([named(model) for model in ranked], 6)}")
    extremes = f"It ranged from {named(ranked[-1])} to {named(ranked[0])}"
    order = sorted(ranked[:2], key=reading.models.index)
    test = reading.estimate(order[0], "auc_difference", order[1])
    close = test is not None and test.p is not None and test.p >= 0.05
    tie = f"The highest was not clearly above the next, {reading.names[ranked[1]]}"
    return sentences(meaning, extremes, tie * close)


def _side(reading: Reading, model: str, measure: str) -> str | None:
    """Where the interval lies against 1."""
    found = reading.estimate(model, measure)
    if found is None or found.low is None or found.high is None:
        return None
    return "below" if found.high < 1 else "above" if found.low > 1 else "around"


def _calibration(reading: Reading) -> str:
    totals, spreads = defaultdict(list), defaultdict(list)
    for model in reading.with_risks:
        ratio, name = reading.value(model, "oe_ratio") or 0, reading.names[model]
        totals[_side(reading, model, "oe_ratio")].append(f"{name} ({number(100 * ratio, 0)})")
        if (reading.value(model, "slope") or 0) > 0:
            spreads[_side(reading, model, "slope")].append(name)
    verdicts = [
        (totals["below"], "Risk was overestimated by {}"),
        (totals["above"], "Risk was underestimated by {}"),
        (totals["around"], "The overall risk was not clearly too high or too low for {}"),
    ]
    parts = [text.format(listed(models, 6)) for models, text in verdicts if models]
    parts += ["In brackets are the events seen for every 100 predicted"] * bool(parts)
    for side, text in (("below", "too extreme"), ("above", "not spread widely enough")):
        if spreads[side]:
            parts.append(f"Risks were {text} for {listed(spreads[side], 6)}")
    return sentences(*parts)


def _decisions(reading: Reading) -> str:
    """A model helps where both of its intervals, against all and against none, are above 0."""
    helping = defaultdict(list)
    for model in reading.with_risks:
        lows = {
            at: [
                found.low if (found := reading.estimate(model, measure, term)) else None
                for measure in ("net_benefit", "net_benefit_gain")
            ]
            for term, at in reading.thresholds.items()
        }
        if reading.value(model, "events") and any(None not in each for each in lows.values()):
            helps = tuple(at for at, each in lows.items() if all((low or 0) > 0 for low in each))
            helping[helps].append(reading.names[model])
    clauses = [
        f"{listed(models, 4)} at {listed([threshold(at) for at in helps])}"
        if helps
        else f"{listed(models, 4)} at none"
        for helps, models in sorted(helping.items(), key=lambda each: -len(each[0]))
    ]
    if not any(helping):
        text = "No model was clearly better than treating everyone or no one at these thresholds: "
        return f"{text}{listed([*map(threshold, reading.study.thresholds)])}." * bool(helping)
    return (
        "Of the study's thresholds, acting on the model was clearly better than treating everyone "
        f"or no one for {'; for '.join(clauses[:6])}{'; and so on' * (len(clauses) > 6)}."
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
            f"sites would need their own intercept{which}: {listed(needing, 6)}"
        )
    silent = {line["site"] for line in answers if line["answer"] == "withheld"}
    lacking = f"An answer is withheld or cannot be had for {plural(len(silent), 'site')}"
    return sentences(found, lacking * bool(silent))


def _updating(reading: Reading) -> str:
    chosen = defaultdict(list)
    for model in reading.models:
        chosen[reading.chosen_update(model)].append(reading.names[model])
    clauses = [f"{text} {listed(chosen[key], 5)}" for key, text in _UPDATES.items() if chosen[key]]
    markers = [
        f"Adding {marker.text} to {reading.names[model]} "
        f"{'improved' if found.p < 0.05 else 'did not clearly improve'} its fit"
        for model, each in reading.study.models.items()
        for marker in each.markers
        if (found := reading.estimate(model, "extension", marker.text)) and found.p is not None
    ]
    return sentences(
        f"The data favour {'; '.join(clauses)}" * bool(clauses),
        *markers[:4],
        "Further markers are under Extension" * (len(markers) > 4),
        "An updated model needs its own validation"
        * any(chosen[key] for key in _UPDATES if key != "original"),
    )


def _precision(reading: Reading) -> str:
    enough = {
        model: (reading.value(model, "n") or 0) >= needed
        for model in reading.models
        if (needed := reading.value(model, "sample_size", "validation"))
    }
    short = [reading.names[model] for model, met in enough.items() if not met]
    if not short:
        return "The cohort is large enough for a precise validation." * bool(enough)
    which = "" if len(short) == len(reading.models) else f" of {listed(short, 5)}"
    return f"The cohort is smaller than a precise validation{which} needs, so mind the intervals."
