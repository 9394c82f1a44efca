"""Seeded studies and cohorts that are small, sparse, tied and full of gaps."""

import numpy as np
from scipy.special import expit

from tests.support.cohorts import EQUATION, POINTS, cohort, study

_MODELS = [
    EQUATION
    + 'refit = true\nextend = ["marker", "marker > 2"]\ngroups = { a = 0, b = 0.1, c = 0.6 }',
    POINTS + 'extend = ["marker"]\nraised_group = { name = "raised", when = "marker > 1.5" }',
    '[models.vendor]\npredicted = "vendor"\nfitted_here = true',
    '[models.bare]\npoints = { "x2 > 0" = 1, "x2 > 2" = 1.5, "ward == \'c\'" = -1 }',
    '[models.coarse]\nintercept = -1\nterms = { "x1 > 2" = 2, flag = 1 }\ninclude = ["x2 < 2.3"]',
]


def awkward(seed):
    rng = np.random.default_rng(seed)
    strength, level = rng.choice([0, 0.8, 0.8, 0.8, -1, 30]), rng.choice([0, 0, 0, -3, -30, 30])
    rows = cohort(
        int(rng.choice([1, 3, 7, 12, 30, 80, 80, 250, 250, 900])),
        seed=seed,
        sites=int(rng.integers(1, 6)),
        truth=lambda rows: level + strength * rows.x,
    )
    size = len(rows)
    rows["vendor"] = expit(rows.x * rng.choice([0, 1, 1, 20])).round(int(rng.choice([0, 1, 2, 8])))
    rows.loc[rng.random(size) < rng.choice([0, 0.97]), "ward"] = 0
    for name in ("x1", "x2", "flag", "marker", "ward", "died", "days", "vendor"):
        rows.loc[rng.random(size) < rng.choice([0, 0, 0, 0.005, 0.03, 0.3]), name] = np.nan
    if rng.random() < 0.2:
        rows.loc[rows.site == 0, "x2"] = np.nan
    parts = list(rng.choice(_MODELS, int(rng.integers(1, 4)), replace=False))
    top = "thresholds = [0.1, 0.2, 0.5]\n" * int(rng.integers(2))
    if rng.random() < 0.6:
        parts.append('[subgroups]\nward = "ward"\nhigh = "x1 > 1.5"\nhigher = "x1 > 1.6"')
        top += 'subgroup_belts = ["ward"]\n'
    if rng.random() < 0.5:
        parts.append('[survival]\ntime = "days"\nevent = "died"\nhorizon = 30')
    if rng.random() < 0.3:
        borrows = rng.random() < 0.5 and any("x2 = 0.5" in part for part in parts)
        parts.append(
            "[imputation]\nsets = 3\nsweeps = 2" + '\nacross_sites = ["x2"]' * int(borrows)
        )
    return study(*parts, top=top), rows
