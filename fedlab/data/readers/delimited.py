"""CSV, TSV and their kin, as spreadsheets and people save them."""

import csv
import math
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from fedlab.base.errors import InputError
from fedlab.base.text import lines_of, read_rows_text

from ..table import MAX_COLUMNS, Column, Table, find_names, unread
from .cells import MISSING, CellError, Cells, number
from .dialect import SEPARATORS, find_separator, stated_separator

MAX_CELLS = 1 << 28

Record = tuple[int, list[str]]
"""A line number and the cells that start on that line."""

_SAMPLE = 60


def read_csv(
    path: Path,
    *,
    text_columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    verbatim: bool = False,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    missing: Sequence[str] | None = None,
    date_format: str | None = None,
) -> Table:
    """CSV or TSV. The separator, the decimal mark and the header are found from the content."""
    text, notes = read_rows_text(path), list[str]()
    first = next(lines_of(text), "").removesuffix("\n")
    if (stated := stated_separator(first)) is not None:
        text = text[len(first) :]
    separator = separator or stated or find_separator(text, _SAMPLE)
    try:
        names, start = _read_header(list(islice(_records(text, separator), _SAMPLE)), header, notes)
        lines, body = _clean_body(text, start, separator, names, notes)
    except CellError as error:
        raise InputError(f"{path}, line {error.row}: {error}.") from None
    del text
    cells = _parse_body(body, separator, len(names))
    del body
    for index, name in enumerate(names):
        if not name and _filled(cells[index][0].to_pylist()):
            if index:
                names[index] = f"column{index + 1}"
            else:  # the row numbers that pandas and R write
                notes.append("Left out the first column, which has no name.")
    kept = [index for index, name in enumerate(names) if name]
    as_text, skipped = set(find_names(text_columns, names)), unread(names, ignore, only)
    missing = () if verbatim else MISSING if missing is None else missing
    columns, values = [], np.empty((len(lines), len(kept)), order="F")
    marks, unclear = set[str](), []
    try:
        for place, index in enumerate(kept):
            if index in skipped:
                columns.append(Column(names[index]))
                values[:, place] = np.nan
                continue
            texts, rows = cells[index]
            own = Cells.of(names[index], texts.to_pylist(), rows, missing, verbatim)
            column, readings = _read_column(own, index in as_text, date_format, notes)
            columns.append(column)
            values[:, place] = next(iter(readings.values()))
            if len(readings) == 1:
                marks |= readings.keys() - {""}
            elif not np.array_equal(readings["."], readings[","], equal_nan=True):
                unclear.append((place, own, readings))
        for place, own, readings in unclear:
            values[:, place] = readings[decimal or _decimal_mark(own, marks, separator)]
    except CellError as error:
        raise InputError(f"{path}, line {lines[error.row]}: {error}.") from None
    notes = [f"{path.name}: {note}" for note in notes]
    return Table(values, columns, source=str(path), notes=notes, lines=np.array(lines, np.int64))


def _read_column(
    cells: Cells, as_text: bool, date_format: str | None, notes: list[str]
) -> tuple[Column, dict[str, np.ndarray]]:
    """The column, and its values by decimal mark; by "" where they show none."""
    if not as_text:
        if readings := cells.numbers():
            shows_mark = any("." in text or "," in text for text in cells.texts)
            return Column(cells.name), readings if shows_mark else {"": readings["."]}
        if (days := cells.dates(date_format)) is not None:
            return Column(cells.name), {"": days}
    column, codes = cells.categories(notes.append)
    return column, {"": codes}


def _decimal_mark(cells: Cells, seen: set[str], separator: str) -> str:
    """For a column of numbers such as 1.234, the mark that the rest of the file uses."""
    if len(seen) == 1:
        return next(iter(seen))
    if not seen and separator != ";" and not any("," in text for text in cells.texts):
        return "."
    raise cells.error(
        next(index for index, text in enumerate(cells.texts) if "." in text or "," in text),
        ', whose mark may set off decimals or thousands. Set data.decimal to "." or ","',
    )


def _split(line: int, row: str, below: Iterator[tuple[int, str]], separator: str) -> list[str]:
    """The cells of a row. A quoted cell may take further lines from `below`."""
    lines: Iterator[str] = chain([row], (more for _, more in below))
    if separator == " ":
        lines = (own.strip() + "\n" for own in lines)
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise CellError(line, f"a quote is misplaced, or a cell is too long ({error})") from None


def _records(text: str, separator: str) -> Iterator[Record]:
    for line, row in (numbered := enumerate(lines_of(text), 1)):
        if _filled(cells := _split(line, row, numbered, separator)):
            yield line, cells


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _numeric(cells: list[str]) -> list[bool]:
    return [any(not math.isnan(number(cell.strip(), mark)) for mark in ".,") for cell in cells]


