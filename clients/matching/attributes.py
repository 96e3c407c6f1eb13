"""Node attributes: read from a table, and encoded alike at every party without a shared list."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from fedlab.core import InputError, suggest

from .graph import Attributes, Graph
from .rows import Row, header_place, is_total, lines_text, number, read_rows, whole_names

MAX_WIDTH = 64
"""More encoded columns than this are projected down, as the metric costs their cube."""
MAX_COUNT_WIDTH = 128
"""More columns of counts than this are added onto the first ones."""
_CODE_WIDTH, _BUCKETS, _BINS = 16, 64, 16
_MISSING = re.compile(r"|n/?a|nan|null|\?|-?inf(inity)?|#(n/a|\S+[!?])")
_KEY_TITLES = ("node", "id", "name", "node_id")
_POINT = re.compile(r"[-+]?(\d{1,3}([, ']\d{3})+|\d+|(?=\.\d))(\.\d*)?(e-\d+|e\+?\d\d?)?")
_COMMA = re.compile(r"[-+]?(\d{1,3}([. ']\d{3})+|\d+)(,\d+)?(e-\d+|e\+?\d\d?)?")


def read_attributes(
    path: Path,
    known: set[str],
    notes: list[str] | None = None,
    node_titles: Collection[str] = _KEY_TITLES,
) -> tuple[list[str], Attributes]:
    """The nodes that a table lists, and its columns. `known` are the graph's nodes."""
    notes = [] if notes is None else notes
    rows = read_rows(path, notes)
    top = header_place(rows, lambda cells: not known.isdisjoint(whole_names(cells[:1])))
    titles, body = rows[top].cells, rows[top + 1 :]
    if titles[0] in known or len(titles) < 2 or not body:
        raise InputError(f"{path} needs a header, such as node,age,city, and a row for each node.")
    key = _key_column(titles, body, known, node_titles)
    if key is None:
        raise InputError(f"{path} names no node of its graph. Put the names in its first column.")
    if top:
        notes.append(f"the header is line {rows[top].line}. What stands above it is left out.")
    if repeats := [line for line, cells in body if cells == titles]:
        notes.append(f"{lines_text(repeats)} left out, for repeating the header.")
    names = _column(body, key)
    unknown = [row for name, row in zip(names, body, strict=True) if name not in known]
    if totals := [line for line, cells in unknown if is_total(cells) or is_total(cells[:1])]:
        notes.append(f"{lines_text(totals)} left out, for holding totals.")
    left_out = {*repeats, *totals}
    body = [row for row in body if row.line not in left_out]
    named = {title: place for place, title in enumerate(titles) if title and place != key}
    if len({title.casefold() for title in named}) < sum(map(bool, titles)) - bool(titles[key]):
        raise InputError(f"{path}, line {rows[top].line}: two columns have the same name.")
    seen: dict[str, dict[str, str]] = {}
    for name, (line, cells) in zip(_column(body, key), body, strict=True):
        if len(cells) > len(titles) or not name:
            raise InputError(f"{path}, line {line}: this row does not fit the header.")
        values = {title: cells[place] for title, place in named.items() if place < len(cells)}
        if seen.setdefault(name, values) != values:
            raise InputError(f"{path}, line {line}: an earlier row gives this node other values.")
    return list(seen), {
        title: {name: values[title] for name, values in seen.items() if title in values}
        for title in named
    }


def select(attributes: Attributes, wanted: list[str] | None, where: object) -> Attributes:
    """The wanted columns under lower-case names, without missing values. `x` takes x.0, x.1, ..."""
    columns = {title.casefold(): values for title, values in attributes.items()}
    chosen = set(columns) if wanted is None else set()
    for title in wanted or ():
        if not (found := {c for c in columns if title.casefold() in (c, c.rpartition(".")[0])}):
            hint = suggest(title, columns) if columns else "It has no attributes."
            raise InputError(f"{where} has no attribute '{title}'. {hint}")
        chosen |= found
    selected: Attributes = {}
    for title in sorted(chosen):
        cells = (
            unicodedata.normalize("NFKC", v).strip().casefold() for v in columns[title].values()
        )
        own = zip(columns[title], cells, strict=True)
        selected[title] = {name: cell for name, cell in own if not _MISSING.fullmatch(cell)}
    return selected


def numeric_columns(attributes: Attributes, categorical: list[str]) -> dict[str, bool]:
    """For each column, whether it holds amounts."""
    codes = set(select(attributes, categorical, "matching.categorical: a graph"))
    return {
        title: title not in codes and _amounts(title, values) is not None
        for title, values in attributes.items()
    }


