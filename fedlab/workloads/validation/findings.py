"""From sums over held-out rows to the table of estimates, and what a reader must know of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from fedlab.core import Schema
from fedlab.core.counts import score_histograms
from fedlab.protocol.findings import Finding, ResultTable

from .calibration import Calibration, of_all_labels, of_numbers, of_risks
from .estimates import Estimate, auroc, proportion
from .figure import calibration_findings

Sums = Mapping[str, np.ndarray]
"""A task's tables under their names, and the entries below."""
ROWS, SITES = "scored:rows", "scored:sites"
POOLING = "scored:pooling"
"""The sites that have a threshold."""
MEAN, WITHHELD = "mean:", "withheld:"
"""Before a metric, its sum over the rows. Before a table, the sites that sent zeros for it."""

NAME, ALL = "validation", "all sites"
MAX_LISTED_SITES, MAX_LISTED_LABELS = 50, 10
HEADINGS = {
    "auroc": "AUROC",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "rmse": "RMSE",
    "calibration_slope": "calibration slope",
    "calibration_intercept": "calibration intercept",
}


@dataclass
class Measured:
    metric: str
    found: Estimate
    rows: int
    sites: int
    label: str = ""
    """The class or label that it concerns, or none for all of them."""
    events: int | None = None

    def record(self, site: str) -> dict[str, Any]:
        counts = {"rows": self.rows, "events": self.events, "sites": self.sites}
        named = {"site": site, "metric": self.metric, "label": self.label}
        return named | asdict(self.found) | counts


def findings(
    schema: Schema, labels: list[str], total: Sums, by_site: Mapping[str, Sums], figure: bool
) -> list[Finding]:
    overall, calibration = measure(schema, labels, total)
    if not overall:
        return []
    scored = {name: own for name, own in by_site.items() if own[ROWS]}
    whole = next(iter(scored)) if len(scored) == 1 else ALL
    records = [one.record(whole) for one in overall]
    shown = [one for one in overall if not one.label or len(labels) == 1]
    cells = [["measure", "estimate", "95% interval", "rows", "sites"]]
    for one in shown:
        sites = f"{one.sites:,}" + f" of {total[SITES]:,.0f}" * (one.sites < int(total[SITES]))
        cells.append([HEADINGS[one.metric], *shown_apart(one.found), f"{one.rows:,}", sites])
    remarks = _remarks(labels, total, scored, shown)
    title = f"Validation at {whole}" if whole != ALL else "Validation on the test rows"
    alone = {whole: cells} if len(scored) == 1 else {}
    made: list[Finding] = [ResultTable(NAME, title, records, cells, remarks, True, for_site=alone)]
    if 1 < len(scored) <= MAX_LISTED_SITES:
        each = [
            one.record(name)
            for name, own in scored.items()
            for one in measure(schema, labels, own, drawn=False)[0]
            if not one.label or len(labels) == 1
        ]
        header, *lines = listed = site_cells(each)
        apart = {line[0]: [header, line] for line in lines}
        title = "Validation by site"
        made.append(ResultTable(f"{NAME}-by-site", title, each, listed, for_site=apart))
    return made + calibration_findings(calibration, schema, labels, figure)


def measure(
    schema: Schema, labels: list[str], sums: Sums, drawn: bool = True
) -> tuple[list[Measured], Calibration]:
    """Each estimate rests on the sites that sent its table."""
    rows, found, calibration = round(float(sums[ROWS])), list[Measured](), Calibration()
    if _sites(sums, "scores") and _are_counts(sums["scores"], (len(labels), 2)):
        found, calibration = _of_labels(labels, sums, drawn)
    elif _sites(sums, "prediction_sums") and _are_counts(sums["predictions"], ()):
        found, calibration = _of_numbers(schema, sums)
    if rows and 0 <= sums.get(MEAN + "accuracy", -1) <= rows:  # not one in percent
        accuracy = proportion(float(sums[MEAN + "accuracy"]), rows)
        found.append(Measured("accuracy", accuracy, rows, round(float(sums[SITES]))))
    found.sort(key=lambda one: (len(labels) > 1 and bool(one.label), [*HEADINGS].index(one.metric)))
    return found, calibration


