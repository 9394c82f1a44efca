"""Against values from R 4.2.2: givitiR 1.3, metafor 3.8.1, mice 3.15.0 and Hmisc 4.8.0."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from fedval_core.statistics.giviti import critical_value, tail
from fedval_core.statistics.meta import random_effects
from fedval_core.statistics.quantiles import quantiles, spline_knots
from fedval_core.statistics.values import combine, d3_test


@pytest.mark.parametrize(
    ("degree", "critical", "tails"),
    [
        (1, (3.21888, 5.99146), (0.00673795, 0.00055308, 0.00004540, 0.00000031)),
        (2, (9.44925, 12.79191), (0.16058331, 0.01903444, 0.00197490, 0.00001803)),
        (3, (15.52131, 19.30960), (0.85993850, 0.23814904, 0.03819138, 0.00056574)),
        (4, (21.51370, 25.68022), (1, 0.86539754, 0.31041110, 0.00993780)),
    ],
)
def test_giviti_null_distribution(degree, critical, tails):
    assert [critical_value(degree, level) for level in (0.8, 0.95)] == approx(critical, abs=1e-5)
    assert tail(np.array([10, 15, 20, 30]), degree) == approx(tails, abs=1e-8)
    assert 0 < tail(200, degree) < 1e-35


@pytest.mark.parametrize(
    ("degree", "critical"),
    [(2, (1.64237, 3.84146)), (3, (8.08419, 11.06436)), (4, (14.23282, 17.73544))],
)
def test_giviti_internal_variant(degree, critical):
    found = [critical_value(degree, level, internal=True) for level in (0.8, 0.95)]
    assert found == approx(critical, abs=2e-5)


def test_random_effects():
    # rma(theta, sei = se, test = "knha")
    theta = np.array([0.80, 1.10, 0.65, 1.25, 0.95, 0.70, 1.05])
    pooled = random_effects(theta, np.array([0.10, 0.12, 0.09, 0.20, 0.15, 0.11, 0.13]) ** 2)
    found = (pooled.tau2, pooled.mean, pooled.se, pooled.q, pooled.i2)
    assert found == approx((0.02940995, 0.8986349, 0.08116257, 18.19459, 0.6724755), rel=1e-4)
    assert pooled.interval(pooled.se) == approx((0.7000372, 1.097233), abs=1e-5)
    assert pooled.prediction_interval == approx((0.4109195, 1.386350), abs=1e-4)


def test_sites_that_agree_have_no_heterogeneity_and_a_collapsed_interval():
    pooled = random_effects(np.array([1.0, 1.01, 0.99, 1.0]), np.full(4, 0.01))
    assert (pooled.tau2, pooled.i2, pooled.ordinary_se) == approx((0, 0, 0.05))
    assert pooled.se < pooled.ordinary_se / 10


def test_rubins_rules():
    # pool.scalar(13:17, 3:7), and the same with n = 50, k = 1
    pooled = combine(np.arange(13.0, 18), np.arange(3.0, 8))
    assert (pooled.estimate, pooled.se**2, pooled.df) == approx((15, 8, 28.444), abs=1e-3)
    assert pooled.missing_information == approx(0.4147527, abs=1e-6)
    assert pooled.interval[1] == approx(15 + stats.t.ppf(0.975, 28.4444) * math.sqrt(8))
    assert combine(np.arange(13.0, 18), np.arange(3.0, 8), complete_df=49).df == approx(14.46854844)


@pytest.mark.parametrize("complete_df", [math.inf, 100])
def test_sets_that_agree_give_a_finite_answer(complete_df):
    pooled = combine(np.full(5, 2.0), np.full(5, 0.25), complete_df=complete_df)
    assert (pooled.estimate, pooled.se) == (2, 0.5)
    assert math.isfinite(pooled.df)
    assert pooled.interval == approx((1.02, 2.98), abs=0.02)


def test_d3_is_never_negative():
    for own, at_mean in (([0.1, 0.2, 0.3], [-0.4, 0.1, 0.0]), ([1, 2, 3], [2, 3, 4])):
        test = d3_test(own=np.array(own), at_mean=np.array(at_mean), df=1)
        assert test.estimate >= 0
        assert 0 < test.p <= 1


def test_quantiles_of_a_histogram_are_those_of_its_patients():
    values = np.random.default_rng(0).poisson(6, 57)
    distinct, counts = np.unique(values, return_counts=True)
    shares = np.linspace(0, 1, 41)
    assert quantiles(distinct, counts, shares) == approx(np.quantile(values, shares))


@pytest.mark.parametrize(
    ("counts", "knots"),
    [
        ([3] * 60, (3.95, 21.65, 39.35, 57.05)),
        ([2] * 20, (3, 7.65, 13.35, 18)),
        ([9, 20, 30, 25, 12, 8], (2, 3, 4, 5)),
        ([80, *[4] * 50], (2, 5, 27, 49)),
        ([80, *[4] * 50, 60], (2, 26.5, 48, 51)),
        ([5, 20, 60, 90, 70, 40, 20, 8, 3], (2, 4, 5, 7)),
    ],
)
def test_spline_knots(counts, knots):
    # rcspline.eval(rep(seq_along(counts), counts), nk = 4, knots.only = TRUE)
    assert spline_knots(np.arange(1.0, len(counts) + 1), np.array(counts)) == approx(knots)
