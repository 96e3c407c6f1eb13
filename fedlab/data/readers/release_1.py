"""Which lines of a CSV file release 1 took for the header and for totals.

A run that it started keeps these rules: one row more or less would change the whole split.
"""

import sys

from .cells import MISSING, Coded
from .header import Record, filled, numeric


def read_header(sample: list[Record], header: bool | None) -> tuple[list[str], int]:
    """The names of the columns, and the line at which the rows start."""
    start = 0
    while start + 1 < len(sample) and _is_title(sample[start][1], sample[start + 1 :], header):
        start += 1
    (line, first), rest = sample[start], sample[start + 1 :]
    names = [" ".join(cell.split()) for cell in first]
    if header is None:
        header = not rest or _is_header(names, rest)
    if not header:
        return [f"column{index + 1}" for index in range(len(first))], line
    after = line + 1 + sum(cell.count("\n") for cell in first)
    return names, min(after, rest[0][0] if rest else sys.maxsize)


def totals(cells: list[Coded]) -> list[int]:
    """The last row, if its first cell says so."""
    texts, codes = cells[0]
    last = texts[codes[-1]].strip().casefold().rstrip(":") if len(codes) else ""
    return [len(codes) - 1] if last in ("total", "totals", "sum") else []


def _is_title(cells: list[str], below: list[Record], header: bool | None) -> bool:
    own, fullest = filled(cells), max(filled(row) for _, row in below)
    if own == 1 < fullest:
        return header is not False or len(cells) == 1
    if header is False:
        return False
    wordy = [row for _, row in below[:10] if filled(row) == fullest and not any(numeric(row))]
    return (
        own < fullest - (not cells[0].strip())
        and bool(wordy)
        and (own <= fullest / 2 or any(any(numeric(row)) for _, row in below[-3:]))
    )


def _is_header(names: list[str], rows: list[Record]) -> bool:
    others = [row for _, cells in rows if (row := [cell.strip() for cell in cells]) != names]
    columns = zip(names, *(row for row in others if len(row) == len(names)), strict=True)
    recurring = [name in below for name, *below in columns if name and not name.isdigit()]
    if sum(recurring) > len(names) / 2:
        return False
    are_numbers = numeric(names)
    numbers = [name for name, is_number in zip(names, are_numbers, strict=True) if is_number]
    if not numbers or (len(numbers) > 2 and numbers == [*map(str, range(len(numbers)))]):
        return True
    return any(
        under and not own and name.casefold() not in MISSING
        for name, own, under in zip(names, are_numbers, numeric(rows[0][1]), strict=False)
    )
