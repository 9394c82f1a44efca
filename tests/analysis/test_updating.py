"""Updated models against fits to the pooled rows."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from fedval_core.models.model import load_model
from tests.support.cohorts import EQUATION, POINT_RISKS, POINTS, cohort, run, study
from tests.support.oracles import glm, log_likelihood


def published(result, method):
    (update,) = [each for each in result.updates if each.method == method]
    return load_model(update.file_text("run-1"))


def risks(model, rows):
    return model.risk(model.score({name: rows[name].to_numpy() for name in model.variables}))


@pytest.mark.parametrize(
    ("truth", "chosen"),
    [
        (lambda r: r.x, []),
        (lambda r: r.x - 0.7, ["intercept"]),
        (lambda r: 0.6 * r.x - 0.7, ["recalibration"]),
        (lambda r: r.x - r.x2 + r.flag, ["refit"]),
    ],
)
def test_closed_test_picks_the_mildest_update_that_fits(truth, chosen):
    rows = cohort(4000, seed=1, truth=truth)
    result = run(study(EQUATION + "refit = true"), rows, min_group=5)
    assert [each.method for each in result.updates if each.chosen] == chosen
    y = rows.died
    fits = {
        "intercept": glm(y, offset=rows.x),
        "recalibration": glm(y, rows.x),
        "refit": glm(y, rows.x1, rows.x2, rows.flag),
    }
    heights = {"original": log_likelihood(y, rows.x)} | {
        name: fit.llf for name, fit in fits.items()
    }
    for method, df in (("original", 4), ("intercept", 3), ("recalibration", 2)):
        statistic = 2 * (heights["refit"] - heights[method])
        found = result.estimate("equation", "closed_test", method)
        assert (found.estimate, found.p) == approx(
            (statistic, stats.chi2.sf(statistic, df)), abs=1e-6
        )
    for method, fit in fits.items():
        assert risks(published(result, method), rows) == approx(fit.fittedvalues, abs=1e-7)
    assert result.estimate("equation", "refit", "x2").se == approx(fits["refit"].bse[2], rel=1e-4)


@pytest.mark.parametrize("kind", ["equation", "points", "vendor"])
def test_a_published_recalibration_validates_as_calibrated_with_the_same_auc(kind):
    rows = cohort(2000)
    rows["vendor"] = expit(rows.x)
    entry = {
        "equation": EQUATION,
        "points": POINTS,
        "vendor": '[models.vendor]\npredicted = "vendor"',
    }
    result = run(study(entry[kind]), rows, min_group=5)
    model = published(result, "recalibration")
    x = logit(POINT_RISKS[rows.score]) if kind == "points" else rows.x
    assert risks(model, rows) == approx(glm(rows.died, x).fittedvalues, abs=1e-7)
    lineage = model.file.lineage
    assert (lineage.parent, lineage.run, lineage.events) == (kind, "run-1", rows.died.sum())
    apparent = {
        m: result.estimate(kind, m, subset="apparent") for m in ("oe_ratio", "slope", "auc")
    }
    expected = [1, 1, result.estimate(kind, "auc").estimate]
    assert [each.estimate for each in apparent.values()] == approx(expected, abs=1e-6)
    assert all("apparent" in each.note for each in apparent.values())


def test_the_check_notices_a_wrongly_published_intercept(monkeypatch):
    from fedval_core.models import updating

    # The mistake of taking a for the new intercept, without b times the old one.
    right = updating.with_equation
    monkeypatch.setattr(updating, "with_equation", lambda m, a, *rest: right(m, a + 0.3, *rest))
    result = run(study(EQUATION), cohort(2000))
    assert result.estimate("equation", "oe_ratio", subset="apparent").estimate < 0.9
    assert any("failed its check" in note.text for note in result.notes)


def test_a_marker_is_tested_beside_a_free_intercept():
    rows = cohort(3000, truth=lambda r: 0.7 * r.x - 1 + 0.2 * r.marker)
    rows["marker"] += 5
    rows.loc[:199, "marker"] = np.nan
    result = run(study(EQUATION + 'extend = ["marker"]'), rows, min_group=5)
    own = rows.dropna()
    y = own.died
    for measure, base in (("extension", []), ("extension_with_slope", [own.x])):
        full, null = glm(y, *base, own.marker, offset=own.x), glm(y, *base, offset=own.x)
        found = result.estimate("equation", measure, "marker")
        expected = full.params[-1], full.bse[-1], stats.chi2.sf(2 * (full.llf - null.llf), 1)
        assert (found.estimate, found.se, found.p) == approx(expected, rel=1e-4)
        assert found.estimate > 0
    fitted = glm(y, own.marker, offset=own.x).fittedvalues
    assert risks(published(result, "extension"), own) == approx(fitted, abs=1e-7)
    auc = result.estimate("equation", "extension_auc", "marker").estimate
    assert auc == approx(roc_auc_score(y, fitted), abs=5e-4)


def test_redundant_terms_keep_their_recalibrated_weights():
    terms = 'terms = { x1 = 1, flag = 0.3, "not flag" = 0.1, "x1 > 99" = 2 }'
    model = f"[models.m]\nintercept = -1\n{terms}"
    rows = cohort(1500)
    result = run(study(model, "refit = true"), rows)
    expected = glm(rows.died, rows.x1, rows.flag).fittedvalues
    assert risks(published(result, "refit"), rows) == approx(expected, abs=1e-7)
    assert "not refitted" in result.estimate("m", "refit", "not flag").note
