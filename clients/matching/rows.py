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
_TOTAL = re.compile(
    r"\W*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|count|rows|edges|nodes)\b[a-z :=]*[-\d., ]*"
    r"|\W*[\d,.]+ (rows?|edges|links|nodes|records|pairs|lines)\b.*",
    re.IGNORECASE,
)
_WHOLE = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE]\+\d\d)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, notes: list[str]) -> list[Row]:
    """The rows that hold anything, without empty cells at their ends. It adds to `notes`."""
    lines: list[tuple[int, str]] = []
    comments: list[tuple[int, str]] = []
    separator = None
    for place, line in enumerate(tidy(read_text(path)).split("\n"), 1):
        bare = line.strip()
        if not lines and (stated := stated_separator(line)) is not None:
            separator = stated
        elif _COMMENT.match(bare):
            comments.append((place, bare))
        elif bare.strip(SEPARATORS + ' "'):
            lines.append((place, _without_extras(line) if "{" in line or "#" in line else line))
    if not lines:
        raise InputError(f"{path} is empty, or holds only comments.")
    sample = [line for _, line in lines[:: len(lines) // 500 + 1]]
    separator = separator or find_separator("\n".join(sample), len(sample), ragged=True)
    mixed = _mixed_lines(lines) if separator == "\t" else set()
    if mixed:
        notes.append(f"tabs and spaces both separate cells, as in line {min(mixed)}.")
    rows: list[Row] = []
    for place, line in lines:
        try:
            cells = _split(line, " " if place in mixed else separator)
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
    if hidden := _rows_among(comments, rows, separator):
        notes.append(
            f"{lines_text(hidden)} left out as comments. Put a name that starts with # or % "
            "in double quotes."
        )
    while not any(cells[0] for _, cells in rows):  # a table that starts in column B
        rows = [Row(place, cells[1:]) for place, cells in rows]
    return rows


def tidy(text: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\ufeff", "")


def lines_text(lines: list[int]) -> str:
    """The start of a note. Notes reach the server, so they name lines and never quote them."""
    return f"line {lines[0]}{f' and {len(lines) - 1:,} more are' if lines[1:] else ' is'}"


def is_total(cells: list[str]) -> bool:
    """Whether a row reads like `Total,200` or `(200 rows)`."""
    text = " ".join(filter(None, cells))[:200]
    return bool(_TOTAL.fullmatch(text)) and (any(map(str.isdigit, text)) or len(cells) == 1)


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


def _mixed_lines(lines: list[tuple[int, str]]) -> set[int]:
    """In a file of tabs, the lines like `a b<tab>0.5`, if no name can be meant to hold a space."""
    spaced = {place for place, line in lines if " " in line and re.search(r"\S +\S", line)}
    if not spaced:
        return set()
    split = {place: line.split() for place, line in lines}
    plain = {
        place: words
        for place, words in split.items()
        if len(words) > 2 and all(number(word) is not None for word in words[2:])
    }
    below_titles = [place for place, _ in lines[min(MAX_TITLE_ROWS, len(lines) // 2) :]]
    if len({len(plain.get(place, ())) for place in below_titles}) > 1 or not plain:
        return set()
    first, second = ({words[column] for words in plain.values()} for column in (0, 1))
    same_kind = 4 * len(first & second) >= min(len(first), len(second))
    numeric = all(number(word) is not None for word in first | second)
    return spaced & {*plain} if same_kind or numeric or {*plain} - spaced else set()


def _rows_among(comments: list[tuple[int, str]], rows: list[Row], separator: str) -> list[int]:
    """The comments that may be rows whose first name starts with the mark, as in `#tag,ann`."""
    found = [
        Row(place, _split(line.replace('"', ""), separator))
        for place, line in comments
        if re.match(r"[#%]\w", line)
    ]
    found = [row for row in found if len(row.cells) == len(rows[-1].cells)]
    known = {cell for _, cells in rows for cell in cells} if found else set()
    return [line for line, cells in found if line > rows[0].line or not known.isdisjoint(cells)]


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
