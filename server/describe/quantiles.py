"""Quantiles and the edges of histograms, from counts of the values below cuts."""

from collections.abc import Callable

import numpy as np

_CUTS, _STEPS = 100, 5
_REACH = 11
"""By Cantelli's inequality, quantiles from 1% to 99% lie within ten deviations of the mean."""
EDGES = 40


def quantiles(
    count_below: Callable[[np.ndarray], np.ndarray],
    sizes: np.ndarray,
    mean: np.ndarray,
    deviation: np.ndarray,
    shares: np.ndarray,
    margin: int,
) -> np.ndarray:
    """Interpolated as in NumPy and R, along a new last axis. NaN within `margin` ranks of an end.

    Each step cuts the interval of each wanted rank into a hundred parts. The cuts are decimal, so a
    value with few digits is found exactly, and any other to a ten-millionth of the deviation.
    """
    place = (sizes[..., None] - 1) * shares
    ranks = np.stack([np.floor(place + 1e-9), np.ceil(place - 1e-9)], -1) + 1
    told = (ranks[..., 0] >= margin) & (sizes[..., None] + 1 - ranks[..., 1] >= margin)
    mean, reach = np.nan_to_num(mean), _REACH * np.nan_to_num(deviation)
    # Counted in units of the last step, the cuts must stay whole numbers in float64.
    span = np.maximum(2 * reach, np.maximum(np.abs(mean) * 1e-4, 1e-200))
    power = (np.ceil(np.log10(span)) - _STEPS * np.log10(_CUTS))[..., None, None]
    up, down = 10 ** np.maximum(power, 0), 10 ** np.maximum(-power, 0)
    low = np.round(mean[..., None, None] * down / up) - _CUTS**_STEPS / 2 + np.zeros_like(ranks)
    for step in float(_CUTS) ** np.arange(_STEPS)[::-1]:
        cuts = (low[..., None] + step * np.arange(1, _CUTS)) * up[..., None] / down[..., None]
        cuts[~told] = 0  # nothing is asked about the ends
        below = count_below(cuts.reshape(*sizes.shape, -1)).reshape(cuts.shape)
        low += step * (below < ranks[..., None]).sum(-1)
    first, second = np.moveaxis(low * up / down, -1, 0)
    return np.where(told, first + (second - first) * (place + 1 - ranks[..., 0]), np.nan)


def round_step(rough: float) -> float:
    """The least of 1, 2 and 5 times a power of ten that is no smaller."""
    power = int(np.floor(np.log10(rough)))
    steps = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return next(step for step in steps if step >= rough * (1 - 1e-6))


def multiples(counts: np.ndarray, step: float) -> np.ndarray:
    """So that three steps of 0.1 are the 0.3 that a file holds."""
    return np.array([float(f"{count * step:.14g}") for count in counts])


def first_edges(quartiles: np.ndarray, mean: float, deviation: float, total: float) -> np.ndarray:
    """Round numbers around the middle. They depend on no extreme value."""
    spread = quartiles[2] - quartiles[0]
    spread = spread if spread > 1e-6 * deviation else deviation
    if not spread > 0:
        return np.full(EDGES, -np.inf)
    step = round_step(spread / 4)
    if np.isclose([total, *quartiles], np.round([total, *quartiles]), 0, 1e-6).all():
        step = max(step, 1)  # whole numbers, it seems
    middle = mean if np.isnan(quartiles[1]) else quartiles[1]
    return multiples(np.round(middle / step) + np.arange(EDGES) - EDGES // 2, step)


def kept_edges(below: np.ndarray, size: float, least: int) -> np.ndarray:
    """Those that leave `least` values in both open-ended bins, and that many or none in others."""
    kept = np.flatnonzero(np.minimum(below, size - below) >= least)
    while len(kept):
        bins = np.diff(below[kept], prepend=0, append=size)
        if not len(small := np.flatnonzero((bins > 0) & (bins < least))):
            break
        # With its smaller neighbour, so that a peak keeps its own bin.
        kept = np.delete(kept, small[0] - (bins[small[0] - 1] < bins[small[0] + 1]))
    return kept
