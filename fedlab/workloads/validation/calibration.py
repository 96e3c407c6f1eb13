"""Whether outcomes are as the model predicts: a slope, an intercept and a curve."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fedlab.core.counts import bin_centres

from .estimates import Estimate, Z, expit, logistic_fit, normal, proportion

MAX_GROUPS, GROUP_ROWS = 10, 30
_CURVE_POINTS = 60
_LEAST_FOR_A_SPLINE = 20  # rows of the rarer outcome


@dataclass
class Calibration:
    slope: Estimate = field(default_factory=Estimate)
    """Below 1, the predictions are too extreme."""
    intercept: Estimate = field(default_factory=Estimate)
    """With the slope held at 1. Above 0, the predictions are too low."""
    groups: list[dict[str, float]] = field(default_factory=list)
    """Rows in order of prediction: `rows`, `predicted`, `observed`, and its `low` and `high`."""
    curve: list[list[float]] = field(default_factory=list)
    """The predictions, what is observed at each, and the two ends of its interval."""


def of_risks(histograms: np.ndarray, drawn: bool = True, by_tenths: bool = False) -> Calibration:
    """Logistic regressions of the outcome on the log-odds, from one label's two histograms.

    The groups are of about equal size, or `by_tenths` of probability.
    """
    used = np.flatnonzero(histograms.any(0))
    x, counts = bin_centres(histograms.shape[1])[used], histograms[:, used].astype(np.float64)
    if not counts.sum(1).all():
        return Calibration()
    ones = np.ones((len(x), 1))
    line, covariance = logistic_fit(np.c_[ones, x], counts)
    shift, variance = logistic_fit(ones, counts, offset=x)
    slope = normal(line[1], math.sqrt(covariance[1, 1]))
    found = Calibration(slope, normal(shift[0], math.sqrt(variance[0, 0])))
    if drawn:
        rows = counts.sum(0)
        group = (expit(x) * 10).astype(int).clip(max=9) if by_tenths else _equal_groups(rows)
        for size, predicted, events in _totals(group, rows, rows * expit(x), counts[1]):
            seen = proportion(events, size)
            found.groups.append(_group(size, predicted / size, seen))
        found.curve = _smooth_curve(x, counts)
    return found


def of_all_labels(histograms: np.ndarray, drawn: bool) -> Calibration:
    """Every row counts once for each label. That is no new evidence, so the slope has no interval.
    The probabilities of classes add up to 1, so an intercept would always be 0."""
    found = of_risks(histograms.sum(0), drawn, by_tenths=True)
    return replace(found, slope=Estimate(found.slope.estimate), intercept=Estimate())


def of_numbers(tables: Mapping[str, np.ndarray], mean: float, scale: float) -> Calibration:
    """Least squares of the outcome on the prediction, from the tables of `count_numbers`.

    They hold (value − mean) / scale. The errors assume that the outcome varies alike everywhere.
    """
    rows, sums, products = tables["predictions"], tables["prediction_sums"], tables["products"]
    if (n := rows.sum()) < 3:
        return Calibration()
    p, y = sums.sum(0) / n
    pp, py, yy = products - n * np.array([p * p, p * y, y * y])
    shift_error = math.sqrt(max(pp - 2 * py + yy, 0) / (n - 1) / n)
    found = Calibration(intercept=normal((y - p) * scale, shift_error * scale))
    if not pp > 1e-12 * products[0]:  # a constant prediction
        return found
    slope, noise = py / pp, max(yy - py * py / pp, 0) / (n - 2)
    found.slope = normal(slope, math.sqrt(noise / pp))
    for size, predicted, observed in _totals(_equal_groups(rows), rows, *sums.T):
        seen = normal(mean + scale * observed / size, scale * math.sqrt(noise / size))
        found.groups.append(_group(size, mean + scale * predicted / size, seen))
    centres = sums[rows > 0, 0] / rows[rows > 0]
    first, last = _quantiles(centres, rows[rows > 0], [0.02, 0.98])
    x = np.linspace(first, last, _CURVE_POINTS)
    fitted, margin = y + slope * (x - p), Z * np.sqrt(noise * (1 / n + np.square(x - p) / pp))
    found.curve = (mean + scale * np.array([x, fitted, fitted - margin, fitted + margin])).tolist()
    return found


def _smooth_curve(x: np.ndarray, counts: np.ndarray) -> list[list[float]]:
    """A logistic regression on a restricted cubic spline of three knots. Few rows get a line."""
    least, first, middle, last, most = _quantiles(x, counts.sum(0), [0.01, 0.1, 0.5, 0.9, 0.99])
    bends = first < middle < last and counts.sum(1).min() >= _LEAST_FOR_A_SPLINE

    def design(x: np.ndarray) -> np.ndarray:
        if not bends:
            return np.c_[np.ones(len(x)), x]
        a, b, c = (np.maximum(x - knot, 0) ** 3 for knot in (first, middle, last))
        bend = a - (b * (last - first) - c * (middle - first)) / (last - middle)
        return np.c_[np.ones(len(x)), x, bend / (last - first) ** 2]

    coefficients, covariance = logistic_fit(design(x), counts)
    if np.isnan(coefficients).any():
        return []
    shown = np.sinh(np.linspace(np.arcsinh(least), np.arcsinh(most), _CURVE_POINTS))
    fitted = (terms := design(shown)) @ coefficients
    margin = Z * np.sqrt((terms @ covariance * terms).sum(1))
    return expit(np.array([shown, fitted, fitted - margin, fitted + margin])).tolist()


def _equal_groups(rows: np.ndarray) -> np.ndarray:
    """The group of each bin."""
    count = min(max(int(rows.sum() + 0.5) // GROUP_ROWS, 1), MAX_GROUPS)
    return np.minimum((rows.cumsum() - rows / 2) / rows.sum() * count, count - 1).astype(int)


def _totals(group: np.ndarray, rows: np.ndarray, *sums: np.ndarray) -> np.ndarray:
    """For each group that has any: its rows, and these sums."""
    totals = np.array([np.bincount(group, own) for own in (rows, *sums)]).T
    return totals[totals[:, 0] > 0.5]


def _group(rows: float, predicted: float, seen: Estimate) -> dict[str, float]:
    observed = {"observed": seen.estimate, "low": seen.low, "high": seen.high}
    return {"rows": round(rows), "predicted": float(predicted)} | observed


def _quantiles(values: np.ndarray, rows: np.ndarray, shares: list[float]) -> np.ndarray:
    return values[np.searchsorted(rows.cumsum(), np.array(shares) * rows.sum())]
