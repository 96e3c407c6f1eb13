"""A CSV file of devices: their speed, their bandwidth, and when they are online."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedlab.core import InputError, Table, read_csv, suggest
from fedlab.core.clock import MAX_SECONDS
from fedlab.data.names import folded, in_order
from fedlab.data.readers.cells import number
from fedlab.data.table import find_names

RATES = ("speed", "download", "upload")
_ENDS = ("online_from", "online_until")
_COLUMNS = ("client", *RATES, *_ENDS)


@dataclass
class Trace:
    names: list[str]
    """The devices, in order."""
    rates: np.ndarray
    """By (rate, device). NaN where the file gives none."""
    windows: np.ndarray
    """Rows of device, start and end, in seconds from the earliest start."""
    notes: list[str] = field(default_factory=list)


def read_trace(path: Path) -> Trace:
    table = _read(path, "client")
    if not any(map(table.has, _COLUMNS[1:])):
        raise InputError(
            f"{path} has none of the columns {', '.join(_COLUMNS[1:])}. "
            f"Its header reads: {', '.join(table.names[:8])}."
        )
    if not len(table):
        raise InputError(f"{path} has no row under its header.")
    names, devices = _devices(table)
    labels = np.array(names, object)[devices]
    rates = np.full((len(RATES), len(names)), np.nan)
    for own, name in zip(rates, RATES, strict=True):
        values = _numbers(table, name)
        given = ~np.isnan(values)
        own[devices[given]] = values[given]
        _require(table, labels, ~given | (values > 0), f"has a {name} that is not above 0")
        _require(table, labels, ~given | (own[devices] == values), f"has two values of {name}")
    start, end = (_seconds(table, path, name) for name in _ENDS)
    timed = ~np.isnan(start)
    _require(table, labels, timed != np.isnan(end), "needs both online_from and online_until")
    _require(
        table, labels, ~timed | (end > start), "has an online_until that is not after its start"
    )
    origin = start[timed].min(initial=np.inf)
    _require(table, labels, ~timed | (end - origin <= MAX_SECONDS), "is online after 30 years")
    windows = np.column_stack([devices[timed], start[timed] - origin, end[timed] - origin])
    unused = [
        f"{path.name}: The column '{name}' is not used. {suggest(name, _COLUMNS)}"
        for name, place in zip(table.names, find_names(table.names, _COLUMNS), strict=True)
        if place < 0
    ]
    return Trace(names, rates, windows, table.notes + unused)


def devices_of(trace: Trace, clients: list[str]) -> np.ndarray:
    """Client c has the device at place c of this list, which repeats. Names decide if they can."""
    places = {folded(name): place for place, name in enumerate(trace.names)}
    found = [places.get(folded(name), -1) for name in clients]
    if max(found, default=-1) < 0:
        return np.arange(len(trace.names))
    if -1 in found:
        raise InputError(
            f"clock.trace names some of the clients, but not '{clients[found.index(-1)]}'. Add it."
        )
    return np.array(found)


def _read(path: Path, *text_columns: str) -> Table:
    try:
        return read_csv(path, header=True, text_columns=text_columns)
    except InputError as error:
        # The reader's advice names keys of [data], which do not reach this file.
        cause = re.sub(r"\. (Set|List it|Correct it,)[^'.]* data\..*", ". Correct it.", str(error))
        raise InputError(f"clock.trace: {cause}") from None


def _devices(table: Table) -> tuple[list[str], np.ndarray]:
    """Their names, and each row's place among them."""
    if not table.has("client"):
        return [f"row {row + 1}" for row in range(len(table))], np.arange(len(table))
    column, codes = table.column("client")
    if np.isnan(codes).any():
        raise InputError(f"{table.source}: row {np.isnan(codes).argmax() + 1} names no client.")
    names = in_order(column.categories or ())
    places = {name: place for place, name in enumerate(names)}
    return names, np.array([places[name] for name in column.categories or ()])[codes.astype(int)]


def _numbers(table: Table, name: str) -> np.ndarray:
    if not table.has(name):
        return np.full(len(table), np.nan)
    column, values = table.column(name)
    if words := [text for text in column.categories or () if not _is_number(text)]:
        raise InputError(f"{table.source}: '{name}' holds '{words[0][:40]}', which is no number.")
    return values


def _seconds(table: Table, path: Path, name: str) -> np.ndarray:
    """The reader gives dates as days, and only the text shows that they were dates."""
    values = _numbers(table, name)
    if np.isnan(values).all():
        return values
    texts = _read(path, "client", name).column(name)[0].categories or ()
    return values if any(map(_is_number, texts)) else values * 86400


def _is_number(text: str) -> bool:
    return any(not np.isnan(number(text, mark)) for mark in ".,")


def _require(table: Table, labels: np.ndarray, good: np.ndarray, fault: str) -> None:
    if not good.all():
        raise InputError(f"{table.source}: the client '{labels[good.argmin()]}' {fault}.")