def _of_labels(labels: list[str], sums: Sums, drawn: bool) -> tuple[list[Measured], Calibration]:
    tables = {name: torch.as_tensor(sums[name]) for name in ("scores", "spread") if name in sums}
    histograms, events = score_histograms(tables), sums["scores"][:, 1].sum(1).round()
    rows, sites = round(float(sums["scores"][0].sum())), _sites(sums, "scores")
    if len(labels) > 1:
        calibration = of_all_labels(histograms, drawn)
        overall = {"auroc": auroc(histograms), "calibration_slope": calibration.slope}
        found = _measured(overall, rows, sites)
        if drawn and len(labels) <= MAX_LISTED_LABELS:
            for label, own, count in zip(labels, histograms, events, strict=True):
                named = {"auroc": auroc(own[None])} | _calibrated(of_risks(own, drawn=False))
                found += _measured(named, rows, sites, label, int(count))
        return found, calibration
    calibration = of_risks(histograms[0], drawn)
    named = {"auroc": auroc(histograms)} | _calibrated(calibration)
    if _sites(sums, "outcomes") == sites:
        hits, alarms, misses = sums["outcomes"][:, 0].tolist()
        others = rows - hits - misses
        named["sensitivity"] = proportion(hits, hits + misses)
        named["specificity"] = proportion(others - alarms, others)
    return _measured(named, rows, sites, labels[0], int(events[0])), calibration


def _of_numbers(schema: Schema, sums: Sums) -> tuple[list[Measured], Calibration]:
    scaling = [*schema.target_mean, *schema.target_scale] if schema.target_scale else [0, 1]
    calibration = of_numbers(sums, *scaling)
    rows, sites = round(float(sums["predictions"].sum())), _sites(sums, "predictions")
    named = _calibrated(calibration)
    if _sites(sums, "squared_error") == sites:
        named["rmse"] = Estimate(math.sqrt(sums["squared_error"] / rows))
    return _measured(named, rows, sites), calibration


def _calibrated(found: Calibration) -> dict[str, Estimate]:
    return {"calibration_slope": found.slope, "calibration_intercept": found.intercept}


def _measured(named: Mapping[str, Estimate], *about: Any) -> list[Measured]:
    return [Measured(metric, estimate, *about) for metric, estimate in named.items()]


def _sites(sums: Sums, table: str) -> int:
    """How many sent this table."""
    return round(float(sums[SITES] - sums.get(WITHHELD + table, 0))) if table in sums else 0


def _are_counts(table: np.ndarray, histograms: tuple[int, ...]) -> bool:
    """A user's task may have another table of that name, and a site may send anything."""
    return table.shape[:-1] == histograms and bool((table >= 0).all())


def shown_apart(found: Estimate) -> tuple[str, str]:
    """The estimate and its interval, for a reader."""
    if math.isnan(found.estimate):
        return "undefined", ""
    style = "z.3f" if abs(found.estimate) < 100 else "z,.0f"
    interval = "" if math.isnan(found.low) else f"{found.low:{style}} to {found.high:{style}}"
    return f"{found.estimate:{style}}", interval


def site_cells(records: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A line for each site, and a column for each of the leading metrics."""
    present = {record["metric"] for record in records} - {"sensitivity", "specificity"}
    metrics = [name for name in HEADINGS if name in present]
    counts_events = any(record["events"] is not None for record in records)
    headings = (HEADINGS[name].removeprefix("calibration ") for name in metrics)
    cells = [["site", "rows", *["events"] * counts_events, *headings]]
    for site in dict.fromkeys(record["site"] for record in records):
        own = {record["metric"]: record for record in records if record["site"] == site}
        line = [site, f"{max(record['rows'] for record in own.values()):,}"]
        if counts_events:
            events = own.get("auroc", {}).get("events")
            line.append("" if events is None else f"{events:,}")
        cells.append(line + [_cell(own[name]) if name in own else "" for name in metrics])
    return cells


def _cell(record: Mapping[str, Any]) -> str:
    value, interval = shown_apart(Estimate(*(record[key] for key in asdict(Estimate()))))
    return f"{value} ({interval})" if interval else value


def _remarks(
    labels: list[str], total: Sums, by_site: Mapping[str, Sums], shown: list[Measured]
) -> list[str]:
    remarks, ranked = [], next((one for one in shown if one.metric == "auroc"), None)
    if ranked and ranked.events is not None:
        remarks.append(f"The event is '{labels[0]}': {ranked.events:,} of {ranked.rows:,} rows.")
    elif ranked:
        remarks.append("Each class counts against the rest, and AUROC is their mean.")
        if len(labels) <= MAX_LISTED_LABELS:
            remarks[-1] += f" {NAME}.csv has each one's AUROC, slope and intercept."
    if total.get(POOLING) and MEAN + "accuracy" in total:
        remarks.append("A site with a min_count pools neighbouring scores.")
    if len(labels) == 1 and _sites(total, "outcomes") < _sites(total, "scores"):
        remarks.append("Sensitivity and specificity are left out: a site has a small cell.")
    if count := round(float(total.get(WITHHELD + "scores", 0))):
        names = ", ".join(name for name, own in by_site.items() if own[WITHHELD + "scores"])
        remarks.append(
            f"AUROC and calibration lack {names or f'{count} of the sites'}, where too few "
            "held-out people have one of the outcomes."
        )
    return remarks
