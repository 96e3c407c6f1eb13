"""The calibration plot: on the report's page alone, or also as a figure for a paper."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedlab.core import Line, Plot, Schema
from fedlab.protocol.findings import Finding, ResultFigure
from fedlab.protocol.tables import write_tables

from .calibration import Calibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

NAME = "calibration"
BLUE = "#0072b2"


@dataclass
class CalibrationPlot:
    """Becomes calibration.csv with the groups, and with `figure` also a PNG and a PDF."""

    title: str
    remarks: list[str]
    found: Calibration
    axes: tuple[str, str]
    ends: tuple[float, float]
    figure: bool

    def write(self, folder: Path) -> dict[str, Any]:
        files = write_tables(folder / NAME, self.found.groups, ())
        if not self.figure:
            return {"files": files, "plot": asdict(self._for_the_page())}
        drawn = ResultFigure(NAME, self.title, partial(_draw, self), (4.2, 4.2)).write(folder)
        return drawn | {"files": files + drawn["files"]}

    def _for_the_page(self) -> Plot:
        # A point between two missing ones is drawn as a dot.
        x = [group["predicted"] for group in self.found.groups for _ in range(2)]
        y: list[Any] = [own for group in self.found.groups for own in (group["observed"], None)]
        lines = [Line("groups", x, y), Line("perfect", self.ends, self.ends)]
        lines += [Line("fitted", *self.found.curve)] if self.found.curve else []
        return Plot(self.axes[1], self.axes[0], lines)


def calibration_findings(
    found: Calibration, schema: Schema, labels: list[str], figure: bool
) -> list[Finding]:
    if not found.groups:
        return []
    remarks = ["Each dot is a group of rows with similar predictions. Intervals cover 95%."]
    if schema.task == "regression":
        axes = f"Predicted {labels[0]}", f"Observed {labels[0]}"
        values = [*(own[end] for own in found.groups for end in ("low", "high")), *found.curve[0]]
        return [CalibrationPlot("Calibration", remarks, found, axes, _range(values), figure)]
    of = f" of '{labels[0]}'" if len(labels) == 1 else ""
    if len(labels) > 1:
        remarks.append("Every row counts once for each class, so the intervals are approximate.")
    axes = f"Predicted probability{of}", f"Observed share{of}"
    return [CalibrationPlot("Calibration", remarks, found, axes, (0, 1), figure)]


def _range(values: list[float]) -> tuple[float, float]:
    return min(values), max(values)


def _draw(plot: CalibrationPlot, figure: "Figure") -> None:
    axes, found = figure.subplots(), plot.found
    axes.plot(plot.ends, plot.ends, "--", color="0.5", linewidth=1, label="perfect")
    if found.curve:
        x, y, low, high = found.curve
        axes.fill_between(x, low, high, color=BLUE, alpha=0.15, linewidth=0)
        axes.plot(x, y, color=BLUE, label="fitted")
    draw_groups(axes, found.groups)
    lines = []
    for name, one in (("Slope", found.slope), ("Intercept", found.intercept)):
        interval = "" if math.isnan(one.low) else f" ({one.low:z.2f} to {one.high:z.2f})"
        lines += [] if math.isnan(one.estimate) else [f"{name} {one.estimate:z.2f}{interval}"]
    axes.set_title("   ".join(lines), fontsize="small")
    axes.set(xlabel=plot.axes[0], ylabel=plot.axes[1], aspect="equal")
    axes.legend(loc="best", frameon=False)


def draw_groups(axes: "Axes", groups: list[dict[str, float]]) -> None:
    x, y, low, high = (
        [own[key] for own in groups] for key in ("predicted", "observed", "low", "high")
    )
    axes.vlines(x, low, high, color="0.15", linewidth=0.8)
    axes.plot(x, y, "o", color="0.15", markersize=4, label="groups of rows")
