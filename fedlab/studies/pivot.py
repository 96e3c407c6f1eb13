"""Variants laid out by two settings. A cell holds one variant, and never a mean of several."""

from collections.abc import Iterable, Sequence
from typing import Any

from fedlab.core import InputError, suggest
from fedlab.protocol.tables import Bold

from .measures import Estimate, Measure
from .variants import Variant, Variants, describe, setting_text

Row = tuple[str, dict[str, Variant]]
"""Its label, and its variant for each value of the columns' key."""


class Pivot:
    def __init__(self, study: Variants, rows: str | None, columns: str | None) -> None:
        known = list({key: None for variant in study.variants for key in variant.settings})
        for flag, key in (("--rows", rows), ("--columns", columns)):
            if key == "seed":
                raise InputError(f"{flag}: a cell is the mean over seeds. Name another setting.")
            if key is not None and key not in known:
                raise InputError(f"{flag}: no run has the setting '{key}'. {suggest(key, known)}")
        if rows == columns:
            raise InputError(f"--rows and --columns are both {rows}. Name two settings.")
        self._study, self._row_key, self._column_key = study, rows, columns
        self._columns = _by_value(study.variants, columns)
        groups = _by_value(study.variants, rows).values()
        self._rows = [row for group in groups for row in self._split(group)]

    def lay_out(self, measures: Sequence[Measure]) -> tuple[list[dict[str, Any]], list[list[str]]]:
        """The table as numbers, and as people read it."""
        corner = self._row_key or "label"
        records: list[dict[str, Any]] = [{corner: label} for label, _ in self._rows]
        cells = [[self._row_key or ""], *([label] for label, _ in self._rows)]
        for measure in measures:
            for value in self._columns:
                variants = [own.get(value) for _, own in self._rows]
                found = [measure.of(variant) if variant else None for variant in variants]
                title, best = self._title(measure, value, len(measures)), _best(measure, found)
                cells[0].append(title)
                for place, (variant, one) in enumerate(zip(variants, found, strict=True)):
                    text = one.text + _unfinished(variant) if one and variant else ""
                    cells[place + 1].append(Bold(text) if place in best else text)
                    records[place] |= {
                        title: one.mean if one else None,
                        f"{title}_std": one.deviation if one else None,
                        f"{title}_seeds": one.seeds if one else 0,
                        f"{title}_best": place in best,
                    }
        return records, cells

    def hidden_differences(self) -> list[str]:
        """Settings that follow from neither a cell's row nor its column."""
        rows, columns = [own.values() for _, own in self._rows], self._columns.values()
        return [
            key
            for key in self._study.differing_keys()
            if all(any(len(_by_value(g, key)) > 1 for g in groups) for groups in (rows, columns))
        ]

    def _split(self, group: list[Variant]) -> list[Row]:
        """More rows where variants would share a cell, by the fewest keys that part them."""
        keys: list[str] = []

        def distinct(more: Sequence[str]) -> int:
            return len({_values(variant, [self._column_key, *more]) for variant in group})

        for key in self._study.differing_keys():
            if distinct([*keys, key]) > distinct(keys):
                keys.append(key)
        parts: dict[tuple[str, ...], dict[str, Variant]] = {}
        for variant in group:
            (column,) = _values(variant, [self._column_key])
            parts.setdefault(_values(variant, keys), {})[column] = variant
        firsts = [next(iter(own.values())).settings for own in parts.values()]
        named = [self._row_key, *keys] if self._row_key else keys
        for short in (True, False):
            labels = [describe(settings, named, short) for settings in firsts]
            if len(set(labels)) == len(labels):
                break
        return list(zip(labels, parts.values(), strict=True))

    def _title(self, measure: Measure, value: str, measures: int) -> str:
        if not (key := self._column_key):
            return measure.title
        short = {v: describe(own[0].settings, [key], True) for v, own in self._columns.items()}
        name = short[value] if len({*short.values()}) == len(short) else f"{key}={value}"
        name = name if key in self._columns[value][0].settings else f"no {key}"
        return f"{measure.title}, {name}" if measures > 1 else name


def _values(variant: Variant, keys: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(setting_text(variant.settings.get(key or "")) for key in keys)


def _by_value(variants: Iterable[Variant], key: str | None) -> dict[str, list[Variant]]:
    groups: dict[str, list[Variant]] = {}
    for variant in variants:
        groups.setdefault(_values(variant, [key])[0], []).append(variant)
    return groups


def _best(measure: Measure, column: Sequence[Estimate | None]) -> set[int]:
    """The rows whose mean reads the same as the best one."""
    means = {place: one.mean for place, one in enumerate(column) if one and one.competes}
    if not means or len(column) == 1:
        return set()
    best = measure.written((min if measure.lower else max)(means.values()))
    return {place for place, mean in means.items() if measure.written(mean) == best}


def _unfinished(variant: Variant) -> str:
    done, planned = len(variant.finished), len(variant.runs)
    return f" ({done} of {planned} seeds)" if 0 < done < planned else ""
