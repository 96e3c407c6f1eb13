"""The sites' own estimates, their random-effects summary, and the forest plot of both."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fedlab.data.wording import short
from fedlab.protocol.findings import Finding, ResultFigure, ResultTable
from fedlab.workloads.validation.meta_analysis import random_effects

from .coefficients import Coefficients, estimate_record, interval_of
from .intervals import ROW_INCHES, Interval, draw_intervals, shown_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 12
MAX_LINES = 160
"""Of all panels together."""
_TITLE_WIDTH = 50


def site_findings(
    pooled: Coefficients, by_site: Mapping[str, Mapping[str, Tensor]], columns: np.ndarray
) -> list[Finding]:
    """From each site's `rows` and `estimates`: a row of them, and one of errors with 0 for none."""
    ratio, sites = pooled.ratio, [*by_site]
    rows = {name: int(own["rows"]) for name, own in by_site.items()}
    found = np.array([own["estimates"].numpy() for own in by_site.values()])
    records, summaries, panels = [], [], {}
    for at in columns:
        term, (estimates, errors) = pooled.terms[at], found[:, :, at].T
        told = errors > 0
        lines = {name: Interval(f"{short(name)} (n = {rows[name]:,})") for name in sites}
        summary = random_effects(estimates[told], errors[told]) if told.sum() > 1 else None
        weights = summary.weights if summary else np.ones(told.sum())
        for site, weight in zip(np.flatnonzero(told), weights.tolist(), strict=True):
            name, record = sites[site], estimate_record(estimates[site], errors[site], ratio)
            own = {"term": term, "site": name, "rows": rows[name]}
            records.append(own | record | {"weight": weight})
            lines[name] = Interval(lines[name].label, *interval_of(record, ratio), weight)
        if summary is None:
            continue
        record = estimate_record(summary.estimate, summary.std_error, ratio)
        spread = {"tau_squared": summary.tau_squared, "i_squared": summary.i_squared}
        summaries.append({"term": term, "sites": int(told.sum()), **record, **spread})
        panels[f"{pooled.labels[at]}   (I² = {summary.i_squared:.0%})"] = [
            *lines.values(),
            Interval("Random effects", *interval_of(record, ratio), shape="diamond"),
            Interval("Pooled rows", *interval_of(pooled.record(at), ratio), shape="open diamond"),
        ]
    findings: list[Finding] = []
    if summaries:
        findings += [_summary_table(summaries, pooled), *_figure(panels, pooled)]
    if records:
        findings.append(ResultTable("site_estimates", "Each site's own estimates", records))
    return findings


def _summary_table(records: list[dict[str, Any]], pooled: Coefficients) -> ResultTable:
    cells = [["term", "sites", f"{pooled.measure} (95% CI)", "I²", "τ²"]]
    labels = dict(zip(pooled.terms, pooled.labels, strict=True))
    for own in records:
        interval = shown_interval(*interval_of(own, pooled.ratio))
        spread = f"{own['i_squared']:.0%}", f"{own['tau_squared']:.3g}"
        cells.append([labels[own["term"]], str(own["sites"]), interval, *spread])
    remark = (
        "Each site fitted the model to its own rows, without a penalty. DerSimonian and Laird's "
        "method joins their estimates. I² is the share of their spread that chance does not "
        "explain, and is itself uncertain with few sites."
    )
    return ResultTable(
        "random_effects", "Random-effects summary of the sites", records, cells, [remark]
    )


def _figure(panels: Mapping[str, list[Interval]], pooled: Coefficients) -> list[ResultFigure]:
    lines = len(next(iter(panels.values())))
    if not (titles := [*panels][: min(MAX_PANELS, MAX_LINES // lines)]):
        return []
    across = min(len(titles), 2)
    down = -(-len(titles) // across)

    def draw(figure: "Figure") -> None:
        figure.set_layout_engine("constrained", wspace=0.06, h_pad=0.1)
        for place, title in enumerate(titles, 1):
            axes = figure.add_subplot(down, across, place)
            draw_intervals(axes, panels[title], pooled.measure, bool(pooled.ratio), alike=True)
            # Matplotlib's own wrapping would read text between dollar signs as a formula.
            axes.set_title(textwrap.fill(title, _TITLE_WIDTH), fontweight="bold", fontsize=9)

    remarks = [
        "A square is a site's own estimate, and its size the site's weight. A site has no "
        "estimate if its rows are too few, if the term does not vary or separates the outcomes "
        "there, or if the estimate would tell of too few people. The summary then lacks that "
        "site; the pooled rows do not."
    ]
    remarks += [f"These are the first {len(titles)} terms."] * (len(titles) < len(panels))
    inches = 5.4 * across, down * (1 + ROW_INCHES * lines)
    return [ResultFigure("forest", "Forest plot of the sites", draw, inches, remarks)]
