"""Quantiles and the edges of histograms, from counts of the values below cuts."""

from collections.abc import Callable

import numpy as np

_CUTS, _STEPS, _MORE_SEARCHES = 100, 5, 5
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

    A value with few digits is found exactly, and any other to about a millionth of the spread.
    """
    place = (sizes[..., None] - 1) * shares
    ranks = np.stack([np.floor(place + 1e-9), np.ceil(place - 1e-9)], -1) + 1
    told = (ranks[..., 0] >= margin) & (sizes[..., None] + 1 - ranks[..., 1] >= margin)

    def is_below(cuts: np.ndarray) -> np.ndarray:
        """Whether each of a rank's cuts is at or below its value. Of the ends, nothing is asked."""
        asked = np.where(told[..., None, None], cuts, 0).reshape(*sizes.shape, -1)
        return count_below(asked).reshape(cuts.shape) < ranks[..., None]

    centre, reach = (np.nan_to_num(own)[..., None, None] + 0 * ranks for own in (mean, deviation))
    values, unit = _search(is_below, centre, _REACH * reach)
    for _ in range(_MORE_SEARCHES):  # an outlier can make the deviation dwarf all other values
        size = np.where(told[..., None], np.abs(values), 0).max((-2, -1), keepdims=True)
        is_coarse = told[..., None] & (unit > 1e-7 * size)
        if is_coarse.any():
            is_coarse &= is_below(np.nextafter(values, np.inf)[..., None])[..., 0]
        if not is_coarse.any():
            break
        values, unit = _search(is_below, values, 2 * unit)
    first, second = np.moveaxis(values, -1, 0)
    return np.where(told, first + (second - first) * (place + 1 - ranks[..., 0]), np.nan)


def _search(
    is_below: Callable[[np.ndarray], np.ndarray], centre: np.ndarray, reach: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each value, cut off after a decimal place, and that place. A step finds two more digits."""
    # Counted in units of the last step, the cuts must stay whole numbers in float64.
    span = np.maximum(2.1 * reach, np.maximum(np.abs(centre) * 1e-4, 1e-200))
    power = (np.ceil(np.log10(span)) - _STEPS * np.log10(_CUTS))[..., None]
    up, down = 10 ** np.maximum(power, 0), 10 ** np.maximum(-power, 0)
    low = np.round(centre[..., None] * down / up) - _CUTS**_STEPS / 2
    for step in float(_CUTS) ** np.arange(_STEPS)[::-1]:
        cuts = (low + step * np.arange(1, _CUTS)) * up / down
        low += step * is_below(cuts).sum(-1, keepdims=True)
    return (low * up / down)[..., 0], (up / down)[..., 0]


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
    spread = spread if spread > 0 else deviation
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
