"""What a table's cell can hold: a metric at the end or over the last rounds, or a target's cost."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fedlab.core import InputError, Metrics, suggest
from fedlab.core.scoring import lower_is_better
from fedlab.report.series import COUNTERS, played_lines
from fedlab.results.loading import Results

from .variants import COSTS, Variant, finals, rounded

_ALSO_LOWER = {"epsilon", "regret", "cost", "kl", "distance", "angle", "residual", "perplexity"}
_ALSO_LOWER |= {"gap", "mae", "ece", "brier", "nll", "seconds", "dropped"}
_RUNNING_TOTALS = {"epsilon", *COUNTERS}


@dataclass
class Estimate:
    mean: float
    deviation: float
    seeds: int
    """How many are in the mean."""
    text: str
    competes: bool
    """A mean over the seeds that happened to reach a target cannot be the best."""


@dataclass
class Measure:
    name: str
    title: str
    value: Callable[[Results], float]
    lower: bool
    percent: bool = False
    is_target: bool = False

    def of(self, variant: Variant) -> Estimate:
        runs = variant.finished
        values = [v * (100 if self.percent else 1) for v in map(self.value, runs)]
        known = [value for value in values if math.isfinite(value)]
        whole = len(known) == len(runs)
        if not known or not (whole or self.is_target):
            text = "unfinished" if not runs else "never" if self.is_target else ""
            return Estimate(math.nan, math.nan, 0, text, False)
        mean = statistics.fmean(known)
        deviation = statistics.stdev(known) if known[1:] else math.nan
        text = self.written(mean, deviation) + runs[0].caveat(self.name)
        if not whole:
            text += f" ({len(runs) - len(known)} of {len(runs)} never)"
        return Estimate(mean, deviation, len(known), text, whole)

    def written(self, mean: float, deviation: float = math.nan) -> str:
        if not (self.percent or self.name == "rounds_to_target"):
            counted = self.is_target or (self.name in COSTS and self.name != "rounds_s")
            return rounded(mean, deviation, counted)
        style = ".2f" if self.percent else ",.1f"
        return " ± ".join(f"{x:{style}}" for x in (mean, deviation) if not math.isnan(x))


def is_lower_better(metric: str) -> bool:
    return metric in COSTS or lower_is_better(metric) or bool(_ALSO_LOWER & {*metric.split("_")})


def final_measure(metric: str, runs: Sequence[Results]) -> Measure:
    """In percent if it is a share: more is better, and it lies between 0 and 1."""
    lower = is_lower_better(metric)
    percent = not lower and _is_share(metric, runs)
    title = metric + " (%)" * percent
    return Measure(metric, title, lambda run: finals(run).get(metric, math.nan), lower, percent)


def averaged(run: Results, last: int) -> Results:
    """The run, with each final metric replaced by its mean over the last rounds."""
    if len(run.history) < last:
        raise InputError(
            f"--last is {last}, but {run.folder.name} has only {len(run.history)} rounds. Lower it."
        )
    means = {
        name: statistics.fmean(values)
        for name in run.metrics.keys() - _RUNNING_TOTALS
        if (values := last_values(run, name, last))
    }
    return replace(run, metrics=run.metrics | means)


def last_values(run: Results, metric: str, last: int) -> list[float]:
    return [line[metric] for line in played_lines(run.history[-last:]) if metric in line]


@dataclass
class Target:
    metric: str
    value: float

    @classmethod
    def parse(cls, given: str | Mapping[str, float], runs: Sequence[Results]) -> "Target":
        text = (
            ", ".join(f"{k}={v}" for k, v in given.items()) if isinstance(given, Mapping) else given
        )
        metric, _, number = (part.strip() for part in str(text).rpartition("="))
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            value = math.nan
        if not (metric and math.isfinite(value)):
            raise InputError(f"--target is one METRIC=VALUE, like test_accuracy=0.8, not '{text}'.")
        known = list({name: None for run in runs for line in run.history for name in line})
        if metric not in known:
            hint = suggest(metric, known)
            raise InputError(f"--target: no finished run has the metric '{metric}'. {hint}")
        if value > 1 and not is_lower_better(metric) and _is_share(metric, runs):
            raise InputError(
                f"--target: {metric} lies between 0 and 1. Write {value / 100:g} or {value:g}%."
            )
        return cls(metric, value)

    def __str__(self) -> str:
        return f"{self.metric} of at {'most' if self._lower else 'least'} {self.value:g}"

    def measures(self) -> list[Measure]:
        def rounds(run: Results) -> float:
            return self._first(run).get("round", math.nan)

        def sent(run: Results) -> float:
            line = self._first(run)
            return line.get("bytes_up", math.nan) + line.get("bytes_down", math.nan)

        return [
            Measure("rounds_to_target", "rounds to target", rounds, lower=True, is_target=True),
            Measure("bytes_to_target", "bytes to target", sent, lower=True, is_target=True),
        ]

    @property
    def _lower(self) -> bool:
        return is_lower_better(self.metric)

    def _first(self, run: Results) -> Metrics:
        for line in played_lines(run.history):
            score = line.get(self.metric, math.nan)
            passed = score <= self.value if self._lower else score >= self.value
            if passed or math.isclose(score, self.value, rel_tol=1e-7):  # sums are in float32
                return line
        return {}


def _is_share(metric: str, runs: Sequence[Results]) -> bool:
    lines = (line for run in runs for line in (*run.history, run.metrics))
    return metric not in COUNTERS and all(0 <= line.get(metric, 0) <= 1 + 1e-6 for line in lines)
