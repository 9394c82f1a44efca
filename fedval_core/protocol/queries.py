"""The questions that a coordinator may put to sites.

A query names columns that the approved study defines (see `fedval_core.study.columns`) and carries
only numbers. Its answer is one array of a shape that the query alone decides, so a site with no
patients sends as much as any other. The first axis of a sum is the imputed set.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fedval_core.errors import ProtocolError

Array: TypeAlias = NDArray[Any]
# By query name. Masked answers are added up; open ones are stacked in the roster's order.
Sums: TypeAlias = dict[str, Array]
# Counts and real numbers are masked. Open answers are a site's own results.
Travel: TypeAlias = Literal["count", "real", "open"]
Size: TypeAlias = Annotated[int, Field(ge=0, le=2**40)]

MAX_ROUNDS = 60
MAX_NUMBERS = 20_000_000  # in one round's answer


class _Wire:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Linear(_Wire):
    """A weighted sum of columns."""

    intercept: float
    columns: tuple["Column", ...]
    weights: tuple[float, ...]
    kind: Literal["linear"] = "linear"


@dataclass(frozen=True)
class Transform(_Wire):
    """One of a fixed set of functions of a column. `squared_error` also needs the outcome."""

    of: "Column"
    function: Literal[
        "risk", "risk_bin", "squared_error", "null_variance", "log", "magnitude", "decimals",
        "missing",
    ]  # fmt: skip
    outcome: str | None = None
    kind: Literal["transform"] = "transform"


@dataclass(frozen=True)
class Key(_Wire):
    """Sorts patients into slots by a column.

    Bin i starts at `start + i * step`, and the end bins take all beyond them. `cuts` joins runs of
    bins into cells: each cut is the first bin of a new cell. `missing` adds a last slot for
    patients with no value. `merge` then sends each slot to another, to hide a sparse one.
    """

    column: "Column"
    bins: Annotated[int, Field(ge=1, le=100_000)]
    start: float = 0.0
    step: Annotated[float, Field(gt=0)] = 1.0
    cuts: tuple[Size, ...] | None = None
    missing: bool = False
    merge: tuple[Size, ...] | None = None

    @property
    def slots(self) -> int:
        return (self.bins if self.cuts is None else len(self.cuts) + 1) + self.missing

    @cached_property
    def cut_array(self) -> Array:
        return np.array(self.cuts or (), dtype=np.intp)


@dataclass(frozen=True)
class Lookup(_Wire):
    """A number for each slot of a key; patients with the outcome may have their own."""

    key: Key
    values: tuple[float, ...]
    outcome: str | None = None
    event_values: tuple[float, ...] = ()
    kind: Literal["lookup"] = "lookup"


Column: TypeAlias = str | Annotated[Linear | Transform | Lookup, Field(discriminator="kind")]


@dataclass(frozen=True)
class Population(_Wire):
    """The included patients who have a value in every `known` column.

    With `subgroup`, only those in one of its `levels`. With `sets`, after imputation.
    """

    known: tuple[str, ...] = ()
    subgroup: str | None = None
    levels: tuple[Size, ...] = ()
    sets: Annotated[int, Field(ge=0, le=1000)] = 0


@dataclass(frozen=True)
class Basis(_Wire):
    """Functions of a linear predictor x: a spline if there are knots, else powers 0 to `degree`."""

    degree: Annotated[int, Field(ge=0, le=4)] = 1
    centre: float = 0.0
    scale: Annotated[float, Field(gt=0)] = 1.0
    knots: Annotated[tuple[Annotated[float, Field(ge=-1e3, le=1e3)], ...], Field(max_length=5)] = ()

    @property
    def size(self) -> int:
        return len(self.knots) or self.degree + 1


@dataclass(frozen=True)
class Term(_Wire):
    """A regression column, with the pooled numbers of patients above and below its mean."""

    column: Column
    mean: float
    scale: Annotated[float, Field(gt=0)]
    above: Size
    below: Size


@dataclass(frozen=True)
class Flow(_Wire):
    """Rows read, then the patients left after each step of the cohort flow."""

    steps: Annotated[int, Field(ge=0, le=1000)]
    kind: Literal["flow"] = "flow"
    travel: ClassVar[Travel] = "count"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.steps + 1,)


@dataclass(frozen=True)
class Overlap(_Wire):
    """Patients in both of each pair of populations: the upper triangle, row by row."""

    populations: tuple[Population, ...]
    kind: Literal["overlap"] = "overlap"
    travel: ClassVar[Travel] = "count"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.populations) * (len(self.populations) + 1) // 2,)


@dataclass(frozen=True)
class Count(_Wire):
    """Patients by keys, averaged over the imputed sets unless `per_set`.

    A count of outcomes states `groups`: the pooled patients in each slot of its other keys. If it
    has no other keys, `patients` says the same.
    """

    population: Population
    keys: tuple[Key, ...]
    groups: tuple[Size, ...] | None = None
    per_set: bool = False
    patients: Size | None = None
    kind: Literal["count"] = "count"

    @property
    def travel(self) -> Travel:
        return "real" if self.population.sets and not self.per_set else "count"

    @property
    def shape(self) -> tuple[int, ...]:
        return (_sets(self.population, self.per_set), *(key.slots for key in self.keys))


@dataclass(frozen=True)
class Moments(_Wire):
    """For each slot of `by`: patients, each column's sum, then squares or all cross-products.

    `terms` are further columns, standardised. Sums that involve outcomes state `patients`.
    """

    population: Population
    columns: tuple[Column, ...]
    products: Literal["none", "squares", "all"] = "none"
    by: Key | None = None
    terms: tuple[Term, ...] = ()
    patients: Size | None = None
    per_set: bool = True
    kind: Literal["moments"] = "moments"
    travel: ClassVar[Travel] = "real"

    @property
    def shape(self) -> tuple[int, ...]:
        size = len(self.columns) + len(self.terms)
        products = {"none": 0, "squares": size, "all": size * (size + 1) // 2}[self.products]
        slots = self.by.slots if self.by else 1
        return (_sets(self.population, self.per_set), slots, 1 + size + products)


@dataclass(frozen=True)
class Logistic(_Wire):
    """Log-likelihood, gradient and the information's upper triangle, at `coefficients`.

    The design is `basis` of x, then the standardised `terms`. With `offset`, x is also an offset.
    There is one row of coefficients for each imputed set.
    """

    population: Population
    outcome: str
    x: Column
    basis: Basis
    offset: bool
    coefficients: tuple[tuple[float, ...], ...]
    patients: Size
    terms: tuple[Term, ...] = ()
    kind: Literal["logistic"] = "logistic"
    travel: ClassVar[Travel] = "real"

    @property
    def shape(self) -> tuple[int, ...]:
        size = self.basis.size + len(self.terms)
        return (_sets(self.population), 1 + size + size * (size + 1) // 2)


@dataclass(frozen=True)
class SiteMean(_Wire):
    """From each site with such patients: 1, 1/n, a column's mean, and that mean squared."""

    population: Population
    column: Linear
    patients: Size
    kind: Literal["site_mean"] = "site_mean"
    travel: ClassVar[Travel] = "real"
    shape: ClassVar[tuple[int, ...]] = (4,)


