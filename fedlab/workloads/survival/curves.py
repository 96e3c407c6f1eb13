"""Kaplan-Meier curves and the log-rank test, from counts by group and time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import chi2, norm


@dataclass(frozen=True)
class Curve:
    """One group, at each time at which some of it has the event or is censored."""

    time: np.ndarray
    at_risk: np.ndarray
    events: np.ndarray
    censored: np.ndarray
    survival: np.ndarray
    std_error: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def at_risk_at(self, times: np.ndarray) -> np.ndarray:
        return np.r_[self.at_risk, 0][np.searchsorted(self.time, times)]

    def open_ended(self) -> Self:
        """For batched times, whose last batch of events can end a curve that truly goes on: where
        the curve falls to 0, its interval still reaches as high as before."""
        before = np.r_[1, self.high[:-1]]
        return replace(self, high=np.where(self.survival > 0, self.high, before))

    def median(self) -> list[float]:
        """With the ends of its interval. NaN stands for one that is not reached."""
        halved = (self.time[own <= 0.5 + 1e-12] for own in (self.survival, self.low, self.high))
        return [float(times[0]) if len(times) else np.nan for times in halved]


def kaplan_meier(times: np.ndarray, events: np.ndarray, censored: np.ndarray) -> Curve:
    """With Greenwood's variance, and the 95% interval on the scale of log(−log S)."""
    used = events + censored > 0
    times, events, censored = times[used], events[used], censored[used]
    at_risk = _at_risk(events + censored)
    survival = np.cumprod(1 - events / at_risk)
    variance = np.cumsum(events / at_risk / np.maximum(at_risk - events, 1))
    inside = (survival > 0) & (survival < 1)
    spread = np.ones(len(times))
    spread[inside] = np.exp(norm.ppf(0.975) * np.sqrt(variance[inside]) / -np.log(survival[inside]))
    error, low, high = survival * np.sqrt(variance), survival**spread, survival ** (1 / spread)
    return Curve(times, at_risk, events, censored, survival, error, low, high)


def log_rank_sums(events: np.ndarray, censored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From counts by group and time: each group's observed less expected events, and their
    covariance. Both add up over strata."""
    used = events.sum(0) > 0
    at_risk, events = _at_risk(events + censored)[:, used], events[:, used]
    everyone, failed = at_risk.sum(0), events.sum(0)
    shares = at_risk / everyone
    weighted = shares * (failed * (everyone - failed) / np.maximum(everyone - 1, 1))
    return events.sum(1) - shares @ failed, np.diag(weighted.sum(1)) - weighted @ shares.T


def log_rank(excess: np.ndarray, covariance: np.ndarray) -> tuple[float, int, float] | None:
    """χ², its degrees of freedom and p. None if no two groups are ever at risk together."""
    values, vectors = np.linalg.eigh(covariance)
    kept = values > 1e-9 * max(values.max(), 1)
    if not kept.any():
        return None
    statistic = float(((excess @ vectors[:, kept]) ** 2 / values[kept]).sum())
    return statistic, int(kept.sum()), float(chi2.sf(statistic, kept.sum()))


def _at_risk(leaving: np.ndarray) -> np.ndarray:
    return np.cumsum(leaving[..., ::-1], axis=-1)[..., ::-1]
