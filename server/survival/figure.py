"""Kaplan-Meier curves above their table of numbers at risk."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fedlab.data.wording import short
from fedlab.workloads.survival.curves import Curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
"""Okabe and Ito's, which colour-blind readers can tell apart."""
_DASHES = "-", "--", ":"
_CURVE_INCHES, _ROW_INCHES = 3.2, 0.2
_MOST_BANDS = 4
_MOST_TICKS = 300


def inches(groups: int) -> tuple[float, float]:
    return 6.8, _CURVE_INCHES + 1 + _ROW_INCHES * groups


def draw_curves(
    curves: Mapping[str, Curve], time: str, by: str, caption: str, figure: "Figure"
) -> None:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    axes, table = figure.subplots(2, height_ratios=[_CURVE_INCHES, _ROW_INCHES * len(curves)])
    last = max(curve.time[-1] for curve in curves.values()) or 1
    ticks = np.array(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, last))
    ticks, lines = ticks[(ticks >= 0) & (ticks <= last)], []
    for row, curve in enumerate(curves.values()):
        dashes, place = divmod(row, len(_COLOURS))
        colour, times = _COLOURS[place], np.r_[0, curve.time]
        lines += axes.step(times, np.r_[1, curve.survival], _DASHES[dashes], where="post", c=colour)
        low, high = np.r_[1, curve.low], np.r_[1, curve.high]
        faint = 0.15 if len(curves) <= _MOST_BANDS else 0.06
        axes.fill_between(times, low, high, step="post", color=colour, alpha=faint, linewidth=0)
        if (marked := curve.censored > 0).sum() <= _MOST_TICKS:
            axes.plot(curve.time[marked], curve.survival[marked], "|", color=colour, markersize=5)
        for tick, count in zip(ticks, curve.at_risk_at(ticks), strict=True):
            table.text(tick, row, f"{count:,.0f}", ha="center", va="center")

    limits = -0.04 * last, 1.03 * last
    axes.set(xlim=limits, xticks=ticks, ylim=(0, 1.02), xlabel=short(time))
    axes.set_ylabel("Survival (free of the event)")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [short(group) for group in curves]
    if by:  # a legend leaves out labels that start with an underscore
        spaced = [f" {label}" for label in labels]
        axes.legend(lines, spaced, title=short(by), frameon=False, ncols=1 + len(lines) // 8)
    axes.set_title(caption, loc="right", fontsize=9)
    table.set(xlim=limits, xticks=[], ylim=(len(curves) - 0.5, -0.5), frame_on=False)
    table.set_yticks(range(len(curves)), labels)
    for label, line in zip(table.get_yticklabels(), lines, strict=True):
        label.set_color(line.get_color())
    table.tick_params(length=0)
    table.grid(False)
    table.set_title("Number at risk", loc="left", fontsize=9, fontweight="bold")
