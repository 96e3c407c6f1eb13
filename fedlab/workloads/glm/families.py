"""The three families, each with its canonical link. η is a row's linear predictor."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit, gammaln, logit, xlogy

from .newton import Sums

_LARGEST_LOG = 35.0
"""A step that overshoots must give a large loss, and not an infinite one."""


class Likelihood(ABC):
    """`outcomes` has a row for each row of `x`, and a column for each of the model's outcomes."""

    ratio: str | None = None
    """What exp(β) is called."""
    quadratic = False
    """Whether the loss is the squared error, whose scale is estimated from the residuals."""

    @abstractmethod
    def sums(self, outcomes: np.ndarray, x: np.ndarray, eta: np.ndarray) -> Sums: ...

    @abstractmethod
    def weight(self, eta: np.ndarray) -> np.ndarray:
        """In proportion to which each row counts in the Hessian."""

    @abstractmethod
    def totals(self, outcomes: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """The sum of the outcome, and that of what the offset alone would predict."""

    def is_informative(self, outcomes: np.ndarray) -> bool:
        """Whether these rows alone could give an estimate."""
        return bool(np.ptp(outcomes))

    def intercept(self, outcome: float, baseline: float) -> float:
        """Where to start, from the means of `totals`."""
        raise NotImplementedError

    def meat(self, outcomes: np.ndarray, x: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """The middle of the sandwich of robust errors."""
        raise NotImplementedError


class Family(Likelihood):
    title: str
    """With a place for the outcome, and maybe for its total."""
    takes = "numbers"
    task = "regression"
    may_overdisperse = False

    def sums(self, outcomes: np.ndarray, x: np.ndarray, eta: np.ndarray) -> Sums:
        outcome = outcomes[:, 0]
        return Sums(
            float(self.deviance(outcome, eta).sum()) / 2,
            (self.mean(eta) - outcome) @ x,
            x.T * self.weight(eta) @ x,
        )

    def meat(self, outcomes: np.ndarray, x: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return x.T * (outcomes[:, 0] - self.mean(eta)) ** 2 @ x

    @abstractmethod
    def mean(self, eta: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def deviance(self, outcome: np.ndarray, eta: np.ndarray) -> np.ndarray:
        """For each row, twice the log-likelihood that it lacks to a perfect fit."""

    def totals(self, outcomes: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return np.array([outcomes.sum(), self.mean(offset).sum()])

    def events(self, total: float, rows: int) -> float | None:
        """From the outcome's sum: what limits the number of terms, if the rows do not."""
        return None

    def output(self, eta: np.ndarray) -> np.ndarray:
        """What validation scores: the mean, or for classes the log-odds."""
        return self.mean(eta)

    def accepts(self, outcome: np.ndarray) -> bool:
        return True

    def saturated(self, outcome: np.ndarray) -> float:
        """The log-likelihood of a perfect fit."""
        return 0.0

    def log_likelihood(self, deviance: float, saturated: float, rows: int) -> float:
        return saturated - deviance / 2


class Gaussian(Family):
    title = "Linear regression of {outcome}."
    quadratic = True

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def weight(self, eta: np.ndarray) -> np.ndarray:
        return np.ones_like(eta)

    def deviance(self, outcome: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return (outcome - eta) ** 2

    def intercept(self, outcome: float, baseline: float) -> float:
        return outcome - baseline

    def log_likelihood(self, deviance: float, saturated: float, rows: int) -> float:
        return -rows / 2 * (np.log(2 * np.pi * deviance / rows) + 1) if deviance else np.inf


class Binomial(Family):
    title = "Logistic regression of {outcome}, with {total:,.0f} events."
    task = "classification"
    ratio = "odds_ratio"
    takes = "0 and 1, or yes and no"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return expit(eta)

    def weight(self, eta: np.ndarray) -> np.ndarray:
        return expit(eta) * expit(-eta)

    def deviance(self, outcome: np.ndarray, eta: np.ndarray) -> np.ndarray:
        return 2 * np.logaddexp(0, np.where(outcome > 0, -eta, eta))

    def intercept(self, outcome: float, baseline: float) -> float:
        return logit(outcome) - logit(np.clip(baseline, 1e-12, 1 - 1e-12))

    def events(self, total: float, rows: int) -> float:
        return min(total, rows - total)

    def output(self, eta: np.ndarray) -> np.ndarray:
        return eta

    def accepts(self, outcome: np.ndarray) -> bool:
        return bool(np.isin(outcome, (0, 1)).all())


class Poisson(Family):
    title = "Poisson regression of {outcome}, with {total:,.0f} events."
    ratio = "rate_ratio"
    may_overdisperse = True
    takes = "counts from 0 to 10^12"

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(eta, _LARGEST_LOG))

    def weight(self, eta: np.ndarray) -> np.ndarray:
        return self.mean(eta)

    def deviance(self, outcome: np.ndarray, eta: np.ndarray) -> np.ndarray:
        eta = np.minimum(eta, _LARGEST_LOG)
        return 2 * (xlogy(outcome, outcome) - outcome * eta - outcome + np.exp(eta))

    def intercept(self, outcome: float, baseline: float) -> float:
        return np.log(outcome) - np.log(max(baseline, 1e-300))

    def events(self, total: float, rows: int) -> float:
        return total

    def accepts(self, outcome: np.ndarray) -> bool:
        return bool(((outcome >= 0) & (outcome <= 1e12)).all())

    def saturated(self, outcome: np.ndarray) -> float:
        return float((xlogy(outcome, outcome) - outcome - gammaln(outcome + 1)).sum())


FAMILIES: dict[str, Family] = {"gaussian": Gaussian(), "binomial": Binomial(), "poisson": Poisson()}
