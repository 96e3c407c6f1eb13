"""Runs side by side. Those that differ only in their seed are one variant."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedlab.plugins import registry
from fedlab.protocol.config import flatten
from fedlab.results.loading import Results

if TYPE_CHECKING:
    from pandas import DataFrame

_WITHOUT_EFFECT = {"seed", "checkpoint_seconds", "state_memory_mb", "ray_address"}
_WITHOUT_EFFECT |= {"tensorboard", "tracker"}
COSTS = ("rounds", "rounds_s", "bytes_up", "bytes_down", "client_updates")
_NAMING = ("workload", "strategy.name", "model.name", "data.name", "clients.partition")
_ALSO_LEADING = ("test_auroc", "test_f1", "test_rmse", "epsilon")


@dataclass
class Variant:
    label: str
    settings: dict[str, Any]
    """By dotted key."""
    runs: list[Results]

    @property
    def finished(self) -> list[Results]:
        return [run for run in self.runs if run.status == "finished" and run.history]

    def final(self, metric: str) -> tuple[float, float]:
        """The mean and sample standard deviation over finished seeds, or NaN if one lacks it."""
        values = [finals(run).get(metric, math.nan) for run in self.finished]
        if not values or not all(map(math.isfinite, values)):
            return math.nan, math.nan
        return statistics.fmean(values), statistics.stdev(values) if values[1:] else math.nan

    def cell(self, metric: str) -> str:
        text = rounded(*self.final(metric), counted=metric in COSTS and metric != "rounds_s")
        return text and text + self.finished[0].caveat(metric)


class Variants:
    """The tables that compare them."""

    def __init__(self, runs: Sequence[Results], folder: Path, swept: Sequence[str] = ()) -> None:
        self.runs, self.folder = list(runs), folder
        self.variants = _group(runs)
        everything = [variant.settings for variant in self.variants]
        self._differing = [
            key
            for key in dict.fromkeys(key for settings in everything for key in settings)
            if len({setting_text(settings.get(key)) for settings in everything}) > 1
        ]
        self._swept = swept
        self._label()

    def __repr__(self) -> str:
        from fedlab.protocol.tables import to_text

        return to_text(self.cells())

    def frame(self) -> "DataFrame":
        """One row for each round of each run, with its label, seed and differing settings."""
        from pandas import DataFrame

        return DataFrame(
            self._heading(variant) | {"seed": run.config["seed"]} | line
            for variant in self.variants
            for run in variant.runs
            for line in run.timed_history()
        )

    def metric_names(self) -> list[str]:
        """The final metrics, the workload's headline first."""
        names = [name for v in self.variants for run in v.finished for name in run.metrics]
        return [name for name in dict.fromkeys([*self._leading(), *names]) if name in names]

    def records(self) -> list[dict[str, Any]]:
        names = [*self.metric_names(), *COSTS]
        return [
            self._heading(variant)
            | {"seeds": len(variant.finished)}
            | {
                name + suffix: value
                for name in names
                for suffix, value in zip(("", "_std"), variant.final(name), strict=True)
            }
            for variant in self.variants
        ]

    def cells(self, metrics: Sequence[str] = ()) -> list[list[str]]:
        """The table as people read it, header first."""
        known = self.metric_names()
        names = metrics or [name for name in known if name in self._leading()] or known[:3]
        rows = [["", "seeds", *names]]
        for variant in self.variants:
            done, all_runs = len(variant.finished), len(variant.runs)
            seeds = str(done) if done == all_runs else f"{done} of {all_runs}"
            rows.append([variant.label, seeds, *map(variant.cell, names)])
        return rows

    def differing_keys(self) -> list[str]:
        """Those that best name a variant come first."""
        return sorted(self._differing, key=lambda k: (k not in _NAMING, k not in self._swept))

    def differences(self) -> list[list[str]]:
        keys = self._differing
        rows = (
            [v.label, *(setting_text(v.settings.get(key)) for key in keys)] for v in self.variants
        )
        return [["", *keys], *rows]

    def common_settings(self) -> dict[str, str]:
        settings = self.variants[0].settings
        return {
            key: setting_text(value)
            for key, value in settings.items()
            if key not in self._differing
        }

    def problems(self) -> list[str]:
        """A sentence for each run that did not finish, and so is in no mean."""
        return [
            f"{run.folder.name} {run.status}: {run.summary.get('error', 'it can be resumed.')}"
            if run.status != "finished"
            else f"{run.folder.name} has lost its metrics.jsonl: it can be resumed."
            for run in self.runs
            if run.status != "finished" or not run.history
        ]

    def _leading(self) -> list[str]:
        # Built-ins only: reading results must not run a file that they name.
        workloads = dict.fromkeys(run.config.get("workload") for run in self.runs)
        known = [str(name) for name in workloads if name in registry.names("workload")]
        return [*(m for w in known for m in registry.find("workload", w).headline), *_ALSO_LEADING]

    def _heading(self, variant: Variant) -> dict[str, Any]:
        values = {key: variant.settings.get(key) for key in self._differing}
        plain = {key: setting_text(v) if isinstance(v, list) else v for key, v in values.items()}
        # `rounds` is also a result, which early stopping makes another number.
        return {"label": variant.label} | {k: v for k, v in plain.items() if k != "rounds"}

    def _label(self) -> None:
        """By the fewest keys that tell the variants apart: a name implies its own settings."""

        def distinct(keys: Iterable[str]) -> int:
            return len(
                {tuple(setting_text(v.settings.get(k)) for k in keys) for v in self.variants}
            )

        keys: list[str] = []
        for key in self.differing_keys():
            if key in self._swept or distinct([*keys, key]) > distinct(keys):
                keys.append(key)
        keys = keys or [key for key in _NAMING if key in self.variants[0].settings][:2][-1:]
        for short in (True, False):
            labels = [describe(variant.settings, keys, short) for variant in self.variants]
            if len(set(labels)) == len(labels):
                break
        for variant, label in zip(self.variants, labels, strict=True):
            variant.label = label


