"""A run is its transcript: the study and the pooled sums so far decide what comes next."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence

from fedval_core.analysis import measures
from fedval_core.analysis.federation import Federation, federate
from fedval_core.analysis.findings import Findings, estimate, gathered
from fedval_core.analysis.scheduler import Scheduler
from fedval_core.errors import ProtocolError
from fedval_core.protocol.queries import MAX_ROUNDS, Roster, Round, Sums
from fedval_core.results import Estimate, Finding, Note, Result, Table, Update
from fedval_core.statistics.values import blank
from fedval_core.study.study import Study

# Each module of `measures` is an analysis: `analyse(federation)` returns its findings.
ANALYSES = {
    name: importlib.import_module(f"{measures.__name__}.{name}").analyse
    for name in sorted(module.name for module in pkgutil.iter_modules(measures.__path__))
}


class Replay:
    """A run in progress. `step` is the next round, or the result."""

    def __init__(self, study: Study, roster: Roster) -> None:
        self._study, self._roster = study, roster
        self._scheduler = Scheduler(_analyse(study, roster))
        self.rounds = 0
        self.step = self._next()

    def feed(self, sums: Sums) -> Round | Result:
        self._scheduler.feed(sums)
        self.rounds += 1
        self.step = self._next()
        return self.step

    def _next(self) -> Round | Result:
        if self._scheduler.round:
            if self.rounds >= MAX_ROUNDS:
                raise ProtocolError(f"The analysis did not end within {MAX_ROUNDS} rounds.")
            return self._scheduler.round
        findings = self._scheduler.result
        models = {name: place for place, name in enumerate([*self._study.models, ""])}
        rows = [each for each in findings if isinstance(each, Estimate)]
        subsets = dict.fromkeys(["all", "complete_case", *(each.subset for each in rows)])
        order = {subset: place for place, subset in enumerate(subsets)}
        return Result(
            study_text=self._study.text,
            sites=[site.name for site in self._roster.sites],
            min_group=self._roster.min_group,
            rounds=self.rounds,
            estimates=sorted(rows, key=lambda each: (models[each.model], order[each.subset])),
            tables=[each for each in findings if isinstance(each, Table)],
            notes=[each for each in findings if isinstance(each, Note)],
            updates=[each for each in findings if isinstance(each, Update)],
        )


def advance(study: Study, roster: Roster, transcript: Sequence[Sums]) -> Round | Result:
    """The next round, or the result. A pure function, so an auditor can repeat it."""
    replay = Replay(study, roster)
    for sums in transcript:
        replay.feed(sums)
    return replay.step


def _analyse(study: Study, roster: Roster) -> Findings:
    federation = yield from federate(study, roster)
    first = {"main": ANALYSES["main"]} | ANALYSES
    findings = yield from gathered({name: analyse(federation) for name, analyse in first.items()})
    return [*findings, *_unpooled_rows(federation, findings)]


def _unpooled_rows(federation: Federation, findings: list[Finding]) -> Iterator[Estimate]:
    """Subset `all` of the measures that a study that imputes has only for complete cases."""
    rows = [each for each in findings if isinstance(each, Estimate)]
    pooled = {(each.model, each.measure, each.term) for each in rows if each.subset == "all"}
    for each in rows:
        if each.subset != "complete_case" or (each.model, each.measure, each.term) in pooled:
            continue
        if federation.main[each.model].population.sets:
            reason = blank("not pooled over imputed sets; see subset complete_case")
            yield estimate(each.model, "all", each.measure, each.term, reason)
        else:
            yield each.model_copy(update={"subset": "all"})