def encode(graph: Graph, numeric: Mapping[str, bool]) -> np.ndarray:
    """An amount v becomes ±log(1 + |v|), and a category a unit vector hashed from its text."""
    parts = [np.zeros((len(graph.names), 0))]
    for title, is_numeric in sorted(numeric.items()):
        if is_numeric:
            known = _amounts(title, graph.attributes[title]) or {}
            amounts = np.array([known.get(name, np.nan) for name in graph.names])
            logs = np.sign(amounts) * np.log1p(np.abs(amounts))
            mean = 0.0 if np.isnan(logs).all() else np.nanmean(logs)
            parts.append(np.nan_to_num(logs, nan=mean)[:, None])
        else:
            cells = [graph.attributes[title].get(name) for name in graph.names]
            codes = {c: _signs(f"{title}={_category(c)}", _CODE_WIDTH) for c in {*cells} if c}
            parts.append(np.array([codes.get(c or "", np.zeros(_CODE_WIDTH)) for c in cells]))
    encoded = np.hstack(parts)
    if encoded.shape[1] > MAX_WIDTH:
        return encoded @ np.array([_signs(str(c), MAX_WIDTH) for c in range(encoded.shape[1])])
    return encoded


def count_columns(graph: Graph, numeric: Mapping[str, bool]) -> list[str]:
    """Numbers that are never negative and mostly 0, such as word counts or a one-hot code."""
    found = []
    for title in filter(numeric.get, numeric):
        amounts = np.array([*(_amounts(title, graph.attributes[title]) or {}).values()])
        if (amounts >= 0).all() and np.count_nonzero(amounts) <= len(graph.names) / 2:
            found.append(title)
    return found


def count_table(graph: Graph, numeric: Mapping[str, bool], counts: Collection[str]) -> np.ndarray:
    """X, which is never negative. A missing value adds nothing.

    Counts stay as they are, and a category is hashed into buckets. Any other amount is half its
    rank within the graph, in bins, and half its exact value, as a category.
    """
    table, used = np.zeros((len(graph.names), MAX_COUNT_WIDTH)), 0
    for title, is_numeric in sorted(numeric.items()):
        if not is_numeric:
            part = _buckets(title, [graph.attributes[title].get(name) for name in graph.names])
        else:
            known = _amounts(title, graph.attributes[title]) or {}
            amounts = np.array([known.get(name, np.nan) for name in graph.names])
            if title in counts:
                part = np.clip(np.nan_to_num(amounts), 0, 1e30)[:, None]
            else:
                cells = [repr(known[name]) if name in known else None for name in graph.names]
                part = np.hstack([_rank_bins(amounts), _buckets(title, cells)]) / 2
        table[:, (used + np.arange(part.shape[1])) % MAX_COUNT_WIDTH] += part
        used += part.shape[1]
    return table[:, :used]


def _buckets(title: str, cells: list[str | None]) -> np.ndarray:
    """Half in each of two buckets, since two values seldom share both."""
    found = np.zeros((len(cells), _BUCKETS))
    for row, cell in enumerate(cells):
        if cell:
            for byte in _digest(f"{title}={_category(cell)}", 2):
                found[row, byte % _BUCKETS] += 0.5
    return found


def _rank_bins(amounts: np.ndarray) -> np.ndarray:
    """Each rank is split between its two nearest bins."""
    ranks = (rankdata(amounts, nan_policy="omit") - 0.5) / max(np.sum(~np.isnan(amounts)), 1)
    distances = np.abs(ranks[:, None] * (_BINS - 1) - np.arange(_BINS))
    return np.nan_to_num(np.maximum(1 - distances, 0))


def _column(body: list[Row], place: int) -> list[str]:
    return whole_names(["".join(cells[place : place + 1]) for _, cells in body])


def _key_column(
    titles: list[str], body: list[Row], known: set[str], node_titles: Collection[str]
) -> int | None:
    """The first column that holds nodes; but one called `node` or so goes before the others."""
    places = sorted(range(len(titles)), key=lambda p: titles[p].casefold() not in node_titles)
    for place in places:
        names = set(_column(body, place))
        if 2 * len(names & known) >= min(len(body), len(known)):
            return place
    return None if known.isdisjoint(_column(body, 0)) else 0


def _amounts(title: str, cells: dict[str, str]) -> dict[str, float] | None:
    """A column's numbers, whose decimal mark all cells decide together; None for text."""
    distinct = set(cells.values())
    points, commas = ({*filter(form.fullmatch, distinct)} for form in (_POINT, _COMMA))
    if points == commas == distinct and any("," in cell for cell in distinct):
        raise InputError(
            f"in the attribute '{title}', a comma may mark decimals or thousands, as in 1,234. "
            f"Write its numbers with a decimal point and no grouping."
        )
    if points == distinct:
        return {name: float(re.sub("[, ']", "", cell)) for name, cell in cells.items()}
    if commas == distinct:
        return {name: float(re.sub("[. ']", "", c).replace(",", ".")) for name, c in cells.items()}
    if len(points | commas) > len(distinct) / 2:
        raise InputError(
            f"the attribute '{title}' mixes numbers with text, or two ways to write numbers. "
            f"Mend it, or list it in matching.categorical."
        )
    return None


def _category(cell: str) -> str:
    """So that the code 7 is the same as 7.0."""
    value = number(cell)
    return cell if value is None or abs(value) > 2**53 else repr(value)


def _signs(text: str, width: int) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(_digest(text, width // 8), np.uint8))
    return (bits * 2.0 - 1) / math.sqrt(width)


def _digest(text: str, size: int) -> bytes:
    return hashlib.shake_256(text.encode(errors="replace")).digest(size)
