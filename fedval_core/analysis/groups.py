"""A model's risk groups, as unions of the cells in which outcomes may be counted."""

from dataclasses import dataclass

import numpy as np

from fedval_core.analysis import cells
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.scheduler import Analysis
from fedval_core.analysis.scored import Scored
from fedval_core.models.model import step_of
from fedval_core.protocol.queries import Array, Count, Key


@dataclass(frozen=True)
class Groups:
    names: list[str]
    of_cell: Array  # before anyone is raised
    keys: tuple[Key, ...]
    sizes: Array  # by the slots of `keys`
    of_slot: Array
    inexact: bool  # whether the small-group rule moved a few patients across a boundary

    def total(self, by_slot: Array) -> Array:
        """Counts by group, from counts whose first axes are those of `keys`."""
        flat = by_slot.reshape(self.of_slot.size, *by_slot.shape[self.of_slot.ndim :])
        totals = np.zeros((len(self.names), *flat.shape[1:]))
        np.add.at(totals, self.of_slot.ravel(), flat)
        return totals


def risk_groups(federation: Federation, view: Scored) -> Analysis[Groups]:
    """The model's own groups or, if it has none, thirds of its patients."""
    view.need_patients()
    model = federation.study.models[view.model].model
    names, starts, inexact = list(model.groups), list(model.groups.values()), False
    if not names:
        names, of_cell = ["lowest third", "middle third", "highest third"], equal_parts(view, 3)
    elif model.kind == "points":
        lowest, of_cell, highest = step_of(view.values, starts).T
        inexact = bool(np.any(lowest != highest))
    else:
        of_cell = np.searchsorted(starts[1:], view.need_risks(), "right")
        filled = np.flatnonzero(federation.census.histograms[view.model, 0, ""])
        of_bin = np.searchsorted(starts[1:], federation.bins.starts[filled], "right")
        inexact = bool(
            np.any(of_bin != of_cell[np.searchsorted(view.key.cuts or (), filled, "right")])
        )
    if not model.groups and np.ptp(of_cell) == 0:
        names, of_cell = ["everyone"], of_cell * 0
    first = np.flatnonzero(np.diff(of_cell, prepend=-1))
    key, of_slot = view.joined(first), of_cell[first]
    groups = Groups(names, of_cell, (key,), np.add.reduceat(view.sizes, first), of_slot, inexact)
    if not model.file.raised_group:
        return groups

    keys = key, Key(f"raised:{view.model}", 2)
    sizes = (yield Count(view.population, keys))[0]
    names = [names[0], model.file.raised_group.name, *names[1:]]
    of_slot = of_slot + (of_slot > 0)
    if not cells.allowed(sizes, view.min_group):
        return Groups(names, of_cell, (key,), groups.sizes, of_slot, True)
    return Groups(
        names, of_cell, keys, sizes, np.column_stack([of_slot, np.maximum(of_slot, 1)]), inexact
    )


def equal_parts(view: Scored, parts: int) -> Array:
    """The part that each cell's middle patient falls in."""
    middles = np.cumsum(view.sizes) - view.sizes / 2
    return np.minimum(middles * parts // view.patients, parts - 1).astype(int)
