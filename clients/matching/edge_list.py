"""Edge lists as people save them."""

import re
from pathlib import Path

from fedlab.core import InputError

from .graph import RawGraph
from .margins import (
    footer_length,
    has_numbers,
    is_adjacency_list,
    is_count_line,
    is_numbered,
    stands_out,
)
from .rows import MAX_TITLE_ROWS, Row, is_total, lines_text, number, read_rows, whole_names

_END_TITLES = (
    ("source", "target"),
    ("src", "dst"),
    ("src", "dest"),
    ("source", "destination"),
    ("from", "to"),
    ("head", "tail"),
    ("start", "end"),
    ("parent", "child"),
)
_WEIGHT_TITLES = ("weight", "weights", "w", "value", "score", "count", "strength")
_DIMACS = re.compile(r"p (edge|edges|col|sp|max|min) \d+ \d+")
_TWINS = re.compile(r"(\w.+?)(1 \1 ?2|a \1 ?b|i \1 ?j|x \1 ?y)|u v|i j")  # node1, node2


def read_edge_list(path: Path, header: bool | None) -> RawGraph:
    notes: list[str] = []
    rows = read_rows(path, notes)
    if ".sif" in path.suffixes:
        return _from_sif(path, rows, notes)
    if any(_DIMACS.fullmatch(" ".join(cells)) for _, cells in rows[:1000]):
        raise InputError(f"{path} looks like DIMACS. Write only the two names on each line.")
    if header is None and is_adjacency_list(rows[0], rows[1:]):
        raise InputError(f"{path} looks like METIS. Write one edge on each line.")
    start, titles = _top(rows, header)
    if start:
        notes.append(f"the edges start at line {rows[min(start, len(rows) - 1)].line}.")
    rows = rows[start:]
    if header is not False and rows and is_count_line(rows[0], rows[1:]):
        notes.append(
            f"line {rows[0].line} counts the nodes and edges, and is left out. "
            "If it is an edge, set matching.header=false."
        )
        rows = rows[1:]
    elif header is None and not titles and _might_be_a_header(rows, path):
        notes.append(
            f"line {rows[0].line} is read as an edge. If it is a header, set matching.header=true."
        )
    if titles and _has_row_numbers(rows, len(titles) + 1):  # R's header has no cell above them
        notes.append("its first column has no title and counts the lines, so it is left out.")
        titles = ["", *titles]
    first, second, weight = _columns(titles)
    rows = _edges_alone(rows, titles, (first, second), notes)
    if first == 0 and _has_row_numbers(rows, 3) and not _named_ends(titles):
        notes.append(
            "its first column counts the lines, and is read as nodes. If it only numbers the "
            "rows, remove it, or head the two ends source and target."
        )
    widths = {len(cells) for _, cells in rows}
    ends, weights = list[str](), []
    for line, cells in rows:
        if len(cells) <= max(first, second) or not cells[first] or not cells[second]:
            raise InputError(f"{path}, line {line}: an edge needs the names of two nodes.")
        if len(widths) > 1 and not titles and _is_ragged(cells, max(widths)):
            raise InputError(
                f"{path}, line {line}: this line has {len(cells)} cells, and others have "
                f"{min(widths - {len(cells)})}. Write one edge on each line, and separate names "
                f"that hold spaces by commas or tabs."
            )
        ends += cells[first], cells[second]
        weights.append(number(cells[weight]) if weight is not None and weight < len(cells) else 1)
    if _is_a_matrix(rows):
        raise InputError(f"{path} looks like an adjacency matrix. Write one edge on each line.")
    graph = RawGraph(whole_names(ends), notes=notes)
    graph.drop_weightless(weights)
    return graph


def _from_sif(path: Path, rows: list[Row], notes: list[str]) -> RawGraph:
    """A line has a node, the kind of link, and its neighbours; or a node alone."""
    for line, cells in rows:
        if len(cells) == 2 or not all(cells):
            raise InputError(f"{path}, line {line}: SIF needs a node, a kind of link and a node.")
    ends = [name for _, cells in rows for other in cells[2:] for name in (cells[0], other)]
    return RawGraph(ends, [cells[0] for _, cells in rows], notes=notes)


def _edges_alone(
    rows: list[Row], titles: list[str], ends: tuple[int, int], notes: list[str]
) -> list[Row]:
    """Without the header's repeats and the footer. What is only doubtful stays, with a note."""
    if repeats := [line for line, cells in rows if cells == titles]:
        notes.append(f"{lines_text(repeats)} left out, for repeating the header.")
        rows = [row for row in rows if row.cells != titles]
    if footer := footer_length(rows, ends):
        notes.append(f"the edges end at line {rows[-footer - 1].line}. The rest is left out.")
        rows = rows[:-footer]
    wordy = [row for row in rows if not has_numbers(row, ends)]
    if len(wordy) > len(rows) / 4:  # words are names here
        wordy = [row for row in wordy if is_total(row.cells) or _named_ends(row.cells[:2])]
        if not wordy and len(rows) > 3 and _is_apart(rows[-1], rows[:-1], ends):
            wordy = rows[-1:]
    if wordy:
        notes.append(
            f"{lines_text([row.line for row in wordy])} unlike the rest, but read as an edge. "
            "If it is a title or a total, remove it."
        )
    return rows


