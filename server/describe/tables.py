"""The cohort table as a reader sees it, and as records with every number."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from fedlab.protocol.findings import ResultTable

from .cohort import GROUP, QUARTILES, SITE, Cohort, Variable
from .differences import ABOUT, AT_LEAST, largest_difference

HIDDEN = "hidden"
Record = dict[str, Any]


def tables(cohort: Cohort, least: int) -> list[ResultTable]:
    records = [record for variable in cohort.variables for record in _records(cohort, variable)]
    cells = _cells(cohort)
    remarks = [*_legend(cells, least), *cohort.remarks]
    own = {cohort.names[at]: _own_cells(cohort, at) for at in cohort.of_kind(SITE)}
    found = [ResultTable("cohort", "The cohort", records, cells, remarks, main=True, for_site=own)]
    if bins := [one for v in cohort.variables if v.is_numeric for one in _bins(cohort, v)]:
        about = "A bin holds its lower edge. The first and the last are open-ended."
        found.append(ResultTable("histograms", "The counts of the histograms", bins, (), [about]))
    return found


def as_date(days: float) -> str:
    return str(np.datetime64(round(days), "D"))


def quartiles_of(cohort: Cohort, variable: Variable) -> np.ndarray:
    return variable.quantiles[:, np.isin(cohort.shares, QUARTILES)]


def _records(cohort: Cohort, variable: Variable) -> Iterator[Record]:
    """Each has the same keys, so that the file's columns do not depend on the data."""
    differences = {kind: largest_difference(cohort, variable, kind) for kind in (GROUP, SITE)}
    for at in cohort.shown(variable):
        rows, missing = cohort.rows[at], variable.counts[at, -1]
        difference, sign = differences.get(cohort.kinds[at], (math.nan, ""))
        for place, level in enumerate([""] if variable.is_numeric else variable.levels or [""]):
            count = variable.counts[at, place] if level else rows - missing
            record = _place(cohort, variable, at) | {"level": level, "rows": int(rows)}
            record |= {"count": _whole(count), "percent": 100 * count / rows}
            record |= {"missing": _whole(missing), "missing_percent": 100 * missing / rows}
            keys = ["mean", "sd", *(f"p{100 * share:g}" for share in cohort.shares)]
            numbers = [math.nan] * len(keys)
            if variable.is_numeric:
                numbers = [variable.mean[at], variable.sd[at], *variable.quantiles[at]]
            rough = variable.rough[at] if variable.is_numeric else variable.unsure[at, place]
            lacks = variable.is_numeric and count != 0 and np.isnan(numbers).any()
            notes = {
                HIDDEN: np.isnan([count, missing]).any() or lacks,
                "approximate": rough or variable.unsure[at, -1],
                "quantiles approximate": variable.is_numeric and cohort.coarse,
                "smd at least": sign == AT_LEAST and not math.isnan(difference),
                "smd approximate": sign == ABOUT and not math.isnan(difference),
            }
            note = "; ".join(text for text, applies in notes.items() if applies)
            yield record | dict(zip(keys, numbers, strict=True)) | {"smd": difference, "note": note}


def _bins(cohort: Cohort, variable: Variable) -> Iterator[Record]:
    for at in cohort.shown(variable):
        edges = pairwise([math.nan, *variable.edges, math.nan])
        for (low, high), count in zip(edges, variable.counts[at], strict=False):
            note = HIDDEN if math.isnan(count) else "approximate" * cohort.coarse
            found = {"from": low, "to": high, "count": _whole(count), "note": note}
            yield _place(cohort, variable, at) | found


def _place(cohort: Cohort, variable: Variable, at: int) -> Record:
    return {"variable": variable.name, "stratum": cohort.kinds[at], "name": cohort.names[at]}


def _whole(count: float) -> float:
    return count if math.isnan(count) else int(count)


def _cells(cohort: Cohort) -> list[list[str]]:
    compared = [kind for kind in (GROUP, SITE) if len(cohort.of_kind(kind)) > 1]

    def line(label: str, cells: dict[int, str], differences: dict[str, str]) -> list[str]:
        found = [label, cells[0]]
        for kind in compared:
            found += [
                *(cells.get(at, "") for at in cohort.of_kind(kind)),
                differences.get(kind, ""),
            ]
        return found

    every = range(len(cohort.kinds))
    titles = {kind: f"SMD, {kind}s" if len(compared) > 1 else "SMD" for kind in compared}
    lines = [
        line("", {at: cohort.heading(at) for at in every}, titles),
        line("n", {at: f"{cohort.rows[at]:,.0f}" for at in every}, {}),
    ]
    for variable in cohort.variables:
        differences = {kind: _difference(cohort, variable, kind) for kind in compared}
        for place, (label, cells) in enumerate(_lines(cohort, variable)):
            lines.append(line(label, cells, {} if place else differences))
    return lines


