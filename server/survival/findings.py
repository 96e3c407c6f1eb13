"""The tables of the Kaplan-Meier curves and of the log-rank test."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedlab.core import Metrics
from fedlab.data.wording import counted
from fedlab.protocol.findings import Finding, ResultFigure, ResultTable
from fedlab.workloads.survival.curves import Curve, kaplan_meier, log_rank, log_rank_sums
from fedlab.workloads.survival.experiment import SurvivalExperiment

from ..glm.coefficients import shown_p
from ..glm.regression import rows_used
from .figure import draw_curves, inches

_TESTS = {"log_rank": "pooled rows", "stratified_log_rank": "stratified by site"}


def curve_findings(
    total: Mapping[str, np.ndarray], groups: Sequence[str], experiment: SurvivalExperiment
) -> tuple[list[Finding], Metrics]:
    settings, (events, censored) = experiment.survival, total["counts"]
    curves = {
        group: kaplan_meier(total["times"], events[at], censored[at])
        for at, group in enumerate(groups or ["all"])
    }
    if total["batched"]:
        curves = {group: curve.open_ended() for group, curve in curves.items()}
    rows, left_out = int(total["counts"].sum()), int(total["left_out"])
    metrics: Metrics = {"rows": rows, "rows_left_out": left_out, "events": int(events.sum())}
    tests = {"log_rank": log_rank(*log_rank_sums(events, censored))}
    if experiment.population > 1:
        tests["stratified_log_rank"] = log_rank(total["excess"], total["covariance"])
    passed = {name: test for name, test in tests.items() if test}
    for name, (statistic, _, p) in passed.items():
        metrics |= {f"{name}_chi2": statistic, f"{name}_p": p}

    grid_remarks = []
    if sites := int(total["batched"]):
        grid_remarks.append(
            f"To keep their thresholds, {counted(sites, 'site')} moved each event or censoring "
            "to the mean time of a small batch. The curves, medians, numbers at risk and the "
            "pooled log-rank test are therefore approximate."
        )
    elif total["rounded"]:
        grid_remarks.append("Times are rounded up to a grid.")
    if grid_remarks and "stratified_log_rank" in passed:
        grid_remarks[0] += " The stratified test is exact."
    remarks = [rows_used(rows, total), *grid_remarks]
    # Of approximate and exact, the figure names the exact test.
    named = "stratified_log_rank" if sites and len(passed) > 1 else "log_rank"
    caption = _caption(named, passed[named][2]) if named in passed else ""
    if sites:  # the figure may travel without its remarks
        caption = ". ".join(filter(None, ["Times in batches, so approximate", caption]))
    draw = partial(draw_curves, curves, settings.time, settings.by or "", caption)
    about = ["Bands are 95% intervals at each time. A tick marks censoring.", *grid_remarks]
    findings: list[Finding] = [
        ResultFigure("kaplan_meier", "Kaplan-Meier curves", draw, inches(len(curves)), about),
        _summary(curves, settings.by or "group", remarks),
    ]
    if passed:
        findings.append(_test_table(passed, settings.by or "", grid_remarks))
    findings.append(ResultTable("kaplan_meier", "The curves as numbers", _curve_records(curves)))
    return findings, metrics


def _caption(test: str, p: float) -> str:
    relation = "< 0.001" if p < 0.001 else f"= {shown_p(p)}"
    return f"{test.replace('_rank', '-rank').replace('_', ' ').capitalize()} p {relation}"


def _summary(curves: Mapping[str, Curve], heading: str, remarks: list[str]) -> ResultTable:
    records, cells = [], [[heading, "rows", "events", "median time (95% CI)"]]
    for group, curve in curves.items():
        rows, events = int(curve.at_risk[0]), int(curve.events.sum())
        median = [None if math.isnan(time) else time for time in curve.median()]
        ends = dict(zip(("median", "median_low", "median_high"), median, strict=True))
        records.append({"group": group, "rows": rows, "events": events, **ends})
        middle, low, high = ("not reached" if time is None else f"{time:.5g}" for time in median)
        interval = "" if median[1] is None else f" ({low} to {high})"
        cells.append([group, f"{rows:,}", f"{events:,}", middle + interval])
    return ResultTable("survival", "Survival", records, cells, remarks, main=True)


def _test_table(
    tests: Mapping[str, tuple[float, int, float]], by: str, remarks: list[str]
) -> ResultTable:
    records, cells = [], [["test", "χ²", "df", "p"]]
    for name, (statistic, freedom, p) in tests.items():
        records.append({"test": _TESTS[name], "chi2": statistic, "df": freedom, "p_value": p})
        cells.append([_TESTS[name], f"{statistic:.2f}", str(freedom), shown_p(p)])
    return ResultTable("log_rank", f"Log-rank test of {by}", records, cells, remarks)


def _curve_records(curves: Mapping[str, Curve]) -> list[dict[str, Any]]:
    records = []
    for group, curve in curves.items():
        counts = {
            name: getattr(curve, name).astype(int) for name in ("at_risk", "events", "censored")
        }
        columns = {"time": curve.time, **counts, "survival": curve.survival}
        columns |= {"std_error": curve.std_error, "ci_low": curve.low, "ci_high": curve.high}
        for line in zip(*(values.tolist() for values in columns.values()), strict=True):
            records.append({"group": group, **dict(zip(columns, line, strict=True))})
    return records