def _is_apart(row: Row, others: list[Row], ends: tuple[int, int]) -> bool:
    own = {row.cells[end] for end in ends if end < len(row.cells)}
    return all(own.isdisjoint(cells[: max(ends) + 1]) for _, cells in others)


def _has_row_numbers(rows: list[Row], width: int) -> bool:
    wide = len(rows) > 3 and all(len(cells) >= width for _, cells in rows)
    return wide and is_numbered([cells[0] for _, cells in rows])


def _top(rows: list[Row], header: bool | None) -> tuple[int, list[str]]:
    """Where the edges start, and the header's cells if there is one."""
    if header is False:
        return 0, []
    start = 0
    for place, (_, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if _named_ends(cells):
            return place + 1, cells
        if not cells[0] and is_numbered(cells[1:]):  # a data frame's index and unnamed columns
            return place + 1, cells
    for place, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if is_count_line(row, rows[place + 1 :]):
            return place, []
        if _is_number(row.cells, 0) or _recurs(rows, place):
            break
    # Titles and a header stand out above numbers: numeric names, or a column of weights.
    body = rows[min(MAX_TITLE_ROWS + 1, len(rows) // 2) :]
    numeric = [c for c in range(3) if all(_is_number(cells, c) for _, cells in body)]
    widths = {len(cells) for _, cells in body}
    while start < len(rows) - len(body):
        cells = rows[start].cells
        words = any(c < len(cells) and not _is_number(cells, c) for c in numeric)
        prose = len(cells) not in widths and not _is_number(cells, len(cells) - 1)
        if not (len(cells) < 2 or words or prose) or _recurs(rows, start):
            break
        start += 1
    if start and len(rows[start - 1].cells) in widths and len(rows[start - 1].cells) > 1:
        return start, rows[start - 1].cells
    twins = _TWINS.fullmatch(" ".join(map(_plain, rows[start].cells[:2])))
    below = rows[start + 1 :]
    if is_count_line(rows[start], below):
        return start, []
    if is_numbered(rows[start].cells) and _is_apart(rows[start], below, (0, 1)):
        numeric_edges = sum(has_numbers(row, (0, 1)) for row in below)
        if numeric_edges < len(below) / 2:
            return start + 1, []
    if header or (twins and below and not _recurs(rows, start)):
        return start + 1, rows[start].cells
    return start, []


def _columns(titles: list[str]) -> tuple[int, int, int | None]:
    """The places of the two ends, and of the weight."""
    if not titles:
        return 0, 1, 2
    skipped = int(len(titles) > 2 and not titles[0])  # the index of a data frame
    first, second = _named_ends(titles) or (skipped, skipped + 1)
    plain = [_plain(title) for title in titles]
    weights = (plain.index(title) for title in _WEIGHT_TITLES if title in plain)
    return first, second, next(weights, None)


def _named_ends(cells: list[str]) -> tuple[int, int] | None:
    plain = [re.sub(r"(node|vertex)?(id|name)?$", "", _plain(cell), count=1) for cell in cells]
    for one, other in _END_TITLES:
        # In a title such as "Links from 2020 to 2024", the words do not stand side by side.
        if one in plain and other in plain:
            first, second = plain.index(one), plain.index(other)
            if one == "source" or (abs(first - second) == 1 and first < 2):
                return first, second
    return None


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _is_number(cells: list[str], column: int) -> bool:
    return column < len(cells) and number(cells[column]) is not None


def _recurs(rows: list[Row], place: int) -> bool:
    """Whether a row starts with a word that a later row has as a node."""
    words = {cell for cell in rows[place].cells[:2] if number(cell) is None}
    return len(rows[place].cells) > 1 and any(
        not words.isdisjoint(cells[:2]) for _, cells in rows[place + 1 :]
    )


def _might_be_a_header(rows: list[Row], path: Path) -> bool:
    if len(rows) < 2:
        return False
    if not _is_number(rows[0].cells, 0):
        return not _recurs(rows, 0)
    # Many an edge list starts with "0 1", so only a table's file or a lone name raises a doubt.
    if is_numbered(rows[0].cells):
        in_table = not {".csv", ".tsv"}.isdisjoint(map(str.lower, path.suffixes))
        return in_table or all(rows[0].cells[0] not in cells[:2] for _, cells in rows[1:])
    return stands_out(rows[0], rows[1:])


def _is_ragged(cells: list[str], widest: int) -> bool:
    """Only a weight may be there on some lines and missing on others."""
    return len(cells) > 2 and (widest > 3 or not _is_number(cells, 2))


def _is_a_matrix(rows: list[Row]) -> bool:
    square = len(rows) > 4 and len(rows[-1].cells) - len(rows) in (0, 1)
    return square and all(number(cell) is not None for cell in rows[-1].cells[1:])