def _own_cells(cohort: Cohort, site: int) -> list[list[str]]:
    """One site's column. A lone site is shown as the whole cohort."""
    at = site if len(cohort.of_kind(SITE)) > 1 else 0
    lines = [["", cohort.names[site]], ["n", f"{cohort.rows[at]:,.0f}"]]
    for variable in cohort.variables:
        lines += [[label, cells[at]] for label, cells in _lines(cohort, variable)]
    return lines


def _lines(cohort: Cohort, variable: Variable) -> Iterator[tuple[str, dict[int, str]]]:
    name, shown = variable.name, cohort.shown(variable)
    if variable.is_numeric:
        texts = {at: _summaries(cohort, variable, at) for at in shown}
        spread = "SD in days" if variable.is_date else "SD"
        yield f"{name}, mean ({spread})", {at: own[0] for at, own in texts.items()}
        yield f"{name}, median [Q1, Q3]", {at: own[1] for at, own in texts.items()}
    for place, level in enumerate(variable.levels):
        yield f"{name} = {level}", {at: _count(cohort, variable, at, place) for at in shown}
    if (variable.counts[shown, -1] != 0).any():
        yield f"{name}, missing", {at: _count(cohort, variable, at, -1) for at in shown}


def _count(cohort: Cohort, variable: Variable, at: int, place: int) -> str:
    if math.isnan(count := variable.counts[at, place]):
        return HIDDEN
    mark = ABOUT if variable.unsure[at, place] else ""
    return f"{mark}{count:,.0f} ({count / cohort.rows[at]:.1%})"


def _summaries(cohort: Cohort, variable: Variable, at: int) -> tuple[str, str]:
    if variable.counts[at, -1] == cohort.rows[at]:
        return "–", "–"
    quartiles = quartiles_of(cohort, variable)
    spreads = np.append(variable.sd, quartiles[:, 2] - quartiles[:, 0])
    scale = np.median(spreads[spreads > 0]) if (spreads > 0).any() else abs(variable.mean[0])
    # Three digits of a typical spread.
    places = 0 if variable.is_date or not scale > 0 else max(2 - math.floor(math.log10(scale)), 0)

    def text(value: float, trimmed: bool) -> str:
        if places > 6 or abs(value) >= 1e13:
            return f"{value:.4g}"
        written = f"{value:z,.{places}f}"
        return written.rstrip("0").rstrip(".") if trimmed and places else written

    def position(value: float, trimmed: bool = True) -> str:
        return as_date(value) if variable.is_date else text(value, trimmed)

    mean, sd, rough = variable.mean[at], variable.sd[at], bool(variable.rough[at])
    low, median, high = quartiles[at]
    moments = ranks = HIDDEN
    if not math.isnan(mean):
        spread = "–" if math.isnan(sd) else text(sd, rough)
        moments = f"{ABOUT * rough}{position(mean, rough)} ({spread})"
    if not math.isnan(median):
        ends = HIDDEN if math.isnan(low + high) else f"{position(low)}, {position(high)}"
        ranks = f"{ABOUT * cohort.coarse}{position(median)} [{ends}]"
    return moments, ranks


def _difference(cohort: Cohort, variable: Variable, kind: str) -> str:
    difference, sign = largest_difference(cohort, variable, kind)
    if not math.isfinite(difference):
        return "" if math.isnan(difference) else "∞"
    return f"{sign}{math.floor(difference * 100) / 100 if sign == AT_LEAST else difference:.2f}"


def _legend(cells: list[list[str]], least: int) -> Iterator[str]:
    body = [cell for row in cells[1:] for cell in row[1:]]
    yield "A count is followed by its share of the column's n, which includes missing values."
    if len(cells[0]) > 2:
        bound = " Hidden figures could raise one with ≥." * any("≥" in cell for cell in body)
        yield f"SMD is the largest standardized difference between two groups or two sites.{bound}"
    if any(HIDDEN in cell for cell in body):
        below = f"fewer than {least} rows" if least > 1 else "too few rows"
        yield f"A hidden figure rests on {below}, or would give such a figure back."
    if any("≈" in cell for cell in body):
        yield "A figure with ≈ is rounded or changed a little, so as to give no small count back."
