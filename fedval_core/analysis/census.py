"""The outcome-free first rounds: who is in which population, and the histograms of their scores.

Two populations that differ by fewer than `min_group` patients would give those patients' outcomes
away by subtraction, so such patients are left out of the run before any outcome is counted.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fedval_core.analysis.bins import Grid, RiskBins, Shape, shape_of
from fedval_core.analysis.borrowing import borrow, donor_population
from fedval_core.analysis.scheduler import Analysis, ask, shared, together
from fedval_core.protocol.queries import (
    Array,
    Context,
    Count,
    Flow,
    Key,
    Overlap,
    Population,
    Roster,
    Transform,
)
from fedval_core.results import Note
from fedval_core.statistics.regression import symmetric
from fedval_core.study.study import Study

WITH_OUTCOME = Population(("outcome",))


@dataclass(frozen=True)
class Survey:
    flow: Array  # rows read, then patients left after each step
    with_outcome: int
    missing: dict[str, int]  # by variable, among included patients
    stages: dict[str, Array]  # by model: patients who pass exactly 0, 1, ... of its own steps
    shapes: dict[str, Shape]  # of the numeric variables that are no part of an outcome


@dataclass(frozen=True)
class Overlaps:
    """How many patients each pair of populations has in common."""

    populations: list[Population]
    common: Array

    def size(self, population: Population) -> int:
        index = self.populations.index(population)
        return int(self.common[index, index])

    @property
    def differences(self) -> Array:
        sizes = np.diag(self.common)
        return sizes[:, None] + sizes - 2 * self.common

    def first_equal(self) -> dict[Population, Population]:
        """For each population, the first that is made of the same patients."""
        firsts = (self.differences == 0).argmax(axis=1)
        return {each: self.populations[i] for each, i in zip(self.populations, firsts, strict=True)}


@dataclass(frozen=True)
class Census:
    survey: Survey
    overlaps: Overlaps
    same: dict[Population, Population]
    grids: dict[str, Grid]  # of the point scores
    # By model, sets and subgroup ("" for none). A subgroup's has a row for each level, then one
    # for patients in none.
    histograms: dict[tuple[str, int, str], Array]
    notes: list[Note]

    def size(self, population: Population) -> int:
        return self.overlaps.size(self.same[population])


def scored_by(model: str, *more: str, sets: int = 0) -> Population:
    return Population((f"score:{model}", *more), sets=sets)


def in_both(one: Population, other: Population) -> Population:
    return Population(tuple(sorted({*one.known, *other.known})), sets=max(one.sets, other.sets))


def take_census(study: Study, roster: Roster, bins: RiskBins) -> Analysis[Census]:
    both: dict[str, Analysis] = {"survey": _surveyed(study), "census": _settle(study, roster, bins)}
    return (yield from together(both))["census"]


def _surveyed(study: Study) -> Analysis[Survey]:
    return shared(("survey",), _survey(study))


def _survey(study: Study) -> Analysis[Survey]:
    everyone = Population()
    asks: dict[tuple[str, str], Analysis] = {
        ("flow", ""): ask(Flow(len(study.flow_steps) - 1)),
        ("outcome", ""): ask(Count(everyone, (Key(Transform("outcome", "missing"), 2),))),
    }
    for name, variable in study.variables.items():
        column = f"variable:{name}"
        if variable.type == "number" and name not in study.outcome_variables:
            asks["shape", name] = shape_of(column, everyone)
        elif variable.type != "identifier":
            asks["known", name] = ask(Count(everyone, (Key(Transform(column, "missing"), 2),)))
    for name, each in study.models.items():
        asks["stage", name] = ask(Count(everyone, (Key(f"stage:{name}", len(each.include) + 3),)))
    found = yield from together(asks)

    def named(kind: str) -> dict:
        return {name: value for (each, name), value in found.items() if each == kind}

    known = {name: shape.magnitudes.sum() for name, shape in named("shape").items()}
    known |= {name: counts[0, 0] for name, counts in named("known").items()}
    included = found["flow", ""][-1]
    return Survey(
        flow=found["flow", ""],
        with_outcome=int(found["outcome", ""][0, 0]),
        missing={name: int(included - known[name]) for name in study.variables if name in known},
        stages={name: counts[0] for name, counts in named("stage").items()},
        shapes=named("shape"),
    )


def _settle(study: Study, roster: Roster, bins: RiskBins) -> Analysis[Census]:
    imputation = study.file.imputation
    all_sets = (0, imputation.sets) if imputation else (0,)
    across_sites = imputation.across_sites if imputation else ()
    points = [name for name, each in study.models.items() if each.model.kind == "points"]
    bases = _base_populations(study, all_sets)
    bases += [donor_population(study, roster, name) for name in across_sites]
    context = Context()
    same: dict[Population, Population] = {}
    notes: list[Note] = []

    if across_sites:
        observed = [each for each in bases if not each.sets]
        context, overlaps = yield from keep_apart(observed, context, roster.min_group)
        survey = yield from _surveyed(study)
        borrowed, notes = yield from borrow(study, roster, survey.shapes, overlaps.size)
        yield (context := replace(context, borrowed=borrowed))

    grids: dict[str, Grid] = {}
    if points or len(study.models) > 1:
        # One round to learn the scores' ranges, and which populations need no telling apart.
        first: dict[tuple, Analysis] = {("overlap", ""): _overlaps(bases)}
        for name in points:
            column = f"score:{name}"
            first["shape", name] = shape_of(column, scored_by(name, sets=all_sets[-1]))
        found = yield from together(first)
        same = found["overlap", ""].first_equal()
        grids = {name: _score_grid(study, name, found["shape", name]) for name in points}
        if close := _too_close(found["overlap", ""], roster.min_group):
            yield (context := replace(context, left_out=context.left_out + close))

    keys = {name: bins.key(f"bin:{name}") for name in study.models}
    keys |= {name: grid.key for name, grid in grids.items()}
    # Leaving patients out never separates populations that were the same.
    same = {each: same.get(each, each) for each in bases}
    derived = _derived_populations(study, same, all_sets)
    while True:
        asks: dict[tuple, Analysis] = {
            ("overlap",): _overlaps([*same.values(), *derived]),
            **_histograms(study, keys, all_sets),
        }
        found = yield from together(asks)
        overlaps = found.pop(("overlap",))
        if not (close := _too_close(overlaps, roster.min_group)):
            break
        yield (context := replace(context, left_out=context.left_out + close))
    equal = overlaps.first_equal()
    aliases = {each: equal[first] for each, first in same.items()}
    for one, other in _pairs(study, all_sets):
        aliases[in_both(one, other)] = equal[_meeting(same, one, other)]
    histograms = {key: counts[0] for key, counts in found.items()}
    survey = yield from _surveyed(study)
    return Census(survey, overlaps, equal | aliases, grids, histograms, notes)


def _base_populations(study: Study, all_sets: tuple[int, ...]) -> list[Population]:
    bases = [WITH_OUTCOME]
    for sets, (name, each) in itertools.product(all_sets, study.models.items()):
        bases.append(scored_by(name, sets=sets))
        if sets == all_sets[-1]:
            bases += [
                scored_by(name, f"marker:{i}:{name}", sets=sets) for i in range(len(each.markers))
            ]
        if study.follow_up and not sets:
            bases.append(scored_by(name, "follow_up"))
    return bases


def compared_models(study: Study) -> list[tuple[str, str]]:
    """Each model with each later one that has the same outcome."""
    pairs = itertools.combinations(study.models.values(), 2)
    return [(a.name, b.name) for a, b in pairs if a.outcome.root == b.outcome.root]


def _pairs(study: Study, all_sets: tuple[int, ...]) -> list[tuple[Population, Population]]:
    return [
        (scored_by(one, sets=sets), scored_by(other, sets=sets))
        for one, other in compared_models(study)
        for sets in all_sets
    ]


def _meeting(same: dict[Population, Population], one: Population, other: Population) -> Population:
    """A name for the patients in both, which pairs of equal populations share."""
    if same[one] == same[other]:
        return same[one]
    mixed = same[one].sets != same[other].sets
    return in_both(one, other) if mixed else in_both(same[one], same[other])


def _derived_populations(
    study: Study, same: dict[Population, Population], all_sets: tuple[int, ...]
) -> list[Population]:
    derived = [_meeting(same, one, other) for one, other in _pairs(study, all_sets)]
    for subgroup, expression in study.subgroups.items():
        bases = [same[scored_by(name, sets=all_sets[-1])] for name in study.models]
        # Table 1 counts outcomes by each variable but a date, so it may hold the same levels.
        if [study.variables[name].type != "date" for name in expression.names] == [True]:
            bases.append(WITH_OUTCOME)
        for base, level in itertools.product(bases, range(len(study.levels(subgroup)))):
            derived.append(replace(base, subgroup=subgroup, levels=(level,)))
    return derived


def _histograms(
    study: Study, keys: dict[str, Key], all_sets: tuple[int, ...]
) -> dict[tuple, Analysis[Array]]:
    asks = {}
    for name, key in keys.items():
        for sets in all_sets:
            asks[name, sets, ""] = ask(Count(scored_by(name, sets=sets), (key,)))
        for subgroup in study.subgroups:
            level = Key(f"subgroup:{subgroup}", len(study.levels(subgroup)), missing=True)
            asks[name, sets, subgroup] = ask(Count(scored_by(name, sets=sets), (level, key)))
    return asks


def _score_grid(study: Study, name: str, shape: Shape) -> Grid:
    # A bin must not straddle a step of the risk table or the start of a group.
    file = study.models[name].model.file
    low, high = shape.span()
    steps = [step for step in (*(file.risk or ()), *file.groups.values()) if low <= step <= high]
    return shape.grid(low, high, most=16_000, edges=steps)


def keep_apart(
    populations: list[Population], context: Context, min_group: int
) -> Analysis[tuple[Context, Overlaps]]:
    """Leave patients out until no two of the populations differ by only a few."""
    while True:
        overlaps = yield from _overlaps(populations)
        if not (close := _too_close(overlaps, min_group)):
            return context, overlaps
        yield (context := replace(context, left_out=context.left_out + close))


def _overlaps(populations: Iterable[Population]) -> Analysis[Overlaps]:
    distinct = list(dict.fromkeys(populations))
    return Overlaps(distinct, symmetric((yield Overlap(tuple(distinct))), len(distinct)))


def _too_close(overlaps: Overlaps, min_group: int) -> tuple[tuple[Population, Population], ...]:
    populations, equal = overlaps.populations, overlaps.first_equal()
    counted = np.diag(overlaps.common) >= min_group
    differences = overlaps.differences
    close = (differences > 0) & (differences < min_group) & counted & counted[:, None]

    def splits(level: Population, whole: Population) -> bool:
        # A level that is nearly everyone takes in the sparse rest instead; see splits.py.
        base = replace(level, subgroup=None, levels=())
        return bool(level.subgroup) and equal[base] == equal[whole]

    pairs = [(populations[i], populations[j]) for i, j in np.argwhere(np.triu(close))]
    kept = [(equal[a], equal[b]) for a, b in pairs if not splits(a, b) and not splits(b, a)]
    return tuple(dict.fromkeys(kept))
