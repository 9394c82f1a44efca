"""Does calibration differ between the levels of a subgroup?"""

import numpy as np

from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import Findings, gathered, or_blank, row
from fedval_core.analysis.fitting import Fit, fit, polynomial
from fedval_core.analysis.scheduler import Analysis, attempt, together
from fedval_core.analysis.scored import Scored
from fedval_core.statistics.values import NotEstimable, chi_squared, total_covariance


def analyse(federation: Federation) -> Findings:
    return gathered(
        {
            (name, subgroup): or_blank(
                view, [("calibration_difference", subgroup)], _test(view, subgroup, levels)
            )
            for name, view in federation.main.items()
            for subgroup, levels in federation.levels[name].items()
        }
    )


def _line(view: Scored) -> Analysis[Fit]:
    return (yield from fit(view, polynomial(view, 1))).finite()


def _test(view: Scored, subgroup: str, levels: list[Scored]) -> Findings:
    """Wald's test that every level has the same recalibration intercept and slope."""
    view.need_risks()
    found = yield from together({i: attempt(_line(level)) for i, level in enumerate(levels)})
    lines = [each.raw() for each in found.values() if isinstance(each, Fit)]
    if len(lines) < 2:
        raise NotEstimable("fewer than two levels have a calibration slope")
    means = np.array([coefficients.mean(axis=0) for coefficients, _ in lines])
    precisions = np.linalg.inv([total_covariance(*line) for line in lines])
    common = np.linalg.solve(precisions.sum(axis=0), np.einsum("lij,lj->i", precisions, means))
    statistic = np.einsum("li,lij,lj->", means - common, precisions, means - common)
    return [
        row(view, "calibration_difference", chi_squared(statistic, 2 * len(lines) - 2), subgroup)
    ]
