"""The rules that a site applies to every query before it answers.

Guarantees: a query reads only the approved study's columns. Outcomes are summed only over groups
whose stated pooled size is at least `min_group`, and is no less than this site's own share. No
regression term singles out fewer patients. A point score meets outcomes only through its merged
cells. The site's own results leave only if the withholding rule allows.

Assumes: the coordinator states pooled sizes truthfully. A site sees only its own share of them.

Still reveals: what exact pooled tables imply in combination; see docs/data-protection.md.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from fedval_core.analysis.fitting import MAX_COEFFICIENT
from fedval_core.analysis.terms import side_of_mean
from fedval_core.analysis.withholding import releasing
from fedval_core.errors import ProtocolError
from fedval_core.protocol.queries import (
    Array,
    Column,
    Context,
    Count,
    HeldOut,
    Linear,
    Logistic,
    Moments,
    Overlap,
    Population,
    Query,
    Round,
    SiteMean,
    SiteResults,
    SiteSize,
    Sums,
    Transform,
    named_columns,
)
from site_agent.sums import own_results
from site_agent.sums.engine import Engine
from site_agent.sums.patients import RiskRangeError


class Refusal(ProtocolError):
    """`code` is all that may leave the site."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def checked_answer(
    engine: Engine, round_: Round, *, min_group: int, position: int, sites: int
) -> Sums:
    guard = _Guard(engine, round_.context, min_group, position, sites)
    try:
        with np.errstate(all="ignore"):
            guard.check_populations(each for pair in round_.context.left_out for each in pair)
            return {name: guard.answer(query) for name, query in round_.queries.items()}
    except RiskRangeError as error:
        raise Refusal("bad_values", str(error)) from None
    except (LookupError, ValueError) as error:
        raise Refusal("outside_study", "A query does not fit the approved study.") from error


