"""Decides which columns may enter a regression without singling patients out."""

from collections.abc import Sequence

import numpy as np

from fedval_core.analysis import cells
from fedval_core.analysis.scheduler import Analysis, ask, together
from fedval_core.protocol.queries import Array, Column, Count, Key, Moments, Population, Term
from fedval_core.statistics.regression import symmetric


def screen(
    population: Population, columns: Sequence[Column], min_group: int, *, patients: int
) -> Analysis[list[Term | None]]:
    """Each column standardised, or None if it is constant or singles out too few patients.

    If nearly everyone shares one value, the few who do not are alone on one side of the mean.
    """
    query = Moments(population, tuple(columns), "squares", patients=patients, per_set=False)
    means, squares = (yield query)[0, 0, 1:].reshape(2, -1) / patients
    spreads = np.sqrt(np.maximum(squares - means**2, 0))
    varying = np.flatnonzero(spreads > 1e-6 * np.abs(means) + 1e-8).tolist()
    sides = dict.fromkeys(varying, np.array([patients, patients]))
    if min_group > 1:
        keys = {i: side_of_mean(columns[i], means[i], spreads[i]) for i in varying}
        sides = yield from together(
            {i: ask(Count(population, (key,), patients=patients)) for i, key in keys.items()}
        )
    terms: list[Term | None] = [None] * len(columns)
    for i, counts in sides.items():
        below, above = cells.whole(counts)
        if min(below, above) >= min_group:
            terms[i] = Term(columns[i], float(means[i]), float(spreads[i]), above, below)
    return terms


def side_of_mean(column: Column, mean: float, spread: float) -> Key:
    return Key(column, 2, float(mean - spread), float(spread))


def cross_products(sums: Array, size: int) -> Array:
    """From one slot of a Moments answer: the matrix for a column of ones and then the others."""
    matrix = np.empty((*sums.shape[:-1], size + 1, size + 1))
    matrix[..., 0, :] = matrix[..., :, 0] = sums[..., : size + 1]
    matrix[..., 1:, 1:] = symmetric(sums[..., size + 1 :], size)
    return matrix


def independent(
    products: Array, terms: Sequence[Term], indicators: Sequence[bool], min_group: int
) -> list[int]:
    """The terms to keep, in order: none is, or is but for a few patients, a sum of earlier ones.

    Two indicators that differ in j patients leave a residual sum of squares of at most j.
    """
    residual, kept = products.copy(), []
    for row in range(len(products)):
        if row:
            unexplained = residual[row, row] * terms[row - 1].scale ** 2
            few = indicators[row - 1] and unexplained < min_group - 1 + 1e-6
            if few or residual[row, row] < 1e-8 * products[row, row]:
                continue
            kept.append(row - 1)
        residual -= np.outer(residual[row], residual[row]) / residual[row, row]
    return kept
