"""Answers queries about one site's patients. It applies no policy: `guard` does."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fedval_core.analysis.bins import RiskBins
from fedval_core.protocol.queries import (
    Array,
    Borrowed,
    Column,
    Context,
    Count,
    Flow,
    Logistic,
    Moments,
    Overlap,
    Population,
    Query,
    Round,
    SiteMean,
    Sums,
    named_columns,
)
from fedval_core.statistics.regression import design, likelihood, triangle
from fedval_core.study.columns import NamedColumn, study_columns
from fedval_core.study.study import Study
from site_agent.sums.frames import Frame, frames, weighted_by_slot
from site_agent.sums.imputation import Imputed, impute
from site_agent.sums.patients import Patients, cohort_flow

_CACHED_POINTS = 20_000_000


class Engine:
    """Nothing is computed until a query needs it, and then it is kept for the later rounds."""

    def __init__(self, study: Study, columns: Mapping[str, Array], *, seed: bytes) -> None:
        self.study, self._columns, self._seed = study, columns, seed
        self._imputations: dict[tuple[Borrowed, ...], tuple[Imputed, Patients]] = {}
        self._kept: dict[Context, Array] = {}
        self._frames: dict[tuple, list[Frame]] = {}
        self._cached_points = 0
        self.memo: dict[object, Any] = {}  # for what the guard and the own results work out once

    @cached_property
    def bins(self) -> RiskBins:
        return RiskBins(self.study)

    @cached_property
    def names(self) -> dict[str, NamedColumn]:
        return study_columns(self.study)

    @cached_property
    def _flow(self) -> tuple[Array, list[int]]:
        return cohort_flow(self.study, self._columns)

    @cached_property
    def patients(self) -> Patients:
        included = self._flow[0]
        rows = slice(None) if included.all() else included
        return Patients(self.study, self.bins, self._columns, rows)

    def overview(self) -> list[tuple[str, int]]:
        """The cohort flow, then the patients whom each model can score without imputation."""
        scorable = [
            (f"Scorable by {name}", int(self.patients.known(f"score:{name}").sum()))
            for name in self.study.models
        ]
        return [*zip(self.study.flow_steps, self._flow[1], strict=True), *scorable]

    def imputed(self, borrowed: tuple[Borrowed, ...] = ()) -> tuple[Imputed, Patients]:
        """The imputed values, and the patients who have gaps as they are in each set."""
        if borrowed not in self._imputations:
            imputed = impute(self.study, self.patients, self._seed, borrowed)
            rows = np.flatnonzero(self._flow[0])[imputed.incomplete]
            observed = {name: values[rows] for name, values in self._columns.items()}
            varying = Patients(self.study, self.bins, observed, slice(None), imputed.values)
            self._imputations = {borrowed: (imputed, varying)}
        return self._imputations[borrowed]

    def members(self, population: Population, context: Context) -> Array:
        """Which included patients are in a population."""
        members = self._defined(population, context)
        if not population.known or not context.left_out:
            return members
        if context not in self._kept:
            kept = np.ones(self.patients.size, bool)
            for one, other in context.left_out:
                kept &= self._defined(one, context) == self._defined(other, context)
            self._kept[context] = kept
        return members & self._kept[context]

    def _defined(self, population: Population, context: Context) -> Array:
        members = np.ones(self.patients.size, bool)
        for name in population.known:
            members &= self.patients.known(name)
        if population.sets:
            imputed, varying = self.imputed(context.borrowed)
            known = [varying.known(name) for name in population.known]
            members[imputed.incomplete] = np.logical_and.reduce(known, initial=True)
        if population.subgroup is not None:
            codes, values = self.patients.column(f"subgroup:{population.subgroup}")
            # The first value stands for patients in no level, who come after the last.
            levels = [len(self.study.levels(population.subgroup)), *values[1:].tolist()]
            members &= np.array([level in population.levels for level in levels]).take(codes[0])
        return members

    def frames(
        self, population: Population, columns: Iterable[Column], context: Context
    ) -> list[Frame]:
        names = frozenset(name for column in columns for name in named_columns(column))
        # These come with a score at no cost, and let more queries share one set of frames.
        for named in [self.names[name] for name in names]:
            if named.role in ("score", "risk", "logit", "bin"):
                wanted = (
                    f"{role}:{named.owner}" for role in ("score", "risk", "logit", "bin", "outcome")
                )
                names |= {name for name in wanted if name in self.names}
        key = population, names, context
        if key not in self._frames:
            members = self.members(population, context)
            parts = [(self.patients, members)]
            if population.sets:
                imputed, varying = self.imputed(context.borrowed)
                parts = [
                    (self.patients, members & ~imputed.incomplete),
                    (varying, members[imputed.incomplete]),
                ]
            found = [
                frame
                for patients, chosen in parts
                for frame in frames(
                    {name: patients.column(name) for name in sorted(names)}, chosen, self.bins
                )
            ]
            points = sum(each.codes.size for frame in found for each in frame.columns.values())
            if self._cached_points + points > _CACHED_POINTS:
                self._frames, self._cached_points = {}, 0
            self._frames[key] = found
            self._cached_points += points
        return self._frames[key]

    def answer(self, round_: Round) -> Sums:
        """The site's share of queries that are plain sums."""
        return {name: self.sums(query, round_.context) for name, query in round_.queries.items()}

    def sums(self, query: Query, context: Context) -> Array:
        match query:
            case Flow():
                return np.array(self._flow[1], dtype=float)
            case Overlap():
                return self._overlap(query, context)
            case SiteMean(population, column):
                size, total = self.sums(Moments(population, (column,)), context)[0, 0]
                mean = total / size if size else 0.0
                return np.array([1, 1 / size, mean, mean**2]) if size else np.zeros(4)
            case Count(population, (), _, False):
                return np.array([np.count_nonzero(self.members(population, context))], dtype=float)
            case Count():
                columns = [key.column for key in query.keys]
            case Moments():
                columns = [*query.columns, *(term.column for term in query.terms)]
                columns += [query.by.column] if query.by else []
            case Logistic():
                columns = [query.x, query.outcome, *(term.column for term in query.terms)]
            case _:
                raise TypeError("This query is not a plain sum.")
        shape = query.shape
        total = np.zeros((shape[0], math.prod(shape[1:])))
        for frame in self.frames(query.population, columns, context):
            sums = _add(query, frame)
            total += sums.mean(axis=0) if len(sums) > len(total) else sums
        return total.reshape(shape)

    def _overlap(self, query: Overlap, context: Context) -> Array:
        bits = np.array([np.packbits(self.members(each, context)) for each in query.populations])
        words = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 8))).view(np.uint64)
        rows = [np.bitwise_count(words[i] & words[i:]).sum(axis=1) for i in range(len(words))]
        return np.concatenate(rows).astype(float)


