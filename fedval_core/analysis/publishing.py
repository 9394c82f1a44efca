"""An updated model as findings: its file, and its coefficients before and after."""

from fedval_core.analysis.federation import Federation
from fedval_core.analysis.findings import table
from fedval_core.analysis.scored import Scored
from fedval_core.models.model import Lineage, Model
from fedval_core.models.updating import Origin, equation
from fedval_core.results import Finding, Update


def origin(federation: Federation, view: Scored, method: str, events: float) -> Origin:
    study, each = federation.study, federation.study.models[view.model]
    lineage = {"parent": each.model.file.name, "method": method, "study": study.title}
    counts = {"patients": view.patients, "events": round(events)}
    variable = study.variables.get(each.outcome.text.strip())
    described = (variable and variable.label) or (not each.use.outcome and study.file.about.outcome)
    population = study.file.about.eligibility or f"The patients of: {study.title}"
    return Origin(
        Lineage.model_validate(lineage | counts), described or each.outcome.text, population
    )


def published(
    view: Scored, old: Model, new: Model, *, chosen: bool = False, marker: str = ""
) -> list[Finding]:
    if new.file.lineage is None:
        raise ValueError("An updated model names its parent.")
    before, after, method = _coefficients(old), _coefficients(new), new.file.lineage.method
    return [
        Update(model=view.model, method=method, term=marker, chosen=chosen, text=new.to_toml()),
        table(
            view,
            "coefficients",
            f"{method}: {marker}" if marker else method,
            term=list(after),
            before=[before.get(term) for term in after],
            after=list(after.values()),
        ),
    ]


def _coefficients(model: Model) -> dict[str, float]:
    if model.kind == "points":
        return {f"{score:g}": risk for score, risk in sorted((model.file.risk or {}).items())}
    intercept, terms = equation(model)
    return {"(intercept)": intercept, **terms}
