"""Estimates with their intervals, as coefficients.csv, a table to read, and a figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import t

from fedlab.protocol.findings import Finding, ResultFigure, ResultTable

from .intervals import ROW_INCHES, Interval, draw_intervals, shown_interval, shown_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DRAWN = 40


@dataclass(frozen=True)
class Coefficients:
    terms: Sequence[str]
    labels: Sequence[str]
    estimates: np.ndarray
    std_errors: np.ndarray
    ratio: str | None
    """The name of exp(estimate), if it has one."""
    freedom: float = np.inf
    """That of Student's t. Without end, it is the normal distribution."""

    @property
    def measure(self) -> str:
        return (self.ratio or "coefficient").replace("_", " ")

    def record(self, at: int) -> dict[str, Any]:
        return estimate_record(self.estimates[at], self.std_errors[at], self.ratio, self.freedom)

    def findings(self, remarks: Sequence[str], skip: int) -> list[Finding]:
        """The figure leaves out the first `skip` terms."""
        records = [{"term": term, **self.record(at)} for at, term in enumerate(self.terms)]
        heading = f"{(self.ratio and self.measure) or 'estimate'} (95% CI)"
        cells = [["term", heading, *["estimate"] * bool(self.ratio), "std. error", "p"]]
        for at, own in enumerate(records):
            is_ratio = not self.ratio or at >= skip  # exp(intercept) compares nothing
            cells.append(
                [
                    self.labels[at],
                    shown_interval(*interval_of(own, self.ratio)) if is_ratio else "",
                    *[shown_number(own["estimate"], 4)] * bool(self.ratio),
                    shown_number(own["std_error"], 4),
                    shown_p(own["p_value"]),
                ]
            )
        table = ResultTable(
            "coefficients", "Coefficients", records, cells, remarks, main=True, for_all_sites=True
        )
        shown = range(skip, min(len(records), skip + MAX_DRAWN))
        drawn = [Interval(self.labels[at], *interval_of(records[at], self.ratio)) for at in shown]
        if not drawn:
            return [table]

        def draw(figure: "Figure") -> None:
            draw_intervals(figure.subplots(), drawn, self.measure, bool(self.ratio))

        about = ["Each term is adjusted for the others. That of a number is for one unit more."]
        about += [f"These are the first {MAX_DRAWN} terms."] * (len(records) - skip > MAX_DRAWN)
        title, inches = f"{self.measure.capitalize()}s", (6.8, 0.8 + ROW_INCHES * len(drawn))
        return [table, ResultFigure("coefficients", title, draw, inches, about)]


def estimate_record(
    estimate: float, std_error: float, ratio: str | None, freedom: float = np.inf
) -> dict[str, Any]:
    reach = t.ppf(0.975, freedom) * std_error
    record = {"estimate": estimate, "std_error": std_error}
    record |= {"ci_low": estimate - reach, "ci_high": estimate + reach}
    with np.errstate(all="ignore"):
        record["p_value"] = 2 * t.sf(np.abs(np.divide(estimate, std_error)), freedom)
        if ratio:
            names = ratio, f"{ratio}_low", f"{ratio}_high"
            record |= zip(names, np.exp(interval_of(record, None)), strict=True)
    return {name: float(value) for name, value in record.items()}


def interval_of(record: dict[str, Any], ratio: str | None) -> tuple[float, float, float]:
    """On the scale on which a reader wants it."""
    if ratio:
        return record[ratio], record[f"{ratio}_low"], record[f"{ratio}_high"]
    return record["estimate"], record["ci_low"], record["ci_high"]


def shown_p(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