def _add(query: Count | Moments | Logistic, frame: Frame) -> Array:
    if isinstance(query, Count):
        return _count(query, frame)
    return _moments(query, frame) if isinstance(query, Moments) else _logistic(query, frame)


def _count(query: Count, frame: Frame) -> Array:
    slots, size = np.zeros((1, 1), np.intp), 1
    for key in query.keys:
        slots = frame.slots(key) if size == 1 else slots * key.slots + frame.slots(key)
        size *= key.slots
    if query.per_set or max(len(slots), len(frame.weights)) == 1:
        return weighted_by_slot(slots, frame.weights, size)
    slots, weights = np.broadcast_arrays(slots, frame.weights)
    return np.bincount(slots.ravel(), weights.ravel(), size)[None] / len(slots)


def _moments(query: Moments, frame: Frame) -> Array:
    columns = [np.ones((1, frame.weights.shape[1]))]
    columns += [frame.column(each) for each in query.columns]
    columns += [frame.term(each) for each in query.terms]
    values = np.stack(np.broadcast_arrays(*columns), axis=1)
    weighted = values * frame.weights[:, None]
    if query.products != "all":
        parts = (
            [weighted, weighted[:, 1:] * values[:, 1:]]
            if query.products == "squares"
            else [weighted]
        )
        products = np.concatenate(parts, axis=1)
        if query.by is None:
            return products.sum(axis=2)
        slots = frame.slots(query.by)
        sums = [weighted_by_slot(slots, each, query.by.slots) for each in products.swapaxes(0, 1)]
        return np.stack(sums, axis=2).reshape(len(sums[0]), -1)
    # The upper triangle's first row is the patients and the sums, and the rest is the products.
    rows, across = triangle(len(columns))
    slots = frame.slots(query.by)[:, None] if query.by else np.zeros((1, 1, 1))
    by_slot = [
        ((weighted * (slots == slot)) @ values.swapaxes(1, 2))[:, rows, across]
        for slot in range(query.by.slots if query.by else 1)
    ]
    return np.concatenate(by_slot, axis=1)


def _logistic(query: Logistic, frame: Frame) -> Array:
    x = frame.column(query.x)
    columns = design(x, query.basis)
    if query.terms:
        terms = [frame.term(each) for each in query.terms]
        columns = np.stack(np.broadcast_arrays(*columns.swapaxes(0, 1), *terms), axis=1)
    # Complete patients give the same sums in every set while the sets' coefficients agree.
    beta = np.array(query.coefficients[: 1 if len(set(query.coefficients)) == 1 else None])
    events = frame.weights * frame.column(query.outcome)
    return likelihood(columns, x if query.offset else 0.0, frame.weights, events, beta).packed()