class _Guard:
    def __init__(
        self, engine: Engine, context: Context, min_group: int, position: int, sites: int
    ) -> None:
        self.engine, self.context, self.min_group = engine, context, min_group
        self.position, self.sites = position, sites

    def answer(self, query: Query) -> Array:
        if isinstance(query, SiteSize | SiteResults | HeldOut):
            return self._own(query).reshape(query.shape)
        if isinstance(query, Overlap):
            self.check_populations(query.populations)
        elif isinstance(query, Count | Moments | Logistic | SiteMean):
            self.check_populations([query.population])
            if self.min_group > 1:
                self._check_small_groups(query)
        return self.engine.sums(query, self.context).reshape(query.shape)

    def check_populations(self, populations: Iterable[Population]) -> None:
        for population in populations:
            if population.sets not in (0, self.engine.study.sets):
                raise Refusal(
                    "outside_study", "A query asks for other imputed sets than the study's."
                )

    def _check_small_groups(self, query: Count | Moments | Logistic | SiteMean) -> None:
        terms = query.terms if isinstance(query, Moments | Logistic) else ()
        for term in terms:
            key = side_of_mean(term.column, term.mean, term.scale)
            self._check_sizes(
                Count(query.population, (key,)), (term.below, term.above), empty=False
            )
        if isinstance(query, Count):
            free = tuple(key for key in query.keys if not self._tells_outcome(key.column))
            columns = [key.column for key in query.keys]
        elif isinstance(query, Moments):
            by = [query.by] if query.by else []
            free = tuple(key for key in by if not self._tells_outcome(key.column))
            columns = [*query.columns, *(key.column for key in by)]
        else:
            free, columns = (
                (),
                [query.x, query.outcome] if isinstance(query, Logistic) else [query.column],
            )
        if not any(map(self._tells_outcome, [*columns, *(term.column for term in terms)])):
            return

        stated = query.groups if isinstance(query, Count) and free else (query.patients,)
        if stated is None or None in stated:
            raise Refusal("small_group", "A query about outcomes does not state its groups' sizes.")
        self._check_sizes(Count(query.population, free), stated, empty=True)
        if isinstance(query, Logistic) and np.abs(query.coefficients).max() > MAX_COEFFICIENT:
            raise Refusal("small_group", "Such large coefficients could single a patient out.")
        if isinstance(query, Moments | Logistic) and not self._describes_outcome(query):
            # A yes/no variable that other sites lack is the response of its own regression.
            imputation = self.engine.study.file.imputation
            borrowed = (
                [f"variable:{name}" for name in imputation.across_sites] if imputation else []
            )
            for column in columns:
                if not (isinstance(query, Logistic) and column != query.x and column in borrowed):
                    self._check_summed(column)

    def _describes_outcome(self, query: Moments | Logistic) -> bool:
        """Whether it is the screening of terms, which sums each column apart from the others."""
        return (
            isinstance(query, Moments)
            and query.products != "all"
            and query.by is None
            and all(len(set(named_columns(each))) == 1 for each in query.columns)
        )

    def _check_summed(self, column: Column) -> None:
        """Exact sums beside outcomes are of a model's risk. Anything else must come as a term."""
        named = self.engine.names[column] if isinstance(column, str) else None
        if named and not named.tells_outcome:
            model = self.engine.study.models.get(named.owner)
            if (
                named.role not in ("score", "risk", "logit")
                or not model
                or model.model.kind == "points"
            ):
                raise Refusal(
                    "small_group", "A column could single patients out, and is not a term."
                )
        for part in _exact_parts(column):
            # A published or extended equation is a sum of many terms, not one of them alone.
            if not (
                isinstance(column, Linear)
                and isinstance(part, str)
                and self._in_equation(column, part)
            ):
                self._check_summed(part)

    def _in_equation(self, equation: Linear, part: str) -> bool:
        named = self.engine.names[part]
        if named.role == "marker":
            return len(equation.columns) > 1
        return named.role == "term" and len(set(equation.columns)) == len(
            self.engine.study.models[named.owner].model.terms
        )

    def _tells_outcome(self, column: Column) -> bool:
        if (
            isinstance(column, Transform)
            and column.function == "missing"
            and isinstance(column.of, str)
        ):
            return False
        return any(self.engine.names[name].tells_outcome for name in named_columns(column))

    def _check_sizes(self, count: Count, stated: tuple, *, empty: bool) -> None:
        key = count, stated, empty, self.context
        if key in self.engine.memo:
            return
        pooled, own = np.array(stated), self.engine.sums(count, self.context).ravel()
        if np.any((pooled < self.min_group) & ((pooled > 0) | (not empty))):
            raise Refusal("small_group", f"A query is about fewer than {self.min_group} patients.")
        # Averages over imputed sets are stated rounded down.
        if pooled.shape != own.shape or np.any(own >= pooled + np.where(pooled > 0, 1, 1e-6)):
            raise Refusal("small_group", "A query understates how many patients its groups hold.")
        self.engine.memo[key] = True

    def _own(self, query: SiteSize | SiteResults | HeldOut) -> Array:
        engine, min_group = self.engine, self.min_group
        sets = query.sets if isinstance(query, SiteSize | SiteResults) else 0
        self.check_populations([Population(sets=sets)])
        context = own_results.own_context(engine, self.context, min_group)
        size, able = own_results.size_and_ability(engine, query.model, sets, context, min_group)
        if isinstance(query, SiteSize):
            return np.array([size, able], dtype=float)
        stated, points = query.stated, engine.study.models[query.model].model.kind == "points"
        if len(stated.sizes) != self.sites or (points and not query.merged):
            raise Refusal("outside_study", "A query for site results does not fit the run.")
        releases = able and releasing(stated, min_group)[self.position]
        if isinstance(query, HeldOut):
            if sum(query.counts) < min_group:
                raise Refusal("small_group", f"A query is about fewer than {min_group} patients.")
            return own_results.held_out(engine, query, self.context, releases=releases)
        if (stated.sizes[self.position], stated.able[self.position]) != (size, able):
            raise Refusal("outside_study", "A query misstates what this site said of itself.")
        return (
            own_results.site_results(engine, query, context)
            if releases
            else np.full(query.shape, np.nan)
        )


def _exact_parts(column: Column) -> Iterator[Column]:
    """The columns that one is made of, other than through a key's cells."""
    if isinstance(column, Linear):
        yield from column.columns
    elif isinstance(column, Transform):
        yield column.of
