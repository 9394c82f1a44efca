"""The same statistics from pooled rows, by other people's code or from their definitions."""

import numpy as np
import statsmodels.api as sm


def glm(y, *columns, offset=None):
    design = np.column_stack([np.ones(len(y)), *columns])
    offset = None if offset is None else np.asarray(offset)
    return sm.GLM(np.asarray(y), design, sm.families.Binomial(), offset=offset).fit(tol=1e-13)


def log_likelihood(y, eta):
    return float(np.sum(y * eta - np.logaddexp(0, eta)))


def delong(y, *scores):
    """AUCs and their covariance, by comparing every event with every non-event."""
    y = np.asarray(y) == 1
    wins = [(np.sign(np.asarray(s)[y][:, None] - np.asarray(s)[~y]) + 1) / 2 for s in scores]
    of_events, of_others = (np.array([each.mean(axis=axis) for each in wins]) for axis in (1, 0))
    covariance = np.cov(of_events) / y.sum() + np.cov(of_others) / (~y).sum()
    return of_events.mean(axis=1), np.atleast_2d(covariance)