def _group(runs: Sequence[Results]) -> list[Variant]:
    variants: dict[str, Variant] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for run in runs:
        stored = flatten(run.config).items()
        settings = {k: registry.current_name(v) for k, v in stored if k not in _WITHOUT_EFFECT}
        settings |= {key: run.summary[key] for key in ("engine", "workers") if key in run.summary}
        # The same seed twice is no second sample, and would narrow the band.
        same = json.dumps(settings, sort_keys=True, default=str), run.config["seed"]
        seen[same] += 1
        settings |= {"copy": seen[same]} if seen[same] > 1 else {}
        variants.setdefault(f"{same[0]}{seen[same]}", Variant("", settings, [])).runs.append(run)
    return list(variants.values())


def describe(settings: Mapping[str, Any], keys: Sequence[str], short: bool) -> str:
    words, ends = [], Counter(key.rpartition(".")[2] for key in keys)
    for key in (key for key in keys if key in settings):
        value, end = setting_text(settings[key]), key.rpartition(".")[2]
        if short and key in _NAMING:
            name = value.rpartition(":")[2]
            words.append(name.rpartition("-")[0] if value.startswith("<") else name)
        elif short:
            name = key if ends[end] > 1 or end == "name" else end
            words.append(f"{name}={Path(value).name if value.startswith('/') else value}")
        else:
            words.append(f"{key}={value}")
    return ", ".join(words) or "default"


def finals(run: Results) -> dict[str, float]:
    costs = {key: run.summary[key] for key in COSTS if key in run.summary}
    return costs | run.summary["timing"] | run.metrics


def setting_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def rounded(mean: float, deviation: float, counted: bool = False) -> str:
    if math.isnan(mean):
        return ""
    style = ".4f" if mean == 0 or 1e-2 <= abs(mean) < 100 else ".4g"
    style = ",.0f" if counted else style
    return f"{mean:{style}}" + ("" if math.isnan(deviation) else f" ± {deviation:{style}}")
