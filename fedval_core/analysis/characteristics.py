"""One variable's lines in Table 1: over everyone included, then without and with the event."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from fedval_core.analysis import cells
from fedval_core.analysis.bins import Grid, shape_of
from fedval_core.analysis.census import WITH_OUTCOME
from fedval_core.analysis.federation import Federation
from fedval_core.analysis.scheduler import Analysis
from fedval_core.protocol.queries import Array, Count, Key, Population
from fedval_core.statistics.quantiles import quantiles

_QUARTILES = (0.5, 0.25, 0.75)
_BINS, _CELLS = 4096, 100
_PILE = 0.1


def _unknown() -> Array:
    return np.full(3, np.nan)


@dataclass(frozen=True)
class Line:
    variable: str
    level: str
    statistic: str
    values: Array
    low: Array = field(default_factory=_unknown)
    high: Array = field(default_factory=_unknown)
    share: Array = field(default_factory=_unknown)


def characteristic(federation: Federation, name: str) -> Analysis[list[Line]]:
    variable, census = federation.study.variables[name], federation.census
    min_group, patients = federation.roster.min_group, census.size(WITH_OUTCOME)
    # Part of an outcome is counted only where outcomes may be, and only in a big enough cohort.
    tells = name in federation.study.outcome_variables
    population, stated = (WITH_OUTCOME, patients) if tells else (Population(), None)
    if (patients if tells else census.survey.flow[-1]) < min_group:
        return [Line(name, "", "median", _unknown())] * (variable.type == "number")
    grid = None
    if variable.type == "number":
        grid, everyone = yield from _histogram(federation, name, population, stated)
        key = grid.key
    else:
        key = Key(f"variable:{name}", len(variable.levels) or 2, missing=True)
        everyone = (yield Count(population, (key,), patients=stated))[0]
    known = everyone
    if everyone.sum() != patients:
        known = (yield Count(WITH_OUTCOME, (key,), patients=patients))[0]

    bands = (
        np.searchsorted(grid.starts, np.array(variable.bands) - 1e-9)
        if grid
        else np.arange(key.bins)
    )
    starts = _cell_starts(known[:-1], bands, min_group) if grid else bands
    sizes = np.append(np.add.reduceat(known[:-1], starts), known[-1])
    # A few patients with no value join the middle cell, which leaves the median where it is.
    middle = int(np.searchsorted(np.cumsum(sizes[:-1]), sizes[:-1].sum() / 2))
    home = cells.hide_sparse(sizes, min_group, into=middle if grid else None)
    counted = np.bincount(home, sizes, len(sizes))
    by_outcome = np.full((2, len(sizes)), np.nan)
    if patients >= min_group and cells.allowed(counted, min_group):
        hidden = replace(key, cuts=tuple(starts[1:].tolist()), merge=tuple(home.tolist()))
        keys = hidden, Key("outcome", 2)
        by_outcome = (yield Count(WITH_OUTCOME, keys, cells.whole(counted), patients=stated))[0].T

    # Within a cell, each outcome is taken to be spread as everyone is.
    of_bin = np.append(np.searchsorted(starts, np.arange(key.bins), "right") - 1, len(sizes) - 1)
    spread = np.nan_to_num(known / counted[home[of_bin]]) * by_outcome[:, home[of_bin]]
    histograms = np.vstack([everyone, spread])
    lines = [_median(name, grid, histograms[:, :-1], min_group)] if grid else []
    if grid and not variable.bands:
        return lines
    firsts = np.append(0, bands) if grid else bands
    counts = np.add.reduceat(histograms, np.append(firsts, key.bins), axis=1)[:, :-1]
    # A count by outcome is shown only if it was counted, not if a cell had to be shared out.
    of_band = np.searchsorted(firsts, np.arange(key.bins), "right") - 1
    for band in range(len(firsts)):
        homes = home[of_bin[:-1][(of_band == band) & (known[:-1] > 0)]]
        if counted[np.unique(homes)].sum() != known[:-1][of_band == band].sum():
            counts[1:, band] = np.nan
    shares = counts / histograms[:, :-1].sum(axis=1, keepdims=True)
    levels = _band_labels(variable.bands, grid) if grid else variable.levels or ("no", "yes")
    rows = [
        Line(name, level, "count", counts[:, i].round(), share=shares[:, i])
        for i, level in enumerate(levels)
    ]
    return lines + (rows[1:] if variable.type == "boolean" else rows)


def _histogram(
    federation: Federation, name: str, population: Population, stated: int | None
) -> Analysis[tuple[Grid, Array]]:
    """A histogram fine enough for quartiles, zooming in if a long tail made it coarse."""
    shape = federation.census.survey.shapes.get(name)
    shape = shape or (yield from shape_of(f"variable:{name}", population, stated))
    low, high = shape.span(0.002)
    for _ in range(4):
        grid = shape.grid(low, high, most=_BINS, edges=federation.study.variables[name].bands)
        grid = Grid(replace(grid.key, missing=True), grid.exact)
        counts = (yield Count(population, (grid.key,), patients=stated))[0]
        if grid.exact or not counts[:-1].any():
            break
        first, third = quantiles(grid.starts, counts[:-1], [0.25, 0.75])
        reach = 8 * (third - first + grid.key.step)
        if third - first >= 60 * grid.key.step or 2 * reach > (high - low) / 2:
            break
        low, high = max(low, first - reach), min(high, third + reach)
    return grid, counts


def _cell_starts(counts: Array, bands: Array, min_group: int) -> Array:
    cumulative = np.cumsum(counts)
    wanted = np.flatnonzero(counts)
    if min_group > 1 and len(wanted) > _CELLS:
        wanted = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, _CELLS) / _CELLS)
    if min_group == 1:
        return np.unique(np.concatenate([[0], bands, wanted]))
    return cells.cut_where_allowed(counts[None], [*bands.tolist(), *wanted.tolist()], min_group)


def _median(name: str, grid: Grid, histograms: Array, min_group: int) -> Line:
    values = np.full((3, len(_QUARTILES)), np.nan)
    # A bin this full is a pile on one round value, such as 0 or a limit of detection.
    piled = histograms[0] > max(_PILE * histograms[0].sum(), 5)
    width = np.where(piled | grid.exact, 0.0, grid.key.step)
    for i, counts in enumerate(histograms):
        # The median of a few patients is one patient's value.
        if counts.sum() >= min_group - 1e-6:
            values[i] = quantiles(grid.starts, counts, _QUARTILES, width=width)
    return Line(name, "", "median", *values.T)


def _band_labels(bands: tuple[float, ...], grid: Grid) -> list[str]:
    def between(low: float, high: float) -> str:
        if not (grid.exact and grid.key.step == 1):
            return f"{low:g} to under {high:g}"
        return f"{low:g} to {high - 1:g}" if high - low > 1 else f"{low:g}"

    middle = [between(low, high) for low, high in pairwise(bands)]
    return [f"under {bands[0]:g}", *middle, f"{bands[-1]:g} or more"]
