"""Splits a table with columns of free text into its header and its records.

A text may hold separators, quotes and line breaks, and so says little about the table's layout.
The header is found by the names that the user gave, and it shows the separator.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedlab.base.errors import InputError, suggest
from fedlab.base.text import MAX_TEXT_BYTES, read_as_written

from ..table import MAX_COLUMNS, find_names
from ..wording import short
from .cells import MISSING, CellError
from .columns import CellRules
from .dialect import SEPARATORS, stated_separator
from .header import Record, filled, numeric

MAX_CELLS = 1 << 26

_SAMPLE = 60
_ONE_COLUMN = "\ud800"
"""The separator of a file with one column. No decoded text holds it."""
_OFTEN_UNQUOTED = ("\t", "|", _ONE_COLUMN)
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")


@dataclass
class Split:
    names: list[str]
    records: list[Record]
    """What is below the header. A record has every named column, or is blank, or is one cell
    below the last row."""
    separator: str
    notes: list[str]


@dataclass
class _Start:
    """A way to read the line at which a table may start."""

    line: int
    cells: list[str]
    separator: str = "\t"

    @property
    def names(self) -> list[str]:
        return [" ".join(cell.split()) for cell in self.cells]


def split_file(path: Path, separator: str | None, header: bool | None, rules: CellRules) -> Split:
    lines = _LINE.findall(read_as_written(path))
    while lines and not lines[-1].strip("\r\n"):
        lines.pop()
    if lines and (stated := stated_separator(lines[0].rstrip("\r\n"))) is not None:
        separator, lines[0] = separator or stated, "\n"
    separators, notes = separator or SEPARATORS, list[str]()
    with _long_cells(), _naming_lines(path):
        starts = [s for mark in separators for s in islice(_starts(lines, mark), _SAMPLE)]
        starts.sort(key=lambda start: start.line)
        if start := _header(starts, header, rules, notes):
            names = start.names
            first = start.line + 1 + sum(len(re.findall(r"\r\n?|\n", c)) for c in start.cells)
            above = lines[start.line - 1]
        else:
            start = _first_row(starts, path, header, rules, notes)
            names, first, above = _numbered(len(start.cells)), start.line, ""
        mark = start.separator if len(names) > 1 else _ONE_COLUMN
        return Split(names, _body(lines, first, mark, names, above, notes), mark, notes)


def split_sheet(records: list[Record], path: Path, header: bool | None, rules: CellRules) -> Split:
    starts = [*islice((_Start(*own) for own in records if filled(own[1])), _SAMPLE)]
    notes: list[str] = []
    with _naming_lines(path):
        if start := _header(starts, header, rules, notes):
            return Split(start.names, records[start.line :], "\t", notes)
        start = _first_row(starts, path, header, rules, notes)
        return Split(_numbered(len(start.cells)), records[start.line - 1 :], "\t", notes)


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@contextmanager
def _naming_lines(path: Path) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise InputError(f"{path}, line {error.row}: {error}.") from None


def _starts(lines: list[str], separator: str) -> Iterator[_Start]:
    """The records under a separator. Where quotes make no sense, each line is one."""
    index = 0
    while index < len(lines):
        below = (lines[at] for at in range(index, len(lines)))
        reader = csv.reader(below, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, span = next(reader), reader.line_num
        except csv.Error:
            cells, span = lines[index].split(separator), 1
        if filled(cells):
            yield _Start(index + 1, cells, separator)
        index += span


def _header(
    starts: list[_Start], header: bool | None, rules: CellRules, notes: list[str]
) -> _Start | None:
    """The first line that names every column of text, and most of the other wanted columns."""
    if not starts:
        raise CellError(1, "the file is empty")
    if header is False:
        return None
    shape = _shape(starts, 1)

    def fit(start: _Start) -> tuple[int, bool]:
        """Among equals the table's shape decides, since a title may be a column's name alone."""
        # A long cell is no name, and takes long to compare.
        names = [" ".join(cell[:1000].split()) for cell in start.cells[:MAX_COLUMNS]]
        if -1 in find_names(rules.free_text, names):
            return 0, False
        found = {*find_names([*rules.free_text, *rules.only], names)} - {-1}
        return len(found), (start.separator, len(start.cells)) == shape

    best = max(starts, key=fit)
    if not fit(best)[0]:
        return None
    if len(best.cells) > MAX_COLUMNS:
        raise CellError(best.line, f"there are more than {MAX_COLUMNS} columns")
    if twice := [name for name, count in Counter(best.names).items() if name and count > 1]:
        raise CellError(best.line, f"two columns are named '{short(twice[0])}'. Rename one")
    if best.line > starts[0].line:
        notes.append(f"Took line {best.line} for the header, and what is above it for a title.")
    return best


def _numbered(width: int) -> list[str]:
    return [f"column{index + 1}" for index in range(width)]


def _least_width(rules: CellRules) -> int:
    """How many columns a table without a header must have. 0 if the texts have other names."""
    pattern = re.compile(r"column([1-9]\d{0,5})", re.IGNORECASE)
    if not all(map(pattern.fullmatch, rules.free_text)):
        return 0
    matches = map(pattern.fullmatch, [*rules.free_text, *rules.only])
    return max(int(match[1]) for match in matches if match)


def _first_row(
    starts: list[_Start], path: Path, header: bool | None, rules: CellRules, notes: list[str]
) -> _Start:
    """The first row of a table whose columns the user named by their numbers."""
    least = _least_width(rules)
    separator, width = _shape(starts, least)
    rows = [start for start in starts if start.separator == separator]
    if not least or header or width < least:
        names = next((row.names for row in rows if len(row.cells) == width), starts[0].names)
        raise _no_such_column(path, names, header, rules.free_text)
    texts = find_names(rules.free_text, _numbered(width))
    while 0 not in texts and len(rows) > 1 and filled(rows[0].cells) == 1 < filled(rows[1].cells):
        del rows[0]
    if header is None and _words_above_numbers(rows[:10], texts):
        notes.append(
            f"Took line {rows[0].line} for a header. If it is a row, set data.header=false."
        )
        del rows[0]
    elif rows[0].line > starts[0].line:
        notes.append(f"Took what is above line {rows[0].line} for a title.")
    return _Start(rows[0].line, [""] * width, separator)


def _shape(starts: list[_Start], least: int) -> tuple[str, int]:
    """The separator and the number of columns that most records agree on."""
    records = Counter(start.separator for start in starts)
    shapes = Counter((s.separator, len(s.cells)) for s in starts if len(s.cells) >= max(least, 2))
    shares = {shape: count / records[shape[0]] for shape, count in shapes.items()}
    best = max(shares, key=shares.__getitem__, default=None)
    # In a single column of sentences, many lines have one comma by chance.
    if best is None or (least == 1 and shares[best] < (0.9 if best[0] == "," else 0.5)):
        return starts[0].separator, 1
    return best


def _words_above_numbers(rows: list[_Start], texts: list[int]) -> bool:
    others = [[cell for at, cell in enumerate(row.cells) if at not in texts] for row in rows]
    first, *below = map(numeric, others)
    words = all(cell.strip().casefold() not in MISSING for cell in others[0]) and not any(first)
    return words and bool(below) and all(map(any, below))


def _no_such_column(
    path: Path, names: list[str], header: bool | None, wanted: Sequence[str]
) -> InputError:
    names = _numbered(len(names)) if header is False else [short(name) for name in names[:1000]]
    absent = next((name for name in wanted if find_names([name], names) == [-1]), wanted[0])
    hint = " Without a header, the columns are column1, column2 and so on." * (header is None)
    return InputError(f"{path} has no column '{absent}'. {suggest(absent, names)}{hint}")


def _body(
    lines: list[str], first: int, separator: str, names: list[str], header: str, notes: list[str]
) -> list[Record]:
    """The records from line `first` on. `header` is the line of names, as it is written.

    Many corpora put tabs between cells and quote nothing, so that a quote is a letter like any
    other. Read as CSV, a text that begins with one would swallow the rows up to the next.
    """
    body = lines[first - 1 :]
    spaced = separator == " " or f"{separator} " in header

    def unquoted() -> list[Record]:
        rows = (line.rstrip("\r\n") for line in body)
        return _checked(
            enumerate((row.split(separator) if row else [] for row in rows), first), names
        )

    may_be_unquoted = separator in _OFTEN_UNQUOTED and '"' not in header
    unfit = None
    if may_be_unquoted and (stray := _stray_quote(body, separator)) is not None:
        try:
            records = unquoted()
        except CellError as error:
            unfit = error
        else:
            notes.append(
                f"Line {first + stray} has a quote that encloses no cell, so each line is a row, "
                "and quotes are part of the texts."
            )
            return records
    try:
        records = _checked(_quoted(body, first, separator, spaced), names)
    except CellError as error:
        raise unfit or error from None
    if span := _rows_in_quotes(records, lines, separator, len(names)):
        what = f"quoted cell runs from line {span[0]} to line {span[1]}"
        lines_are_rows = False
        with suppress(CellError):
            lines_are_rows = bool(unquoted())
        if may_be_unquoted and len(names) > 1 and (unfit or lines_are_rows):
            raise unfit or CellError(
                span[0],
                f"a {what}, but each of these lines could also be a row. "
                "Save the table as JSON Lines or Parquet, or remove the quote",
            )
        if '"' not in header and (lines_are_rows or may_be_unquoted):
            notes.append(
                f"A {what}, so these lines are one row. If the quote is a stray one, remove it."
            )
    return records


def _stray_quote(body: list[str], separator: str) -> int | None:
    """The first line, from 0, with a quote that no writer of CSV would have put there."""
    text, ends = "".join(body), re.escape(separator) + r"\r\n"
    cell = rf'(?<![^{ends}])"[^"]*+(?:""[^"]*+)*+"(?![^{ends}])'
    sound = re.match(rf'(?:[^"]++|{cell})*+', text)
    if sound is None or sound.end() == len(text):
        return None
    return len(re.findall(r"\r\n?|\n", text[: sound.end()]))


def _quoted(body: list[str], first: int, separator: str, spaced: bool) -> Iterator[Record]:
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error:
        raise CellError(
            line,
            "a quote opens a cell here, but none closes it at the cell's end. Put a text that "
            'holds quotes in quotes, and write its own twice, as in "say ""hi"""',
        ) from None


