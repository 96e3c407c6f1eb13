"""Finds the rows of a table that sum up other rows."""

import re
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from .cells import Coded, number

_SUM = r"(?:grand |sub-? ?)?totals?|sum|summe|gesamt\w*|totale|totaal"
_TOTAL = re.compile(rf"(?:{_SUM}) ?:?", re.IGNORECASE)
# These are totals only where the numbers bear it out, since "total hip" is a category.
_MAYBE = re.compile(
    rf"(?im)^ *(?:(?:{_SUM}|all|overall|mean|average)\b.{{0,40}}|.{{1,40}} (?:sub)?total:? *)$"
)
_HINTS = ("tota", "sum", "gesamt", "all", "mean", "average")
_MOST_CANDIDATES = 10_000


def find_totals(
    columns: Sequence[Coded], numbers: Callable[[], list[np.ndarray]]
) -> tuple[list[int], list[int]]:
    """The rows that are totals, and those that are only named so.

    `numbers` gives the columns of numbers, with NaN for other cells.
    """
    count = len(columns[0][1]) if columns else 0
    if count < 2:
        return [], []
    numbers, last = cache(numbers), count - 1
    named = _named_rows(columns)
    others = np.ones(count, bool)
    for _, _, rows in named:
        others[rows] = False
    breaks = np.flatnonzero(~others)

    def adds_up(row: int, averaged: bool) -> bool:
        start = breaks[at - 1] + 1 if (at := int(np.searchsorted(breaks, row))) else 0
        subtotal = not averaged and _sums_up(numbers(), row, slice(start, row))
        return subtotal or _sums_up(numbers(), row, others, averaged)

    totals, doubtful = set[int](), set[int]()
    for text, column, rows in named:
        at_an_end = len(rows) == 1 and (rows[0] == 0 or not others[rows[0] :].any())
        averaged = at_an_end and text.casefold().startswith(("mean", "average"))
        if all(adds_up(row, averaged) for row in rows):
            totals.update(rows)
        elif at_an_end and _TOTAL.fullmatch(text):
            if text.casefold().startswith("grand") or _is_unlike_a_row(columns, column, rows[0]):
                totals.update(rows)
            elif rows[0]:
                doubtful.update(rows)
    # A last row of sums may have no name, or the name of a category.
    suspect = not others[last] or any(not texts[codes[last]].strip() for texts, codes in columns)
    if suspect and count > 5 and _sums_up(numbers(), last, slice(0, last)):
        totals.add(last)
    return sorted(totals), sorted(doubtful - totals)


def numbers_of(columns: Sequence[Coded]) -> list[np.ndarray]:
    """The columns that are mostly numbers, under the decimal mark that reads more of them."""
    found = []
    for texts, codes in columns:
        readings = [np.array([number(text.strip(), mark) for text in texts]) for mark in ".,"]
        values = min(readings, key=lambda own: np.isnan(own).sum())[codes]
        if np.isfinite(values).mean() > 1 / 2:
            found.append(values)
    return found


def _named_rows(columns: Sequence[Coded]) -> list[tuple[str, int, list[int]]]:
    """Each text that may name a total, with its column and its rows."""
    found, room = [], _MOST_CANDIDATES
    for column, (texts, codes) in enumerate(columns):
        everything = "\n".join(texts).casefold()
        if not any(hint in everything for hint in _HINTS):
            continue
        counts = np.bincount(codes, minlength=len(texts))
        for index, text in enumerate(texts):
            if 0 < counts[index] <= min(room, len(codes) / 2) and _MAYBE.fullmatch(text):
                found.append((text.strip(), column, np.flatnonzero(codes == index).tolist()))
                room -= max(counts[index], 10)
    return found


def _sums_up(
    numbers: list[np.ndarray], row: int, over: slice | np.ndarray, averaged: bool = False
) -> bool:
    """Whether at least half of the row's numbers are sums of these rows, to rounding."""
    verdicts = []
    for values in numbers:
        if np.isfinite(values[row]):
            terms = values[over][np.isfinite(values[over])]
            total = terms.sum() / (max(len(terms), 1) if averaged else 1)
            close = abs(values[row] - total) <= 2e-3 * abs(total)
            verdicts.append(close and total != 0 and np.count_nonzero(terms) > 1)
    return any(verdicts) and verdicts.count(True) >= len(verdicts) / 2


def _is_unlike_a_row(columns: Sequence[Coded], column: int, row: int) -> bool:
    """Whether its name stands among numbers or dates, or it lacks a cell that all others have."""
    names = [text for text in columns[column][0] if text.strip()]
    if sum(text.strip()[0].isdigit() for text in names) >= max(len(names) / 2, 1):
        return True
    empty = [codes for texts, codes in columns if not texts[codes[row]].strip()]
    return any((codes == codes[row]).sum() == 1 for codes in empty)
