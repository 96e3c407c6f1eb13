"""Edge lists as people save them."""

import re
from pathlib import Path

from fedlab.core import InputError

from .graph import RawGraph
from .rows import MAX_TITLE_ROWS, Row, number, read_rows, whole_names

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
_TWINS = re.compile(r"(\w.+?)(1 \1 ?2|a \1 ?b|i \1 ?j|x \1 ?y)|u v|i j")  # node1, node2


def read_edge_list(path: Path, header: bool | None) -> RawGraph:
    rows, notes = read_rows(path), []
    if ".sif" in path.suffixes:  # a node, the kind of link, and its neighbours
        ends = [name for _, cells in rows for other in cells[2:] for name in (cells[0], other)]
        return RawGraph(ends, [cells[0] for _, cells in rows])
    start, titles = _top(rows, header)
    if start:
        notes.append(f"the edges start at line {rows[min(start, len(rows) - 1)].line}.")
    elif header is None and _might_be_a_header(rows):
        notes.append(
            f"line {rows[0].line} is read as an edge. If it is a header, set matching.header=true."
        )
    first, second, weight = _columns(titles)
    widths = {len(cells) for _, cells in rows[start:]}
    ends, weights = [], []
    for line, cells in rows[start:]:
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
    if _is_a_matrix(rows[start:]):
        raise InputError(f"{path} looks like an adjacency matrix. Write one edge on each line.")
    graph = RawGraph(whole_names(ends), notes=notes)
    graph.drop_weightless(weights)
    return graph


def _top(rows: list[Row], header: bool | None) -> tuple[int, list[str]]:
    """Where the edges start, and the header's cells if there is one."""
    if header is False:
        return 0, []
    start = 0
    for place, (_, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if _named_ends(cells):
            return place + 1, cells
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
    if header or (twins and len(rows) > start + 1 and not _recurs(rows, start)):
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


def _might_be_a_header(rows: list[Row]) -> bool:
    return len(rows) > 1 and not _is_number(rows[0].cells, 0) and not _recurs(rows, 0)


def _is_ragged(cells: list[str], widest: int) -> bool:
    """Only a weight may be there on some lines and missing on others."""
    return len(cells) > 2 and (widest > 3 or not _is_number(cells, 2))


def _is_a_matrix(rows: list[Row]) -> bool:
    square = len(rows) > 4 and len(rows[-1].cells) - len(rows) in (0, 1)
    return square and all(number(cell) is not None for cell in rows[-1].cells[1:])
