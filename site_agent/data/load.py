"""A site's patients, coded as the study's expressions need them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedval_core.study.evaluation import Array, evaluate
from fedval_core.study.expressions import parse
from fedval_core.study.study import Study
from fedval_core.study.variables import FALLBACKS, STANDARD
from site_agent.data.errors import DataError

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class SiteData:
    columns: dict[str, Array]
    rows: int
    absent: tuple[str, ...] = ()
    problems: list[Any] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def load_site(path: Path, study: Study) -> SiteData:
    import pandas as pd

    return from_frame(pd.read_csv(path), study)


def from_frame(frame: "DataFrame", study: Study) -> SiteData:
    import pandas as pd

    columns = {}
    for name, variable in (STANDARD | study.variables).items():
        if name not in frame:
            continue
        cells = frame[name]
        if variable.type == "category":
            cells = cells.map({level: at for at, level in enumerate(variable.levels)})
        elif variable.type == "date":
            cells = (pd.to_datetime(cells) - pd.Timestamp(0)).dt.days
        elif variable.type == "identifier":
            cells = pd.Series(pd.factorize(cells)[0]).replace(-1, np.nan)
        elif variable.type == "boolean":
            cells = cells.replace({"yes": 1, "no": 0})
        values = cells.to_numpy(dtype=float, copy=True)
        values[values < (-np.inf if variable.min is None else variable.min)] = np.nan
        values[values > (np.inf if variable.max is None else variable.max)] = np.nan
        columns[name] = values
    for name in study.variables:
        if name not in columns:
            fallback = parse(FALLBACKS.get(name, "0"), STANDARD, place=name)
            if name not in FALLBACKS or not set(fallback.names) <= set(columns):
                raise DataError(f"There is no column for '{name}'.", "column_missing", name)
            columns[name] = evaluate(fallback, columns) + np.zeros(len(frame))
    return SiteData({name: columns[name] for name in study.variables}, len(frame))
