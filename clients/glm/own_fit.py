"""A site's fit to its own rows alone, for the forest plot."""

from dataclasses import dataclass

import numpy as np

from fedlab.workloads.glm.families import Likelihood
from fedlab.workloads.glm.newton import Newton, aliased

_MAX_STEPS = 100
_LOST = 1e4
"""A variance that grew this much during the fit is that of a coefficient on its way to infinity."""


@dataclass(frozen=True)
class Rows:
    """One client's complete rows."""

    x: np.ndarray
    outcomes: np.ndarray
    offset: np.ndarray
    people: np.ndarray | None

    def __len__(self) -> int:
        return len(self.x)


def own_fit(
    likelihood: Likelihood, rows: Rows, has_intercept: bool, robust: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The estimates and their standard errors. An error of 0 marks a coefficient that these rows
    do not determine. The intercept is that of centred columns."""
    estimates, errors = np.zeros((2, rows.x.shape[1]))
    if len(rows) < 2 or not likelihood.is_informative(rows.outcomes):
        return estimates, errors
    x, start = rows.x.copy(), estimates.copy()
    if has_intercept:
        x[:, 1:] -= np.median(x[:, 1:], axis=0)
        start[0] = likelihood.intercept(*likelihood.totals(rows.outcomes, rows.offset) / len(rows))
    collinear = aliased(likelihood.sums(rows.outcomes, x, x @ start + rows.offset).hessian)
    kept = np.array([at for at in range(len(start)) if at not in collinear], int)
    if not 0 < len(kept) < len(rows):
        return estimates, errors

    x, start = x[:, kept], start[kept]
    first = likelihood.sums(rows.outcomes, x, x @ start + rows.offset)
    fit = began = Newton.begin(start, first, np.zeros(len(kept)))
    x = x @ fit.basis
    for _ in range(_MAX_STEPS):
        sums = likelihood.sums(rows.outcomes, x, x @ fit.trial + rows.offset)
        if (fit := fit.advanced(sums, likelihood.quadratic)).status != "running":
            break
    if not fit.is_flat:
        return estimates, errors

    variances = np.diag(fit.covariance())
    is_finite = variances < _LOST * np.diag(began.covariance())
    if robust:
        meat = likelihood.meat(rows.outcomes, x, x @ fit.point + rows.offset)
        variances = np.diag(fit.covariance(meat))
    elif likelihood.quadratic:
        variances = variances * 2 * fit.loss / (len(rows) - len(kept))
    estimates[kept], errors[kept] = fit.coefficients, np.sqrt(np.abs(variances)) * is_finite
    errors[[at for others in collinear.values() for at in others]] = 0
    return estimates, errors
