"""Was the cohort large enough, by Riley's criteria?"""

import math

import numpy as np

from fedval_core.analysis import performance
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, gathered, or_blank, row
from fedval_core.analysis.scheduler import Analysis, attempt, together
from fedval_core.analysis.scored import Scored
from fedval_core.results import Finding, Note
from fedval_core.statistics import sample_size
from fedval_core.statistics.values import NotEstimable, Value


def analyse(federation: Federation) -> Findings:
    rows = [("sample_size", "validation")]
    views = federation.main.items()
    return gathered({name: or_blank(view, rows, _needed(federation, view)) for name, view in views})


def _needed(federation: Federation, view: Scored) -> Findings:
    thresholds, least_treated = federation.thresholds
    needed: dict[str, Analysis] = {
        "events": performance.events(view),
        "auc": performance.auc(view),
        "line": attempt(performance.recalibration(view)),
    }
    if len(thresholds) and view.risks is not None:
        needed["treated"] = performance.treated(view, thresholds[:1], least_treated[:1])
    found = yield from together(needed)
    rate, auc = found["events"].estimate / view.patients, found["auc"].estimate
    decision = {}
    if "treated" in found:
        accuracy = found["treated"].accuracy()
        shares = {
            name: np.mean(np.divide(*accuracy[name])) for name in ("sensitivity", "specificity")
        }
        decision = {"threshold": thresholds[0], **shares}
    model = federation.study.models[view.model].model
    try:
        if isinstance(found["line"], NotEstimable):
            points, weights = sample_size.binormal_logit(event_rate=rate, auc=auc)
        else:
            # The criteria assume a calibrated model, so they take the recalibrated risks.
            points = found["line"][0].estimate + found["line"][1].estimate * view.points
            weights = view.weights
        size = sample_size.validation_size(
            event_rate=rate, auc=auc, logit_points=points, logit_weights=weights, **decision
        )
        sizes = {name: getattr(size, name) for name in ("oe_ratio", "slope", "auc", "net_benefit")}
        sizes["validation"] = size.patients
        if model.kind == "logistic" and auc > 0.5:
            sizes["development"] = sample_size.development_size(
                parameters=len(model.terms), event_rate=rate, auc=auc
            ).patients
    except sample_size.SampleSizeError as error:
        raise NotEstimable(str(error)) from None

    enough = view.patients >= size.patients
    text = (
        f"At this event rate and discrimination, a precise validation needs {size.patients:,} "
        f"patients ({size.events:,} events). The cohort has {view.patients:,}"
        + (", which is enough" if enough else ", so its intervals are wider than the targets")
    )
    if (sites := len(federation.roster.sites)) > 1:
        text += f"; the average site has {math.floor(view.patients / sites):,}"
    rows: list[Finding] = [
        row(view, "sample_size", Value(n), term) for term, n in sizes.items() if n
    ]
    return [*rows, Note(topic="sample_size", model=view.model, text=text + ".")]