def _checked(records: Iterable[Record], names: list[str]) -> list[Record]:
    width, kept = len(names), list[Record]()
    named = max(index + 1 for index, name in enumerate(names) if name)
    footer = None
    for line, cells in records:
        if len(cells) == width:
            if footer and filled(cells):
                raise footer
        elif filled(cells):
            problem = CellError(
                line,
                f"the row has {len(cells)} cells, but there are {width} columns. "
                "A cell that holds the separator or a line break needs quotes",
            )
            if len(cells) == 1 < named:
                footer = footer or problem
            elif footer or len(cells) < named or filled(cells[width:]):
                raise footer or problem
        if len(kept) * width > MAX_CELLS:
            raise CellError(line, f"the file is past the limit of {MAX_CELLS:,} cells")
        kept.append((line, cells))
    return kept


def _rows_in_quotes(
    records: list[Record], lines: list[str], separator: str, width: int
) -> tuple[int, int] | None:
    """The first and last line of a record of several lines, if both could be rows themselves."""
    starts = [line for line, _ in records]
    for first, after in zip(starts, [*starts[1:], len(lines) + 1], strict=False):
        ends = (first, after - 1)
        if after > first + 1 and all(lines[n - 1].count(separator) == width - 1 for n in ends):
            return ends
    return None
