"""Newton's method reports separation wherever a linear program finds it."""

from collections import Counter

import numpy as np
from scipy.optimize import linprog

from fedlab.workloads.glm.families import Binomial
from fedlab.workloads.glm.newton import Newton, aliased


def is_separated(x, y):
    """Whether some direction moves no row away from its outcome, and some row towards it."""
    signed = x / np.abs(x).max(0) * (2 * y - 1)[:, None]
    return -linprog(-signed.sum(0), -signed, np.zeros(len(y)), bounds=(-1, 1)).fun > 1e-6


def test_small_problems_end_as_they_should():
    family, endings = Binomial(), Counter()
    for seed in range(80):
        rng, start = np.random.default_rng(seed), np.zeros(4)
        columns = np.ones(30), rng.normal(size=30), rng.random(30) < 0.2, rng.lognormal(0, 2, 30)
        x = np.column_stack(columns)
        y = (rng.logistic(size=(30, 1)) < x @ rng.normal(size=(4, 1))).astype(float)
        if aliased((sums := family.sums(y, x, x @ start)).hessian):
            continue
        fit = Newton.begin(start, sums, penalty=np.zeros(4))
        whitened = x @ fit.basis
        while fit.status == "running":
            fit = fit.advanced(family.sums(y, whitened, whitened @ fit.trial))
        # One of them has a finite estimate, but with an error in the thousands.
        is_useless = np.diag(fit.covariance()).max() > 1e6
        assert is_useless or not is_separated(x, y[:, 0])
        endings[fit.status, is_useless] += 1
    assert endings.keys() == {("converged", False), ("unbounded", True)}
