"""Estimates with 95% intervals, from sums over rows. Rows count as independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import meta_analysis

Z = 1.959963984540054
_NEWTON_STEPS = 40


@dataclass(frozen=True)
class Estimate:
    """NaN stands for what the rows do not tell."""

    estimate: float = math.nan
    std_error: float = math.nan
    low: float = math.nan
    high: float = math.nan


def normal(value: float, error: float) -> Estimate:
    return Estimate(*map(float, (value, error, value - Z * error, value + Z * error)))


def on_logit_scale(value: float, error: float) -> Estimate:
    """For a value between 0 and 1, whose interval is then lopsided and stays between them."""
    if not (0 < value < 1 and error > 0):
        return Estimate(float(value))
    ends = logit(value) + np.array([-Z, Z]) * error / (value * (1 - value))
    return Estimate(float(value), float(error), *expit(ends).tolist())


def proportion(hits: float, rows: float) -> Estimate:
    """Wilson's interval."""
    if not rows > 0:
        return Estimate()
    share, pull = min(max(hits / rows, 0.0), 1.0), Z**2 / rows
    variance = share * (1 - share) / rows
    centre, margin = share + pull / 2, Z * math.sqrt(variance + pull / rows / 4)
    low, high = (centre - margin) / (1 + pull), (centre + margin) / (1 + pull)
    return Estimate(*map(float, (share, math.sqrt(variance), max(low, 0), min(high, 1))))


def auroc(histograms: np.ndarray) -> Estimate:
    """From the scores of the negative and the positive rows, with DeLong's standard error.

    Of several labels it is the mean. Their errors are averaged too, which is an upper bound: the
    histograms do not tell how the labels' estimates vary together.
    """
    both = histograms[(histograms.sum(2) > 0).all(1)]
    if not len(both):
        return Estimate()
    both = both[:, :, both.any((0, 1))]
    rows = both.sum(2)
    shares = both / rows[..., None]
    below = shares.cumsum(2) - shares / 2  # rows in one bin count as tied
    placements = np.stack([1 - below[:, 1], below[:, 0]], 1)
    areas = (shares[:, 1] * placements[:, 1]).sum(1)
    squares = (shares * np.square(placements - areas[:, None, None])).sum(2)
    # A single row shows no spread, so it gets the most that a number from 0 to 1 can have.
    variances = np.where(rows > 1.5, squares / np.maximum(rows - 1, 1), 0.25).sum(1)
    return on_logit_scale(round(areas.mean(), 12), np.sqrt(variances).mean())


def logistic_fit(
    design: np.ndarray, counts: np.ndarray, offset: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients and their covariance, given each bin's negative and positive rows.

    Both are NaN if the likelihood has no maximum, as when the scores separate the outcomes.
    """
    negative, positive = counts

    def deviance(coefficients: np.ndarray) -> float:
        log_odds = offset + design @ coefficients
        return negative @ np.logaddexp(0, log_odds) + positive @ np.logaddexp(0, -log_odds)

    found = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        risk = expit(offset + design @ found)
        information = design.T * ((negative + positive) * risk * (1 - risk)) @ design
        if not np.linalg.cond(information) < 1e12:
            break
        covariance = np.linalg.inv(information)
        step = covariance @ design.T @ (positive - (negative + positive) * risk)
        if np.abs(step).max() < 1e-7 and risk.min() < 1 and risk.max() > 0:
            return found + step, covariance
        before = deviance(found)
        while deviance(found + step) > before * (1 + 1e-12):
            step = step / 2
        found = found + step
    return np.full_like(found, np.nan), np.full((len(found), len(found)), np.nan)


def random_effects(estimates: Sequence[Estimate], bounded: bool) -> Estimate:
    """The mean of sites that may truly differ, over those that have a standard error.

    The variance between sites is DerSimonian and Laird's. The interval is Hartung and Knapp's,
    never narrower than their errors allow. `bounded` values are averaged as log-odds.
    """
    from scipy.special import stdtrit

    known = [(one.estimate, one.std_error) for one in estimates if one.std_error > 0]
    if len(known) < 2:
        return Estimate()
    values, errors = np.array(known).T
    if bounded:
        values, errors = logit(values), errors / (values * (1 - values))
    summary, freedom = meta_analysis.random_effects(values, errors), len(values) - 1
    mean, variance = summary.estimate, summary.std_error**2
    error = math.sqrt(max(variance, summary.weights @ np.square(values - mean) / freedom))
    ends = mean + np.array([0, -1, 1]) * stdtrit(freedom, 0.975) * error
    mean, low, high = (expit(ends) if bounded else ends).tolist()
    return Estimate(mean, error * mean * (1 - mean) if bounded else error, low, high)


def expit(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


def logit(share: np.ndarray | float) -> np.ndarray:
    return np.log(share / (1 - share))
