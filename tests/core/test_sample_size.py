import math

import numpy as np
import pytest
from scipy import integrate, special, stats
from sklearn.metrics import roc_auc_score

from fedval_core.statistics.sample_size import (
    SampleSizeError,
    beta_risk,
    binormal_logit,
    development_size,
    normal_logit,
    validation_size,
)


def size(distribution, **assumptions):
    points, weights = distribution
    return validation_size(logit_points=points, logit_weights=weights, **assumptions)


# From R's pmvalsampsize. It simulates the slope's criterion, so that one agrees only closely.
@pytest.mark.parametrize(
    ("rate", "auc", "distribution", "oe_width", "decision", "exact", "slope", "simulated"),
    [
        (0.112, 0.78, normal_logit(-2.49, 1.15), 0.2,
         (0.04, 0.95, 0.25), (3049, 822, 410), 4424, 4426),
        (0.018, 0.80, normal_logit(-5, 2.5), 1.0,
         (0.08, 0.53, 0.94), (905, 4252, 7580), 4554, 4563),
        (0.43, 0.77, beta_risk(1.33, 1.75), 0.22,
         (0.10, 0.99, 0.15), (422, 347, 36), 2135, 2135),
    ],
)  # fmt: skip
def test_validation_agrees_with_r(
    rate, auc, distribution, oe_width, decision, exact, slope, simulated
):
    decision = dict(zip(("threshold", "sensitivity", "specificity"), decision, strict=True))
    found = size(distribution, event_rate=rate, auc=auc, oe_width=oe_width, **decision)
    assert (found.oe_ratio, found.auc, found.net_benefit) == exact
    assert found.slope == slope
    assert found.slope == pytest.approx(simulated, rel=0.005)
    assert found.patients == max(*exact, slope)
    assert found.events == math.ceil(found.patients * rate)


# From R's pmsampsize, given the R² that it simulates for each AUC.
@pytest.mark.parametrize(
    ("parameters", "rate", "r2", "criteria", "events"),
    [
        (20, 0.112, 0.1043, (1624, 741, 153), 182),
        (24, 0.174, 0.2902, (617, 661, 221), 116),
        (8, 0.30, 0.1029, (659, 211, 323), 198),
        (24, 0.174, 0.288, (623, 662, 221), 116),
    ],
)
def test_development_agrees_with_r(parameters, rate, r2, criteria, events):
    found = development_size(parameters=parameters, event_rate=rate, r2=r2)
    assert (found.shrinkage, found.optimism, found.overall_risk) == criteria
    assert (found.patients, found.events) == (max(criteria), events)


@pytest.mark.parametrize(
    ("parameters", "auc", "rate", "r2", "patients", "simulated"),
    [(20, 0.78, 0.112, 0.10492, 1614, 1624), (24, 0.89, 0.174, 0.29095, 660, 661),
     (8, 0.70, 0.30, 0.10340, 656, 659)],
)  # fmt: skip
def test_development_from_an_auc(parameters, auc, rate, r2, patients, simulated):
    found = development_size(parameters=parameters, event_rate=rate, auc=auc)
    assert found.r2 == pytest.approx(r2, abs=5e-6)
    assert found.patients == patients
    assert found.patients == pytest.approx(simulated, rel=0.01)


@pytest.mark.parametrize(("a", "b"), [(0.2, 3), (0.5, 0.5), (40, 900), (5, 0.3)])
def test_beta_risks_have_the_right_moments(a, b):
    x, weights = beta_risk(a, b)
    assert weights @ special.expit(x) == pytest.approx(a / (a + b), rel=1e-8)
    assert weights @ x == pytest.approx(special.digamma(a) - special.digamma(b), abs=1e-8)


def test_a_binormal_model_has_the_auc_and_event_rate_asked_for():
    x, weights = binormal_logit(event_rate=0.07, auc=0.83)
    risk = special.expit(x)
    both = np.concatenate([weights * risk, weights * (1 - risk)])
    auc = roc_auc_score(np.repeat([1, 0], len(x)), np.tile(x, 2), sample_weight=both)
    assert (auc, weights @ risk) == pytest.approx((0.83, 0.07), abs=1e-5)


def test_accuracy_at_the_threshold_defaults_to_the_distributions():
    def mass(risk, low, high):
        return integrate.quad(lambda p: risk(p) * stats.beta.pdf(p, 2, 8), low, high)[0]

    common = {"event_rate": 0.2, "auc": 0.72, "threshold": 0.25}
    sensitivity, specificity = (
        mass(lambda p: p, 0.25, 1) / 0.2,
        mass(lambda p: 1 - p, 0, 0.25) / 0.8,
    )
    given = size(beta_risk(2, 8), sensitivity=sensitivity, specificity=specificity, **common)
    assert size(beta_risk(2, 8), **common).net_benefit == pytest.approx(given.net_benefit, rel=0.01)


def test_counts_serve_as_weights_and_the_mean_risk_is_reported():
    points, weights = normal_logit(-5, 2.5)
    found = size((points, 700 * weights), event_rate=0.018, auc=0.8)
    assert (found.slope, found.net_benefit) == (4554, None)
    assert found.implied_event_rate == pytest.approx(0.052, abs=5e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event_rate": 11.2}, "event rate must be above 0 and below 1, not 11.2"),
        ({"event_rate": math.nan}, "event rate"),
        ({"auc": 1}, "AUC"),
        ({"auc_width": 0}, "width"),
        ({"sensitivity": 0.9, "specificity": 0.5}, "with a threshold"),
        ({"threshold": 0.1, "sensitivity": 0.9}, "together"),
        ({"threshold": 0.1, "sensitivity": 90, "specificity": 50}, "from 0 to 1"),
    ],
)
def test_impossible_assumptions_are_refused(change, message):
    with pytest.raises(SampleSizeError, match=message):
        size(normal_logit(-2, 1), **{"event_rate": 0.1, "auc": 0.75} | change)


def test_one_risk_for_everyone_has_no_slope():
    with pytest.raises(SampleSizeError, match="hardly vary"):
        size(([-2.0], [10]), event_rate=0.1, auc=0.5)


@pytest.mark.parametrize(
    ("given", "message"),
    [({}, "one of"), ({"auc": 0.8, "r2": 0.1}, "one of"), ({"auc": 0.5}, "above 0.5"),
     ({"r2": 0.6}, "below 0.478")],
)  # fmt: skip
def test_development_needs_one_attainable_expectation(given, message):
    with pytest.raises(SampleSizeError, match=message):
        development_size(parameters=5, event_rate=0.1, **given)
