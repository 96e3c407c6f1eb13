"""Pairs that are known before the run: from a table in simulation, and by keys at real sites."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from fedlab.base import intersection
from fedlab.core import InputError

from .attributes import read_attributes, select
from .graph import Graph
from .rows import whole_names
from .scoring import read_truth

_NO_KEY = re.compile(r"\W*|none|unknown|missing")
"""Two sites that each wrote one of these once would get a false pair, and be sure of it."""


def read_known(
    path: Path, labels: list[str], rows_of: list[dict[str, int]], notes: list[str] | None = None
) -> np.ndarray:
    """Like the truth: for each known entity, its row in each graph, or a negative number."""
    table = read_truth(path, labels, rows_of, notes, unknown="left out")
    table = np.unique(np.maximum(table, -1), axis=0)
    for a, label in enumerate(labels):
        for b in set(range(len(labels))) - {a}:
            rows, counts = np.unique(known_pairs(table, a, b)[:, 0], return_counts=True)
            if (counts > 1).any():
                name = next(n for n, row in rows_of[a].items() if row == rows[counts.argmax()])
                raise InputError(
                    f"{path} gives '{name}' of {label} two partners in {labels[b]}. Keep one."
                )
    return table


def known_pairs(table: np.ndarray, a: int, b: int) -> np.ndarray:
    """The rows of two graphs' known pairs, in the same order whichever graph comes first."""
    ends = sorted((a, b))
    pairs = np.unique(table[(table[:, ends] >= 0).all(1)][:, ends], axis=0)
    return pairs if a < b else pairs[:, ::-1]


def read_keys(path: Path, graph: Graph, notes: list[str]) -> dict[bytes, int]:
    """A site's node for each key, such as an e-mail address, that other sites may have too."""
    row_of = {name: row for row, name in enumerate(graph.names)}
    # Here a column called `id` or `name` may well be the key, with numbers that nodes have too.
    _, columns = read_attributes(path, set(row_of), notes, node_titles=("node", "node_id"))
    if len(columns) != 1:
        raise InputError(f"{path} needs two columns: a node's name, and its key.")
    (cells,) = select(columns, None, path).values()
    given = {name: cell for name, cell in cells.items() if not _NO_KEY.fullmatch(cell)}
    keys = dict(
        zip(given, map(intersection.canonical, whole_names([*given.values()])), strict=True)
    )
    if not keys:
        notes.append("no node has a key.")
    users = Counter(keys.values())
    if shared := sum(count for count in users.values() if count > 1):
        notes.append(f"{shared:,} nodes are left out, for sharing a key with another.")
    if strange := len(keys.keys() - row_of.keys()):
        notes.append(f"{strange:,} names are left out, for not being nodes of the graph.")
    return {key: row_of[name] for name, key in keys.items() if users[key] == 1 and name in row_of}