@dataclass(frozen=True)
class Merged(_Wire):
    """A score after its sparse values were merged: the cells, and the risk of each if any."""

    key: Key
    risks: tuple[float, ...] | None


@dataclass(frozen=True)
class Stated(_Wire):
    """What every site said of itself, so that each can work out whether it must withhold."""

    sizes: tuple[Size, ...]
    able: tuple[bool, ...]
    patients: Size  # pooled


@dataclass(frozen=True)
class HeldOut(_Wire):
    """Each site's performance under a recalibration that it fits to the other sites' sums.

    `bins` and `counts` are the pooled outcome-free histogram (or the cells of `merged`), and
    `gradient` the pooled sums of y - p and (y - p)·x. Site estimates are weighted by 1/(v + tau2).
    """

    model: str
    merged: Merged | None
    bins: tuple[Size, ...]
    counts: tuple[Size, ...]
    gradient: tuple[float, float]
    stated: Stated
    thresholds: Size
    tau2: tuple[Annotated[float, Field(ge=0)], ...] = (0.0, 0.0, 0.0, 0.0)
    kind: Literal["held_out"] = "held_out"
    travel: ClassVar[Travel] = "real"

    @property
    def shape(self) -> tuple[int, ...]:
        # Five totals, five sums for each of four measures, two for each threshold.
        return (5 + 5 * 4 + 2 * self.thresholds,)


