"""Table 1 by outcome, and the case mix beside each model's development cohort."""

import numpy as np

from fedval_core.analysis import performance
from fedval_core.analysis.census import WITH_OUTCOME
from fedval_core.analysis.characteristics import Line, characteristic
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, estimate, gathered, table
from fedval_core.analysis.scheduler import Analysis, shared, together
from fedval_core.analysis.scored import Scored
from fedval_core.protocol.queries import Count, Key
from fedval_core.results import Finding
from fedval_core.statistics.values import Value, blank
from fedval_core.study.columns import listed_expressions

_COLUMNS = ("all", "no_event", "event")


def analyse(federation: Federation) -> Findings:
    analyses = {("table", ""): _table(federation)}
    for name, view in federation.observed.items():
        if federation.study.models[name].model.file.development and view.patients >= view.min_group:
            analyses["case mix", name] = _case_mix(federation, view)
    return gathered(analyses)


def _lines(federation: Federation, name: str) -> Analysis[list[Line]]:
    return shared(("characteristic", name), characteristic(federation, name))


def _totals(federation: Federation) -> Analysis[list[Line]]:
    patients, by_outcome = federation.census.size(WITH_OUTCOME), [np.nan, np.nan]
    if patients >= federation.roster.min_group:
        by_outcome = (yield Count(WITH_OUTCOME, (Key("outcome", 2),), patients=patients))[
            0
        ].tolist()
    return [Line("", "", "n", np.array([federation.census.survey.flow[-1], *by_outcome]))]


def _table(federation: Federation) -> Findings:
    study = federation.study
    names = [
        name
        for name, variable in study.variables.items()
        if variable.type in ("number", "boolean", "category") and name != study.outcome.text.strip()
    ]
    found = yield from together(
        {"": _totals(federation), **{n: _lines(federation, n) for n in names}}
    )
    lines = [line for each in found.values() for line in each]
    labels = {"": "Patients"}
    for name in names:
        variable = study.variables[name]
        labels[name] = (variable.label or name) + f", {variable.unit}" * bool(variable.unit)
    columns: dict[str, list] = {
        "variable": [line.variable for line in lines],
        "label": [labels[line.variable] for line in lines],
        "level": [line.level for line in lines],
        "statistic": [line.statistic for line in lines],
    }
    for i, name in enumerate(_COLUMNS):
        for suffix, part in (
            ("", "values"),
            ("_low", "low"),
            ("_high", "high"),
            ("_share", "share"),
        ):
            columns[name + suffix] = [getattr(line, part)[i] for line in lines]
    findings: list[Finding] = [table(None, "table1", **columns)]
    for line in lines:
        if line.statistic == "median":
            value = Value(line.values[0], limits=(line.low[0], line.high[0]))
            known = value if np.isfinite(value.estimate) else blank("too few patients have a value")
            findings.append(estimate("", "all", "median", line.variable, known))
    return findings


def _case_mix(federation: Federation, view: Scored) -> Findings:
    study, each = federation.study, federation.study.models[view.model]
    development = each.model.file.development
    if development is None:
        return []
    shares = listed_expressions(each)["share"]
    medians = [name for name in development.medians if name in federation.census.survey.shapes]
    needed: dict[tuple, Analysis] = {
        ("events",): performance.events(view),
        ("auc",): performance.value_or_blank(performance.auc(view)),
        **{("median", name): _lines(federation, name) for name in medians},
        **{("share", i): _share(view, f"share:{i}:{view.model}") for i in range(len(shares))},
    }
    found = yield from together(needed)
    rows = [
        ("Patients", "count", development.patients, view.patients),
        ("Event rate", "share", development.event_rate, found["events",].estimate / view.patients),
        ("AUC", "auc", development.auc, found["auc",].estimate),
    ]
    for name in medians:
        label = study.variables[name].label or name
        rows.append(
            (label, "median", development.medians[name], found["median", name][0].values[0])
        )
    for i, share in enumerate(shares):
        rows.append((share.text, "share", development.shares[share.text], found["share", i]))
    names = ("characteristic", "statistic", "development", "here")
    known = [each for each in rows if each[2] is not None]
    return [
        table(
            view, "case_mix", **{name: [each[i] for each in known] for i, name in enumerate(names)}
        )
    ]


def _share(view: Scored, column: str) -> Analysis[float]:
    no, yes, _ = (yield Count(view.population, (Key(column, 2, missing=True),)))[0]
    return yes / (no + yes)
