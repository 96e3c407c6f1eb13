"""Lines above, below and among an edge list's edges that are no edges: counts, numbers, totals."""

import re

from .rows import MAX_TITLE_ROWS, Row, is_total, number

_COUNT = re.compile(r"[0-9]{1,12}")


def is_count_line(first: Row, rest: list[Row]) -> bool:
    """Whether a line states the nodes and edges below it: `N M`, `M N` or `N N M`."""
    counts = _counts(first)
    if not counts or not rest:
        return False
    sizes = {len(rest), 2 * len(rest), len(rest) / 2}  # each edge may be there in both directions
    if sizes.isdisjoint(counts):
        return False
    names = _names(rest)
    last = _largest(names)
    # An edge would be taken for counts only if both of its numbers happened to be exact.
    foreign = not names >= set(first.cells[:2])
    for nodes, edges in (counts, counts[::-1]):
        exact = nodes in (len(names), last, last + 1)
        if edges == len(rest) and (exact or (foreign and nodes >= len(names))):
            return True
        if edges in sizes and exact and foreign:
            return True
    return False


def is_adjacency_list(first: Row, rest: list[Row]) -> bool:
    """METIS's format: the counts, and then each node's neighbours on a line."""
    cells = sum(len(row.cells) for row in rest)
    return _counts(first) == (len(rest), cells / 2) and cells != 2 * len(rest)


def is_numbered(cells: list[str]) -> bool:
    """Whether the cells count from 0 or 1, as the header of columns without names does."""
    return len(cells) > 1 and any(
        all(cell == str(place) for place, cell in enumerate(cells, start)) for start in (0, 1)
    )


def stands_out(first: Row, rest: list[Row]) -> bool:
    """Whether a line of numbers is unlike the edges below: it may be counts that do not fit."""
    if not (counts := _counts(first)) or len(rest) < 3:
        return False
    names = _names(rest)
    last = _largest(names)
    return max(counts) > last + 1 or counts[0] == last + 1


def footer_length(rows: list[Row], ends: tuple[int, int]) -> int:
    """How many of the last lines are totals, or words below edges that are all numbers."""
    tail = min(MAX_TITLE_ROWS, len(rows) // 2)
    body = rows[: len(rows) - tail]
    numeric = all(has_numbers(row, ends) for row in body)
    for length, row in enumerate(rows[: len(body) - 1 : -1] if body else ()):
        words = {cell for cell in row.cells[:2] if number(cell) is None}
        remark = numeric and not any(has_numbers(row, (end,)) for end in ends)
        if not (remark or is_total(row.cells)):
            return length
        if any(not words.isdisjoint(cells) for _, cells in rows[: len(rows) - length - 1]):
            return length
    return tail


def has_numbers(row: Row, places: tuple[int, ...]) -> bool:
    return all(p < len(row.cells) and number(row.cells[p]) is not None for p in places)


def _counts(row: Row) -> tuple[int, int] | None:
    if len(row.cells) not in (2, 3) or not all(map(_COUNT.fullmatch, row.cells)):
        return None
    numbers = [*map(int, row.cells)]
    return numbers[0], numbers[-1] if numbers[0] == numbers[1] else numbers[1]


def _names(rows: list[Row]) -> set[str]:
    return {name for _, cells in rows for name in cells[:2]}


def _largest(names: set[str]) -> int:
    return max(map(int, filter(_COUNT.fullmatch, names)), default=-1)
