"""From lists of values to the experiments of a sweep, each with the name of its folder."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedlab.core import Experiment, InputError
from fedlab.protocol.config import (
    Override,
    Source,
    flatten,
    load_experiment,
    parse_override,
    to_toml,
)

MAX_RUNS = 10_000
_MAX_NAME = 120

Grid = Mapping[str, Sequence[Any]]


@dataclass
class Cell:
    name: str
    experiment: Experiment


def parse_grid(words: Iterable[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """`KEY=A,B` is an axis of the grid, and `KEY=A` an override for every run."""
    grid, fixed = {}, []
    for word in words:
        parse_override(word)
        key, _, text = word.partition("=")
        key, values = key.strip(), _split(text)
        if len(values) == 1:
            fixed.append(word)
        elif key in grid:
            raise InputError(f"{key} has two lists of values. Join them into one.")
        elif "" in values:
            raise InputError(
                f"'{word}' has an empty value. Write it like {key}=A,B without spaces."
            )
        else:
            grid[key] = [parse_override(f"value={value}")["value"] for value in values]
    return grid, fixed


def expand(
    source: Source, grid: Grid, overrides: Sequence[Override], seeds: int | Sequence[int] | None
) -> list[Cell]:
    """Every run of the grid, validated. The seeds vary fastest."""
    axes = dict(grid)
    if seeds is not None and "seed" in axes:
        raise InputError("the seeds are given twice. Drop either the list for seed, or --seeds.")
    seeds = axes.pop("seed", 1) if seeds is None else seeds
    if isinstance(seeds, int) and seeds > MAX_RUNS:
        raise InputError(f"this sweep has too many seeds: the most is {MAX_RUNS:,} runs. Split it.")
    listed = range(seeds) if isinstance(seeds, int) else seeds
    for key, values in (axes | {"seeds": listed}).items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"{key} needs at least one value, in a list, but is {values!r}.")
    if (size := math.prod(map(len, [*axes.values(), listed]))) > MAX_RUNS:
        raise InputError(f"this sweep has {size:,} runs, and the most is {MAX_RUNS:,}. Split it.")
    fixed = {k: v for override in overrides for k, v in flatten(parse_override(override)).items()}
    cells: dict[str, Cell] = {}
    refusals: dict[str, list[InputError]] = {}
    combinations = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for chosen in combinations:
        first, kept = _load(source, fixed | chosen, refusals)
        for seed in listed:
            seed += first.seed if isinstance(seeds, int) else 0
            experiment = load_experiment(source, [kept, {"seed": seed}])
            name = _name({key: chosen[key] for key in chosen if key in kept}, seed)
            cells.setdefault(to_toml(experiment), Cell(name, experiment))
    for errors in refusals.values():
        if len(errors) == len(combinations):
            raise errors[0]
    if len({cell.name for cell in cells.values()}) < len(cells):
        raise InputError("two values of the grid have the same name. Rename one of them.")
    return list(cells.values())


def _load(
    source: Source, changes: dict[str, Any], refusals: dict[str, list[InputError]]
) -> tuple[Experiment, dict[str, Any]]:
    """A key that this cell's plug-in lacks is dropped, as `strategy.mu` is for fedavg."""
    while True:
        try:
            return load_experiment(source, [changes]), changes
        except InputError as error:
            foreign = next((key for key in changes if f"unknown key '{key}'" in str(error)), None)
            if foreign is None:
                raise
            refusals.setdefault(foreign, []).append(error)
            changes = {key: value for key, value in changes.items() if key != foreign}


def _name(chosen: Mapping[str, Any], seed: int) -> str:
    """The same values give the same name, so a grid can grow. A digest stands for what is cut."""
    whole = ",".join(f"{key}={getattr(value, '__name__', value)}" for key, value in chosen.items())
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", whole)[:_MAX_NAME]
    digest = hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:6]
    return ",".join(filter(None, [safe if safe == whole else f"{safe}-{digest}", f"seed={seed}"]))


def _split(text: str) -> list[str]:
    """At commas outside quotes and brackets."""
    values, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