@dataclass(frozen=True)
class SiteSize(_Wire):
    """Open: the patients that a model scores at the site, and 1 if it may release results."""

    model: str
    sets: Size
    kind: Literal["site_size"] = "site_size"
    travel: ClassVar[Travel] = "open"
    shape: ClassVar[tuple[int, ...]] = (2,)


SITE_MEASURES = (
    "n", "events", "auc", "oe_ratio", "citl", "slope", "brier", "intercept", "own_intercept",
)  # fmt: skip


@dataclass(frozen=True)
class SiteResults(_Wire):
    """Open: estimate, standard error and degrees of freedom, or NaN where withheld.

    The rows are SITE_MEASURES, then net benefit at each threshold.
    """

    model: str
    sets: Size
    merged: Merged | None
    recalibration: tuple[float, float] | None
    thresholds: Size
    stated: Stated
    kind: Literal["site_results"] = "site_results"
    travel: ClassVar[Travel] = "open"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(SITE_MEASURES) + self.thresholds, 3)


Query: TypeAlias = (
    Flow | Overlap | Count | Moments | Logistic | SiteMean | HeldOut | SiteSize | SiteResults
)


@dataclass(frozen=True)
class Borrowed(_Wire):
    """How a site that never measured `variable` draws it: one pooled regression for each set.

    Each row of `coefficients` is an intercept, then a weight for each of `predictors`. With
    `log_shift`, the regression is of log(value + log_shift). `sigma` is empty for a boolean.
    """

    variable: str
    predictors: tuple[str, ...]
    coefficients: tuple[tuple[float, ...], ...]
    sigma: tuple[float, ...]
    tau: float
    log_shift: float | None


@dataclass(frozen=True)
class Context(_Wire):
    """What holds for every query of a round.

    A patient in just one of a `left_out` pair is in no population that needs a known column.
    """

    left_out: tuple[tuple[Population, Population], ...] = ()
    borrowed: tuple[Borrowed, ...] = ()


@dataclass(frozen=True)
class Round(_Wire):
    context: Context
    queries: dict[str, Annotated[Query, Field(discriminator="kind")]]

    def to_json(self) -> str:
        return _ROUND.dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> "Round":
        try:
            parsed = _ROUND.validate_json(text)
        except ValidationError:
            raise ProtocolError("The round is not one that this protocol knows.") from None
        for query in parsed.queries.values():
            keys = query.keys if isinstance(query, Count) else [getattr(query, "by", None)]
            if any(key and key.merge and max(key.merge) >= key.slots for key in keys):
                raise ProtocolError("The round sends patients to a slot that does not exist.")
        if sum(math.prod(query.shape) for query in parsed.queries.values()) > MAX_NUMBERS:
            raise ProtocolError(f"The round asks for more than {MAX_NUMBERS:,} numbers.")
        return parsed


@dataclass(frozen=True)
class Member(_Wire):
    """A site in a run, and the variables that it declared absent."""

    name: str
    absent: tuple[str, ...] = ()


@dataclass(frozen=True)
class Roster(_Wire):
    """The sites of a run, in the order in which open answers are stacked."""

    sites: tuple[Member, ...]
    min_group: int  # the strictest site's


def named_columns(column: Column) -> Iterator[str]:
    """The study's columns whose values decide this one."""
    if isinstance(column, str):
        yield column
    elif isinstance(column, Linear):
        for part in column.columns:
            yield from named_columns(part)
    else:
        yield from named_columns(column.of if isinstance(column, Transform) else column.key.column)
        if column.outcome:
            yield column.outcome


def _sets(population: Population, per_set: bool = True) -> int:
    return max(population.sets, 1) if per_set else 1


_ROUND = TypeAdapter(Round)
