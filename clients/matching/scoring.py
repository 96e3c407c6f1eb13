"""The true matches, and how a run is scored against them."""

from pathlib import Path

import numpy as np

from fedlab.core import InputError
from fedlab.workloads.matching.experiment import stem
from fedlab.workloads.matching.search import TIE, Candidates

from .margins import is_numbered
from .rows import MAX_TITLE_ROWS, Row, is_total, lines_text, read_rows, whole_names

ABSENT, UNKNOWN = -1, -2
"""A truth row has no node in a graph; or it names one that the graph lacks, which is a miss."""


def read_truth(
    path: Path,
    labels: list[str],
    rows_of: list[dict[str, int]],
    notes: list[str] | None = None,
    unknown: str = "counted as missed",
) -> np.ndarray:
    """For each true entity, its row in each graph. `unknown` is the fate of a strange name."""
    notes = [] if notes is None else notes
    rows, wanted = read_rows(path, notes), [label.casefold() for label in labels]
    columns, body = None, rows
    for place, (_, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        titles = [c if c in wanted else stem(Path(c)) for c in map(str.casefold, cells)]
        if set(wanted) <= set(titles):
            columns, body = [titles.index(label) for label in wanted], rows[place + 1 :]
            if place:
                notes.append(f"the pairs start below line {rows[place].line}.")
            break
    if columns is None:
        named = any(cell.casefold() in wanted for cell in rows[0].cells)
        if named or max(len(cells) for _, cells in rows) != len(labels):
            raise InputError(f"the header of {path} must name these graphs: {', '.join(labels)}.")
        columns = list(range(len(labels)))
        if _is_no_pair(rows[0], rows[1:], rows_of):
            notes.append(f"line {rows[0].line} is left out, as a header or a count.")
            body = rows[1:]
    if totals := {row.line for row in body if is_total(row.cells) and _is_strange(row, rows_of)}:
        notes.append(f"{lines_text(sorted(totals))} left out, for holding totals.")
        body = [row for row in body if row.line not in totals]
    truth = np.full((len(body), len(labels)), ABSENT)
    for graph, (column, own) in enumerate(zip(columns, rows_of, strict=True)):
        given = [place for place, row in enumerate(body) if any(row.cells[column : column + 1])]
        names = whole_names([body[place].cells[column] for place in given])
        truth[given, graph] = [own.get(name, UNKNOWN) for name in names]
        if (truth[:, graph] >= 0).sum() <= len(given) / 2:
            raise InputError(
                f"most names in column {column + 1} of {path} are not nodes of {labels[graph]}. "
                f"Check its header, which should name: {', '.join(labels)}."
            )
    if strange := [body[place].line for place in np.flatnonzero((truth == UNKNOWN).any(1))]:
        notes.append(f"{lines_text(strange)} {unknown}, for a name that its graph lacks.")
    _, first = np.unique(truth, axis=0, return_index=True)
    return truth[np.union1d(first, np.flatnonzero((truth == UNKNOWN).any(1)))]


def _is_no_pair(first: Row, rest: list[Row], rows_of: list[dict[str, int]]) -> bool:
    """A line of numbers may name nodes by accident. Then a later line has those nodes again."""
    names = [whole_names([cell])[0] for cell in first.cells]
    if not any(name in own for name, own in zip(names, rows_of, strict=False)):
        return True
    again = any(
        cells != first.cells and any(a == b for a, b in zip(cells, first.cells, strict=False))
        for _, cells in rest
    )
    return again and (is_numbered(first.cells) or str(len(rest)) in first.cells)


def _is_strange(row: Row, rows_of: list[dict[str, int]]) -> bool:
    """Whether it has a word that is no node's name."""
    words = [cell for cell in row.cells if any(map(str.isalpha, cell))]
    return any(all(word not in own for own in rows_of) for word in words)


def ranks(found: Candidates, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The rank of each true column among all, behind any that tie with it; infinite if unlisted."""
    listed = (found.columns[rows] == columns[:, None]) & ((rows >= 0) & (columns >= 0))[:, None]
    scores = found.scores[rows]
    own = scores[np.arange(len(rows)), listed.argmax(1)]
    return np.where(listed.any(1), (scores >= own[:, None] - TIE).sum(1), np.inf)


def are_among(rows: np.ndarray, columns: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each (row, column), whether it is one of `pairs`, which holds no negative number."""
    shift = 1 << 32
    return (columns >= 0) & np.isin(rows * shift + columns, pairs[:, 0] * shift + pairs[:, 1])
