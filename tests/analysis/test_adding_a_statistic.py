"""The example in the developers' guide is a whole statistic."""

import re
from pathlib import Path

from pytest import approx
from scipy.special import expit

from fedval_core.analysis.run import ANALYSES
from tests.support.cohorts import EQUATION, cohort, run, study


def test_the_guides_example_runs_as_an_analysis(monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "development.md").read_text(encoding="utf-8")
    module = {}
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], module)
    monkeypatch.setitem(ANALYSES, "mean_risk", module["analyse"])
    rows = cohort(300)
    result = run(study(EQUATION), rows, min_group=5)
    assert result.estimate("equation", "mean_risk").estimate == approx(expit(rows.x).mean())
