"""What every analysis starts from: the study, the census, and each model's patients."""

from dataclasses import dataclass, replace

import numpy as np

from fedval_core.analysis import cells, scored
from fedval_core.analysis.bins import RiskBins
from fedval_core.analysis.census import Census, scored_by, take_census
from fedval_core.analysis.scheduler import Analysis, together
from fedval_core.analysis.scored import Scored
from fedval_core.analysis.splits import split
from fedval_core.protocol.queries import Array, Population, Roster
from fedval_core.study.study import Study


@dataclass(frozen=True)
class Federation:
    study: Study
    roster: Roster
    bins: RiskBins
    census: Census
    main: dict[str, Scored]  # subset `all`: after imputation, if the study imputes
    observed: dict[str, Scored]  # the complete cases, which are `main` if it does not
    levels: dict[str, dict[str, list[Scored]]]  # of `main`, by model and subgroup

    @property
    def cohorts(self) -> list[Scored]:
        """The views of whole cohorts."""
        complete_cases = self.observed.values() if self.study.file.imputation else ()
        return [*self.main.values(), *complete_cases]

    @property
    def subgroups(self) -> list[Scored]:
        splits = (views for by_name in self.levels.values() for views in by_name.values())
        return [view for views in splits for view in views]

    @property
    def thresholds(self) -> tuple[Array, Array]:
        """The study's, and the least risk that each treats."""
        thresholds = np.array(self.study.thresholds)
        return thresholds, self.bins.least_treated(thresholds)

    def narrowed(self, view: Scored, population: Population) -> Analysis[Scored]:
        """The view for those of its patients who are in a population of the census."""
        same = self.census.same
        if same[population] == same[view.population] and population.sets == view.population.sets:
            return view
        part = ("within", self.census.overlaps.populations.index(same[population]), population.sets)
        return (yield from scored.restricted(view, part, population))


def federate(study: Study, roster: Roster) -> Analysis[Federation]:
    bins = RiskBins(study)
    census = yield from take_census(study, roster, bins)
    federation = Federation(study, roster, bins, census, {}, {}, {})
    views = yield from together({name: _views(federation, name) for name in study.models})
    for name, (main, observed) in views.items():
        federation.main[name], federation.observed[name] = main, observed
        federation.levels[name] = {
            subgroup: _split(federation, main, subgroup) for subgroup in study.subgroups
        }
    return federation


def _views(federation: Federation, name: str) -> Analysis[tuple[Scored, Scored]]:
    sets, same = federation.study.sets, federation.census.same
    imputes = same[scored_by(name, sets=sets)] != same[scored_by(name)]
    wanted = (0, sets) if imputes else (0,)
    views = yield from together({each: _view(federation, name, each) for each in wanted})
    observed = replace(views[0], subset="complete_case") if sets else views[0]
    return views[wanted[-1]], observed


def _view(federation: Federation, name: str, sets: int) -> Analysis[Scored]:
    study, census, min_group = federation.study, federation.census, federation.roster.min_group
    model, histogram = study.models[name].model, census.histograms[name, sets, ""]
    path = ("imputed" if sets else "observed", name)
    identity = scored.Identity(path, name, "all", scored_by(name, sets=sets), min_group)
    if model.kind == "points":
        return scored.point_score(identity, model, census.grids[name], histogram)
    edges = np.append(list(model.groups.values()), federation.thresholds[1])
    view = scored.continuous(identity, federation.bins, histogram, edges=edges)
    splits = [census.histograms[name, study.sets, subgroup] for subgroup in study.subgroups]
    if len(view.points) > scored.FEW_VALUES or view.patients < min_group:
        return view
    if all(cells.allowed(counts, min_group) for counts in (histogram, *splits)):
        return view
    return (yield from scored.few_valued(view))


def _split(federation: Federation, view: Scored, subgroup: str) -> list[Scored]:
    study = federation.study
    histogram = federation.census.histograms[view.model, study.sets, subgroup]
    risks = np.zeros(1) if view.risks is None else view.risks
    treated_from = np.searchsorted(risks, federation.thresholds[1])
    return split(view, subgroup, study.levels(subgroup), histogram, treated_from)
