"""A model's patients split by a subgroup, under the small-group rule."""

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
        starts = cells.merge_toward_middle(by_cell, min_group)
    else:
        starts = cells.cut_where_allowed(by_cell, treated_from.tolist(), min_group)

    views = []
    for level, name in enumerate(levels):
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
        merged = np.add.reduceat(joined[largest], cells.merge_toward_middle(joined, view.min_group))
        added_ties = (merged @ merged - joined[largest] @ joined[largest]) / merged.sum() ** 2
        if added_ties < _TOO_MANY_TIES or totals[level] > _NEGLIGIBLE * totals[largest]:
            break
        home[level] = largest
    return home
