"""Draws and writes estimates with their intervals, as in a forest plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedlab.data.wording import short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROW_INCHES = 0.22
_INK, _SUMMARY = "#1f3a5f", "#b5482a"
_WIDEST = math.log(200)
"""An axis of ratios goes this far past its estimates at most. Longer lines end in an arrow."""


@dataclass(frozen=True)
class Interval:
    label: str
    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    weight: float = 0.25
    """The marker's area, from 0 to 1."""
    shape: Literal["square", "diamond", "open diamond"] = "square"


def draw_intervals(
    axes: "Axes", rows: Sequence[Interval], measure: str, is_ratio: bool, alike: bool = False
) -> None:
    """Labels stand on the left and numbers on the right. Ratios have a logarithmic axis.

    Rows that are `alike` have one unit, and so get the same number of decimals.
    """
    with np.errstate(divide="ignore"):
        places = np.array([[row.estimate, row.low, row.high] for row in rows])
        places = np.log(places).clip(-700, 700) if is_ratio else places
    left, right = min(np.nanmin(places), 0), max(np.nanmax(places), 0)
    if is_ratio:
        left = max(left, min(np.nanmin(places[:, 0]), 0) - _WIDEST)
        right = min(right, max(np.nanmax(places[:, 0]), 0) + _WIDEST)
    for y, (row, (middle, low, high)) in enumerate(zip(rows, places, strict=True)):
        if row.shape == "square":
            axes.plot([max(low, left), min(high, right)], [y, y], color=_INK, linewidth=1)
            axes.plot(middle, y, "s", color=_INK, markersize=2.5 + 5 * row.weight**0.5)
            for end, is_cut, arrow in ((left, low < left, "<"), (right, high > right, ">")):
                if is_cut:
                    axes.plot(end, y, arrow, color=_INK, markersize=4)
        else:
            face = _SUMMARY if row.shape == "diamond" else "white"
            corners = [low, middle, high, middle], [y, y - 0.3, y, y + 0.3]
            axes.fill(*corners, facecolor=face, edgecolor=_SUMMARY, zorder=3)
    margin = (right - left) / 20 or 1
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.set(xlim=(left - margin, right + margin), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(f"{measure.capitalize()} (95% CI{', log scale' * is_ratio})")
    if is_ratio:
        ticks = _ratio_ticks(left - margin, right + margin)
        axes.set_xticks(np.log(ticks), [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), [short(row.label) for row in rows])
    axes.grid(False, axis="y")
    numbers = axes.secondary_yaxis("right")
    least = _decimals(rows[-1].low, rows[-1].high) if alike else None
    texts = [shown_interval(row.estimate, row.low, row.high, least) for row in rows]
    numbers.set_yticks(range(len(rows)), texts)
    for own, side in ((axes, "left"), (numbers, "right")):
        own.tick_params(axis="y", length=0)
        own.spines[side].set_visible(False)


def shown_interval(estimate: float, low: float, high: float, decimals: int | None = None) -> str:
    if math.isnan(estimate):
        return "no estimate"
    decimals = decimals or _decimals(low, high)
    first, *ends = (shown_number(value, decimals) for value in (estimate, low, high))
    return f"{first} ({' to '.join(ends)})"


def _decimals(low: float, high: float) -> int:
    """As many as tell the ends apart, and two at least."""
    width = high - low
    return 1 - math.floor(math.log10(width)) if 0 < width < 0.1 else 2


def shown_number(value: float, decimals: int) -> str:
    is_plain = 10.0**-decimals <= abs(value) < 1e9 and decimals < 10
    return f"{value:.{decimals}f}" if is_plain else f"{value:.2g}"


def _ratio_ticks(left: float, right: float) -> np.ndarray:
    """Round numbers between these logarithms."""
    from matplotlib.ticker import MaxNLocator

    if right - left < math.log(6):
        ticks = np.array(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(*np.exp([left, right])))
    else:
        decades = (right - left) / math.log(10)
        digits = [1, 2, 5] if decades < 2 else [1, 3] if decades < 3 else [1]
        stride = math.ceil(decades / 6)
        powers = np.arange(-300 // stride, 300 // stride) * stride
        ticks = np.outer(10.0**powers, digits).ravel()
    return ticks[(ticks >= math.exp(max(left, -700))) & (ticks <= math.exp(min(right, 700)))]
