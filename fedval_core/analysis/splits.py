"""A model's patients split by a subgroup, under the small-group rule."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedval_core.analysis import cells
from fedval_core.analysis.scored import Scored, coarser, tabled, within
from fedval_core.protocol.queries import Array

# A level this much smaller than the largest is not worth blurring a point score for.
_NEGLIGIBLE = 0.02
_TOO_MANY_TIES = 0.05


def split(
    view: Scored, subgroup: str, levels: tuple[str, ...], histogram: Array, treated_from: Array
) -> list[Scored]:
    """A view for each level. `histogram` has a row for each, then one for patients in none.

    `treated_from` is the first treated cell at each of the study's thresholds.
    """
    min_group = view.min_group
    by_cell = np.add.reduceat(histogram, [0, *(view.key.cuts or ())], axis=1)
    home = _homes(view, by_cell)
    joined = np.zeros_like(histogram)
    np.add.at(joined, home, histogram)
    by_cell = np.add.reduceat(joined, [0, *(view.key.cuts or ())], axis=1)
    if view.tabled:
        by_level = _merged(by_cell, min_group)[0]
    else:
        by_level, wanted = {}, treated_from
        for level, pair in _against_the_rest(by_cell):
            by_level[level] = wanted = cells.cut_where_allowed(pair, wanted.tolist(), min_group)

    views = []
    for level, name in enumerate(levels):
        starts = by_level[level]
        members = np.flatnonzero(home == level)
        population = replace(view.population, subgroup=subgroup, levels=tuple(members.tolist()))
        part, subset = ("subgroup", subgroup, level), f"{subgroup}:{name}"
        if view.tabled:
            identity = view.identity(*part)._replace(subset=subset, population=population)
            own = coarser(
                tabled(identity, view.key, by_cell[level], view.risks, view.values), starts
            )
        else:
            counts = joined[level, histogram.sum(axis=0) > 1e-9]
            own = within(view, part, subset, population, counts if counts.size else np.zeros(1))
            own = replace(own, boundaries=frozenset(starts.tolist()))
        notes = []
        if home[level] != level:
            notes.append("too few patients in this level")
        elif taken := round(histogram[members].sum() - histogram[level].sum()):
            notes.append(f"includes {taken} patients of a level too small to stand alone")
        if view.tabled and len(starts) < len(view.sizes) and own.patients:
            sizes = np.diff(starts, append=len(view.sizes))
            merged = [own.label(cell) for cell in np.flatnonzero(sizes > 1)]
            notes.append(f"scores merged: {', '.join(merged)}")
        views.append(replace(own, note="; ".join(notes)))
    return views


def _against_the_rest(by_cell: Array) -> Iterator[tuple[int, Array]]:
    """Each level, from the largest down, beside all the patients who come after it.

    A level's outcomes give those of that rest by subtraction, and no more. So if each level's
    cells are unions of the one's before, a rare level need not coarsen the common ones.
    """
    order = np.argsort(-by_cell[:-1].sum(axis=1), kind="stable")
    for place, level in enumerate(order.tolist()):
        yield level, np.array([by_cell[level], by_cell[[*order[place + 1 :], -1]].sum(axis=0)])


def _merged(by_cell: Array, min_group: int) -> tuple[dict[int, Array], bool]:
    """Each level's cells of a tabled score, and whether even these expose a few patients."""
    by_level, starts, exposed = {}, np.arange(by_cell.shape[1]), False
    for level, pair in _against_the_rest(by_cell):
        known = np.add.reduceat(pair, starts, axis=1)
        own = cells.merge_pair(known, min_group)
        exposed |= bool(cells.subtractable(known, own, min_group).size)
        by_level[level] = starts = starts[own]
    return by_level, exposed


def _homes(view: Scored, by_cell: Array) -> Array:
    """The level that each is counted with: itself or, if too sparse, the largest."""
    totals = by_cell.sum(axis=1)
    largest = int(totals[:-1].argmax())
    if totals[largest] < view.min_group:
        return np.arange(len(totals))
    home = cells.hide_sparse(totals, view.min_group, into=largest)
    for level in np.argsort(totals, kind="stable") if view.tabled else ():
        joined = np.zeros_like(by_cell)
        np.add.at(joined, home, by_cell)
        by_level, exposed = _merged(joined, view.min_group)
        common = np.flatnonzero(joined[:-1].sum(axis=1) > _NEGLIGIBLE * totals[largest])
        ties = max(_added_ties(joined[each], by_level[each]) for each in common.tolist())
        worth_it = ties < _TOO_MANY_TIES or totals[level] > _NEGLIGIBLE * totals[largest]
        if worth_it and not exposed:
            break
        home[level] = largest
    return home


def _added_ties(sizes: Array, starts: Array) -> float:
    """The share of pairs of patients that merging makes equal."""
    merged = np.add.reduceat(sizes, starts)
    return (merged @ merged - sizes @ sizes) / sizes.sum() ** 2