def _read_header(
    sample: list[Record], header: bool | None, notes: list[str]
) -> tuple[list[str], int]:
    """The names of the columns, and the line of the first row."""
    if not sample:
        raise CellError(1, "the file is empty")
    if len(sample[0][1]) > MAX_COLUMNS:
        raise CellError(sample[0][0], f"there are more than {MAX_COLUMNS} columns")
    start = 0
    while start + 1 < len(sample) and _is_title(sample[start][1], sample[start + 1 :], header):
        start += 1
    (line, first), rest = sample[start], sample[start + 1 :]
    names = [" ".join(cell.split()) for cell in first]
    if header is None and not (header := not rest or _is_header(names, rest)):
        notes.append("It seems to have no header: its columns are column1, column2 and so on.")
    if not header:
        return [f"column{index + 1}" for index in range(len(first))], line
    if start:
        notes.append(f"Took line {line} for the header, and what is above it for a title.")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise CellError(line, f"two columns are named '{twice[0][:40]}'. Rename one")
    return names, rest[0][0] if rest else sys.maxsize


def _is_title(cells: list[str], below: list[Record], header: bool | None) -> bool:
    """Whether a line has too few cells to be the header or the first row."""
    filled, fullest = _filled(cells), max(_filled(row) for _, row in below)
    if filled == 1 < fullest:
        return header is not False or len(cells) == 1
    if header is False:
        return False
    wordy = [row for _, row in below[:10] if _filled(row) == fullest and not any(_numeric(row))]
    return (
        filled < fullest - (not cells[0].strip())
        and bool(wordy)
        and (filled <= fullest / 2 or any(any(_numeric(row)) for _, row in below[-3:]))
    )


def _is_header(names: list[str], rows: list[Record]) -> bool:
    """It is one unless its cells recur below, or it has numbers wherever the rows below do."""
    others = [row for _, cells in rows if (row := [cell.strip() for cell in cells]) != names]
    columns = zip(names, *(row for row in others if len(row) == len(names)), strict=True)
    recurring = [name in below for name, *below in columns if name and not name.isdigit()]
    if sum(recurring) > len(names) / 2:
        return False
    numeric = _numeric(names)
    counted = [name for name, is_number in zip(names, numeric, strict=True) if is_number]
    if not counted or (len(counted) > 2 and counted == [*map(str, range(len(counted)))]):
        return True
    below = _numeric(rows[0][1])
    return any(
        under and not own and name.casefold() not in MISSING
        for name, own, under in zip(names, numeric, below, strict=False)
    )


def _clean_body(
    text: str, start: int, separator: str, names: list[str], notes: list[str]
) -> tuple[array, bytearray]:
    """Each row's line, and the rows as strict CSV.

    Arrow counts no lines, takes no ragged row or space before a quote, and lets an unclosed quote
    pass. So any line that is not plainly a row is checked and written anew.
    """
    width, lines, body, last = len(names), array("i"), bytearray(b"\n"), ("", 0)
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    mark, longest = _arrow_separator(separator), csv.field_size_limit()
    footer: CellError | None = None
    numbered = islice(enumerate(lines_of(text), 1), start - 1, None)
    for line, row in numbered:
        first = row.partition(separator)[0].strip()
        plain = mark == separator and '"' not in row and len(row) < longest
        if not plain or row.count(separator) != width - 1 or first in ("", names[0]):
            cells = [cell.strip() for cell in _split(line, row, numbered, separator)]
            if not any(cells):
                continue
            if len(cells) < named or any(cells[width:]):
                problem = CellError(
                    line,
                    f"the row has {len(cells)} cells, but there are {width} columns. "
                    "A cell that holds the separator needs quotes",
                )
                if len(cells) > 1:
                    raise problem
                footer = footer or problem
                continue
            if (cells := (cells + [""] * width)[:width]) == names and not footer:
                continue  # files that were joined repeat their header
            first, row = (
                cells[0],
                mark.join(['"' + c.replace('"', '""') + '"' for c in cells]) + "\n",
            )
        if footer:
            raise footer
        if len(lines) * width > MAX_CELLS:
            raise CellError(line, f"the file is past the limit of {MAX_CELLS:,} cells")
        last = first, len(body)
        body += row.encode()
        lines.append(line)
    if footer:
        notes.append(f"Left out the text below the table, from line {footer.row}.")
    if last[0].casefold().rstrip(":") in ("total", "totals", "sum"):
        notes.append(f"Left out the totals in line {lines.pop()}.")
        del body[last[1] :]
    return lines, body


def _arrow_separator(separator: str) -> str:
    return separator if separator in SEPARATORS else ","


def _parse_body(body: bytearray, separator: str, width: int) -> list[tuple[Any, np.ndarray]]:
    """Each column's distinct cells as an Arrow array, and each row's position among them."""
    import pyarrow as pa
    from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

    types = {str(index): pa.dictionary(pa.int32(), pa.string()) for index in range(width)}
    table = read_csv(
        pa.py_buffer(body),
        # A row must fit in a block.
        ReadOptions(column_names=[*types], use_threads=False, block_size=min(len(body), 1 << 30)),
        ParseOptions(delimiter=_arrow_separator(separator), newlines_in_values=True),
        ConvertOptions(column_types=types),
        pa.system_memory_pool(),  # Arrow's own pool would keep its memory from NumPy
    )
    coded = (column.chunk(0) for column in table.combine_chunks(pa.system_memory_pool()).columns)
    return [(own.dictionary, np.from_dlpack(own.indices)) for own in coded]  # to_numpy loads pandas
