"""Sweeps the [reproduce] table of an experiment file, and prints a row for each variant."""

import tomllib
from itertools import product
from pathlib import Path
from typing import Any

from _common import header, mean, over_seeds, row, spread
from pydantic import Field

from fedlab.core import Settings
from fedlab.core.scoring import lower_is_better
from fedlab.protocol.config import builtin_experiments


class Reproduce(Settings):
    variants: dict[str, str]
    """From a row's title to its overrides, as on the command line."""
    metrics: list[str] = Field(min_length=1)
    seeds: int = Field(3, ge=2)
    set: str = ""
    """Overrides for every variant."""
    tune: dict[str, list[Any]] = Field(default_factory=dict)
    """A grid, of which each variant gets its best point."""
    tune_by: str = "validation_loss"
    """The metric that picks that point. A loss or an error is minimized, any other maximized."""


def read_table(path: Path) -> Reproduce | None:
    found = tomllib.loads(path.read_text("utf-8")).get("reproduce")
    return None if found is None else Reproduce.model_validate(found)


def listed_experiments() -> dict[str, Path]:
    return {name: path for name, path in builtin_experiments().items() if read_table(path)}


def print_variants(path: Path) -> None:
    table = read_table(path)
    assert table is not None
    lead, sign = table.metrics[0], -1 if lower_is_better(table.tune_by) else 1
    header(f"{path.stem}, {table.seeds} seeds", *table.tune, *table.metrics, f"Range of {lead}")
    for title, changes in table.variants.items():
        settings, tried = (path, *table.set.split(), *changes.split()), []
        for point in product(*table.tune.values()):
            tuned = dict(zip(table.tune, point, strict=True))
            tried.append((point, over_seeds(*settings, tuned, seeds=range(table.seeds))))
        if table.tune:
            tried.sort(key=lambda one: -sign * mean(one[1], table.tune_by))
        point, runs = tried[0]
        values = [run.metrics[lead] for run in runs]
        means = (spread(runs, metric) for metric in table.metrics)
        row(title, *point, *means, f"{min(values):.3f} to {max(values):.3f}")
