"""Splits a text table into cells, whatever its separator, comments and empty rows."""

import csv
import re
import unicodedata
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fedlab.core import InputError, read_text
from fedlab.data.readers.dialect import SEPARATORS, find_separator, stated_separator

MAX_TITLE_ROWS = 10

_COMMENT = re.compile(r"(%|//|```|#(?!\w+\s*[\t;,| ]\s*#\w)|\"# ).*")  # but "#a #b" links two tags
_REMARK = re.compile(r"\s+#(\s.*|[^\s,;|]*\s.*)?$")
_DICT = re.compile(r"""[\t;,| ]+"?(\{.*\})"?$""")  # as networkx writes an edge's attributes
_WEIGHT = re.compile(r"""weight['"]+:\s*(?:np\.\w+\()?([^,})]+)""")
_WHOLE = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE]\+\d\d)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, without empty cells at their ends."""
    lines: list[tuple[int, str]] = []
    separator = None
    for place, line in enumerate(tidy(read_text(path)).split("\n"), 1):
        bare = line.strip()
        if not lines and (stated := stated_separator(line)) is not None:
            separator = stated
        elif bare.strip(SEPARATORS + ' "') and not _COMMENT.match(bare):
            lines.append((place, _without_extras(line) if "{" in line or "#" in line else line))
    if not lines:
        raise InputError(f"{path} is empty, or holds only comments.")
    sample = [line for _, line in lines[:: len(lines) // 500 + 1]]
    separator = separator or find_separator("\n".join(sample), len(sample), ragged=True)
    rows: list[Row] = []
    for place, line in lines:
        try:
            cells = _split(line, separator)
        except csv.Error:
            raise InputError(
                f"{path}, line {place}: a quote is not closed on this line, or a cell is too long."
            ) from None
        if separator == "\t" and len(cells) == 1 and len(words := line.split()) == 2:
            in_table = rows and len(rows[-1].cells) > 1
            cells = words if in_table or words[0].isdigit() else cells  # typed in, or a title
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(place, cells))
    if not rows:
        raise InputError(f"{path} holds only empty cells.")
    while not any(cells[0] for _, cells in rows):  # a table that starts in column B
        rows = [Row(place, cells[1:]) for place, cells in rows]
    return rows


def tidy(text: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def header_place(rows: list[Row], is_data: Callable[[list[str]], bool]) -> int:
    """The first row that is as wide as the table, below any titles and above any data."""
    widths = [len(cells) for _, cells in rows]
    width = max(widths[len(rows) // 2 :])
    top = list(takewhile(lambda p: not is_data(rows[p].cells), range(len(rows))[:MAX_TITLE_ROWS]))
    fitting = [p for p in top if widths[p] == width] or [p for p in top if widths[p] > width]
    return fitting[0] if fitting else 0


def number(cell: str) -> float | None:
    """A cell's value if it is a number, with a decimal point or comma."""
    try:
        return float(cell.replace(",", ".")) if cell[-1:].isdigit() and "_" not in cell else None
    except ValueError:
        return None


def whole_names(names: list[str]) -> list[str]:
    """Numeric ids as integers, where a library wrote them as 7.0 or 7.000000e+00."""
    if not any("." in name or "+" in name for name in names) or not all(
        map(_WHOLE.fullmatch, names)
    ):
        return names
    if any("e" in name.lower() and not float(name).is_integer() for name in names):
        return names
    return [str(int(float(name))) if "e" in name.lower() else name.split(".")[0] for name in names]


def _without_extras(line: str) -> str:
    line = line.rstrip()
    if found := _DICT.search(line):
        weight = _WEIGHT.search(found[1])
        return line[: found.start(1)].rstrip('"') + (weight[1] if weight else "1")
    found = _REMARK.search(line)
    # In "Gate #4 East,Hall" the # belongs to a name: a remark follows both ends of an edge.
    before = line[: found.start()].strip() if found else ""
    if found and (before[-1:].isdigit() or found[0].lstrip()[:2] in ("#", "# ")):
        return before if re.search(r"[\t;,| ]", before) else line
    return line


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == " " else [c.strip() for c in line.split(separator)]
    if separator == " ":
        line = line.strip().replace("\t", " ")
    unclosed = line.count('"') % 2 == 1
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=unclosed))
    return [cell.strip() for cell in cells]
