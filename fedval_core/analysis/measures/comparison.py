"""Paired DeLong tests between models, on the patients whom both can score."""

import math
from collections import defaultdict
from dataclasses import replace

from fedval_core.analysis.census import compared_models, in_both
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, gathered, row
from fedval_core.analysis.performance import joint_aucs
from fedval_core.analysis.scheduler import attempt, together
from fedval_core.analysis.scored import Scored
from fedval_core.results import Finding
from fedval_core.statistics.values import NotEstimable, Value, blank, combine


def analyse(federation: Federation) -> Findings:
    study = federation.study
    # Pairs with the same patients in common share one query.
    batches = defaultdict(list)
    for views in (federation.main, federation.observed)[: 1 + bool(study.file.imputation)]:
        for one, other in compared_models(study):
            both = in_both(views[one].population, views[other].population)
            common = federation.census.same[both], both.sets, study.models[one].outcome.root
            batches[views[one].subset, common].append((views[one], views[other]))
    return gathered([_compare(federation, pairs) for pairs in batches.values()])


def _compare(federation: Federation, pairs: list[tuple[Scored, Scored]]) -> Findings:
    common = in_both(pairs[0][0].population, pairs[0][1].population)
    involved = {view.model: view for pair in pairs for view in pair}
    views = yield from together(
        {name: federation.narrowed(view, common) for name, view in involved.items()}
    )
    found = yield from attempt(joint_aucs(list(views.values())))
    place, patients = {name: i for i, name in enumerate(views)}, federation.census.size(common)
    rows: list[Finding] = []
    for one, other in pairs:
        if isinstance(found, NotEstimable):
            value = blank(found)
        else:
            (areas, covariances), i, j = found, place[one.model], place[other.model]
            variances = covariances[:, i, i] + covariances[:, j, j] - 2 * covariances[:, i, j]
            value = combine(areas[:, i] - areas[:, j], variances, complete_df=patients - 1)
            if math.isclose(value.estimate, 0, abs_tol=1e-12) and value.se < 1e-8:
                value = Value(0.0, 0.0)
            value = replace(value, p=value.wald_p, note=f"{patients} patients in common")
        rows.append(row(one, "auc_difference", value, other.model))
    return rows
