"""The figures of a cohort. They draw only what the tables publish."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fedlab.data.wording import short
from fedlab.protocol.findings import ResultFigure

from .cohort import GROUP, OVERALL, SITE, Cohort, Variable
from .differences import ABOUT, AT_LEAST, largest_difference
from .tables import HIDDEN, as_date, quartiles_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS, MAX_LINES = 18, 60
_WIDTH, _COLOURED_LEVELS = 8.4, 7
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#333333"
_OF_KIND = {OVERALL: "#333333", GROUP: "#D55E00", SITE: "#0072B2"}
_WIDEST_DIFFERENCE = 3.0


def figures(cohort: Cohort) -> list[ResultFigure]:
    numbers = [v for v in cohort.variables if v.is_numeric and len(v.edges)]
    levels = [v for v in cohort.variables if v.levels]
    strata = max((len(cohort.shown(variable)) for variable in cohort.variables), default=1)
    found = []
    if numbers:
        about = "All rows. A hatched bar holds every value past its inner edge."
        found.append(_panels("distributions", "Distributions", numbers, _histogram, 1.9, about))
    if numbers and strata > 1:
        about = "A bar runs from Q1 to Q3. The line is the median, and the diamond the mean."
        draw = partial(_quartiles, cohort)
        found.append(_panels("quartiles", "Quartiles", numbers, draw, 0.7 + 0.2 * strata, about))
    if levels:
        about, draw = "In percent of each bar's rows.", partial(_shares, cohort)
        found.append(
            _panels("categories", "Categories", levels, draw, 0.9 + 0.22 * strata, about, 2)
        )
    if incomplete := [v for v in cohort.variables if (v.counts[cohort.shown(v), -1] != 0).any()]:
        draw_missing = partial(_missing, cohort)
        found.append(_lines("missing", "Missing values", incomplete, draw_missing, "In percent."))
    if strata > 1:
        about = "The largest between any two. Below the dashed line, 0.1, one is commonly ignored."
        title, draw_differences = "Standardized differences", partial(_differences, cohort)
        found.append(_lines("differences", title, cohort.variables, draw_differences, about))
    return found


def _panels(
    name: str,
    title: str,
    variables: list[Variable],
    panel: Callable[["Axes", Variable], None],
    height: float,
    about: str,
    across: int = 3,
) -> ResultFigure:
    drawn = variables[:MAX_PANELS]
    columns, rows = min(across, len(drawn)), math.ceil(len(drawn) / across)

    def draw(figure: "Figure") -> None:
        for place, variable in enumerate(drawn, 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(short(variable.name), loc="left", fontweight="bold", fontsize=9)
            panel(axes, variable)

    inches = max(_WIDTH * columns / across, 4), height * rows
    return ResultFigure(name, title, draw, inches, [about + _rest(variables, drawn)])


def _lines(
    name: str,
    title: str,
    variables: list[Variable],
    fill: Callable[["Axes", list[Variable]], None],
    about: str,
) -> ResultFigure:
    drawn = variables[:MAX_LINES]
    inches, remarks = (6.8, 1.3 + 0.25 * len(drawn)), [about + _rest(variables, drawn)]
    return ResultFigure(name, title, lambda figure: fill(figure.subplots(), drawn), inches, remarks)


def _rest(variables: list[Variable], drawn: list[Variable]) -> str:
    return f" The first {len(drawn)} of {len(variables)} columns." * (len(drawn) < len(variables))


def _histogram(axes: "Axes", variable: Variable) -> None:
    inner = variable.edges
    step = np.diff(inner).min() if len(inner) > 1 else np.fmax(variable.sd[0], 1e-12)
    edges = np.array([inner[0] - step, *inner, inner[-1] + step])
    widths, counts = np.diff(edges), variable.counts[0, :-1]
    heights = np.nan_to_num(counts) * step / widths
    bars = axes.bar(edges[:-1], heights, widths, align="edge", color=_OF_KIND[SITE], ec="white")
    for bar in (bars[0], bars[-1]):
        bar.set(hatch="////", alpha=0.6)
    for middle in (edges[:-1] + widths / 2)[np.isnan(counts)]:
        axes.text(middle, 0, f" {HIDDEN}", rotation=90, ha="center", va="bottom", fontsize=7)
    axes.set_ylabel(f"rows per {step:g}{' days' * variable.is_date}" if len(inner) > 1 else "rows")
    _value_axis(axes, variable, 6)


def _quartiles(cohort: Cohort, axes: "Axes", variable: Variable) -> None:
    shown, quartiles = cohort.shown(variable), quartiles_of(cohort, variable)
    for row, at in enumerate(shown):
        (low, median, high), colour = quartiles[at], _OF_KIND[cohort.kinds[at]]
        axes.fill_betweenx([row - 0.3, row + 0.3], low, high, color=colour, alpha=0.3, linewidth=0)
        axes.plot([median] * 2, [row - 0.3, row + 0.3], color=colour, solid_capstyle="butt", lw=2)
        axes.plot(variable.mean[at], row, "D", color=colour, markersize=3.5, mfc="white")
        if np.isnan([median, variable.mean[at]]).all():
            why = "no values" if variable.counts[at, -1] == cohort.rows[at] else HIDDEN
            style = {"color": "grey", "fontsize": 8, "va": "center"}
            axes.text(0.03, row, why, style, transform=axes.get_yaxis_transform())
    _strata_axis(axes, cohort, shown)
    _value_axis(axes, variable, 4)


def _shares(cohort: Cohort, axes: "Axes", variable: Variable) -> None:
    shown = cohort.shown(variable)
    shares = np.nan_to_num(100 * variable.counts / cohort.rows[:, None])[shown]
    ranked = np.argsort(-shares[0, :-1], kind="stable")
    most = _COLOURED_LEVELS + (len(ranked) == len(_COLOURS))
    parts: list[tuple[str, np.ndarray, dict[str, Any]]] = [
        (variable.levels[at], shares[:, at], {"color": colour})
        for at, colour in zip(sorted(ranked[:most]), _COLOURS, strict=False)
    ]
    parts += [
        (f"{len(ranked) - most} more", shares[:, ranked[most:]].sum(1), {"color": _COLOURS[-1]}),
        ("missing", shares[:, -1], {"color": "#cccccc"}),
        (HIDDEN, (100 - shares.sum(1)).round(9), {"fc": "white", "ec": "grey", "hatch": "////"}),
    ]
    left = np.zeros(len(shown))
    for label, widths, style in parts:
        if widths.any():
            # A legend leaves out labels that start with an underscore.
            axes.barh(range(len(shown)), widths, 0.75, left, label=f" {label[:18]}", lw=0, **style)
            left = left + widths
    axes.legend(
        loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7, handlelength=1
    )
    axes.set_xticks(ticks := range(0, 101, 25), [f"{tick}%" for tick in ticks])
    axes.set_xlim(0, 100)
    _strata_axis(axes, cohort, shown)


def _missing(cohort: Cohort, axes: "Axes", variables: list[Variable]) -> None:
    shown = max(map(cohort.shown, variables), key=len)
    shares = np.array([100 * v.counts[shown, -1] / cohort.rows[shown] for v in variables])
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        text = HIDDEN if np.isnan(share) else f"{share:.1f}" if share else "0"
        colour = "grey" if np.isnan(share) else "white" if share > 55 else "black"
        size = min(8, 90 / len(shown))
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=size)
    names = [short(cohort.heading(at)) for at in shown]
    axes.set_xticks(range(len(shown)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(variables)), [short(variable.name) for variable in variables])
    axes.set_title("Missing, in percent of each column's rows", loc="left", fontsize=9)
    axes.grid(False)


def _differences(cohort: Cohort, axes: "Axes", variables: list[Variable]) -> None:
    kinds = [kind for kind in (GROUP, SITE) if len(cohort.of_kind(kind)) > 1]
    variables = sorted(
        variables, key=lambda one: -np.nan_to_num(largest_difference(cohort, one, kinds[0])[0])
    )
    rows, has_bounds, has_rough = np.arange(len(variables)), False, False
    for kind in kinds:
        found = [largest_difference(cohort, variable, kind) for variable in variables]
        values = np.array([value for value, _ in found])
        at_least = np.array([sign == AT_LEAST for _, sign in found]) | (values > _WIDEST_DIFFERENCE)
        rough = np.array([sign == ABOUT for _, sign in found]) & ~at_least & ~np.isnan(values)
        exact = ~(at_least | rough)
        has_bounds, has_rough = has_bounds or at_least.any(), has_rough or rough.any()
        values, colour = np.minimum(values, _WIDEST_DIFFERENCE), _OF_KIND[kind]
        label = f"between groups of {short(cohort.by or '')}" if kind == GROUP else "between sites"
        axes.plot(values[exact], rows[exact], "o", color=colour, label=label, clip_on=False)
        axes.plot(values[rough], rows[rough], "o", color=colour, mfc="none", clip_on=False)
        axes.plot(values[at_least], rows[at_least], ">", color=colour)
    if has_bounds:
        axes.plot([], [], ">", color="grey", label="at least")
    if has_rough:
        axes.plot([], [], "o", color="grey", mfc="none", label="approximate")
    axes.axvline(0.1, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks(rows, [short(variable.name) for variable in variables])
    axes.set(xlabel="standardized difference", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _strata_axis(axes: "Axes", cohort: Cohort, shown: list[int]) -> None:
    axes.set_yticks(range(len(shown)), [cohort.heading(at)[:22] for at in shown], fontsize=8)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.set_axisbelow(True)


def _value_axis(axes: "Axes", variable: Variable, ticks: int) -> None:
    is_long = variable.is_date or np.abs(axes.get_xlim()).max() >= 1e4
    axes.locator_params("x", nbins=ticks // 2 if is_long else ticks, steps=[1, 2, 5, 10])
    axes.set_axisbelow(True)
    if variable.is_date:
        axes.xaxis.set_major_formatter(lambda days, _: as_date(days))
