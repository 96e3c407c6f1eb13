"""From candidates to one-to-one matches, and from pairs of graphs to groups across all."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedlab.base.compiled import compiled
from fedlab.workloads.matching.search import Candidates

CANDIDATES = 10
NO_PAIRS = np.zeros((0, 2), np.int64)


class Matches(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    margins: np.ndarray
    scores: np.ndarray


def assign(found: Candidates, known: np.ndarray = NO_PAIRS) -> Matches:
    """The one-to-one matching of most weight. A row may stay unmatched, which weighs 0.

    A weight is the square of the score, so that two poor matches do not displace a good one.
    The `known` pairs are matched whatever their scores, with a margin of infinity.
    """
    weights = np.maximum(found.scores[:, :CANDIDATES], 0).astype(float) ** 2
    weights[known[:, 0]] = weights[np.isin(found.columns[:, :CANDIDATES], known[:, 1])] = 0
    chosen = _heaviest(
        found.columns[:, :CANDIDATES].astype(np.int64), weights, len(found.column_rows)
    )
    rows = np.flatnonzero(chosen < len(found.column_rows))
    columns = chosen[rows]
    places = (found.columns[rows] == columns[:, None]).argmax(1)
    made = rows, columns, found.margins(rows, places), found.scores[rows, places]
    certain = np.full(len(known), np.inf, np.float32)
    return Matches(*map(np.append, made, (*known.T, certain, certain)))


def compile_assignment() -> None:
    _heaviest(np.zeros((1, 1), np.int64), np.ones((1, 1)), 1)


@compiled
def _heaviest(columns: np.ndarray, weights: np.ndarray, width: int) -> np.ndarray:
    """Each row's column, or width + row for none, by shortest augmenting paths.

    SciPy's sparse solver is quadratic in the rows, even where every path is short.
    """
    n = len(columns)
    chosen, owner, before = np.full(n, -1), np.full(width + n, -1), np.full(width + n, -1)
    profit, price = np.zeros(n), np.zeros(width + n)  # profit + price ≥ weight, on every edge
    distance, settled = np.full(width + n, np.inf), np.zeros(width + n, np.bool_)
    for start in range(n):
        # Of equally near columns a free one comes first, which ends the search among twins.
        heap, reached = [(np.inf, True, -1)], [width + start]
        row, length = start, 0.0
        while row >= 0:
            for place in range(-1, columns.shape[1]):
                column = width + row if place < 0 else columns[row, place]
                weight = 0.0 if place < 0 else weights[row, place]
                if (place < 0 or weight > 0) and not settled[column]:
                    through = length + profit[row] + price[column] - weight
                    if through < distance[column]:
                        distance[column], before[column] = through, row
                        reached.append(column)
                        heapq.heappush(heap, (through, owner[column] >= 0, column))
            length, _, column = heapq.heappop(heap)
            while settled[column]:
                length, _, column = heapq.heappop(heap)
            settled[column], row = True, owner[column]
        profit[start] = -length
        for other in reached:
            if settled[other] and other != column:
                price[other] += length - distance[other]
                profit[owner[other]] -= length - distance[other]
            distance[other], settled[other] = np.inf, False
        while column >= 0:
            row = owner[column] = before[column]
            chosen[row], column = column, chosen[row]
    return chosen


def join(
    matches: Mapping[tuple[int, int], tuple[np.ndarray, np.ndarray, np.ndarray]], graphs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Groups with at most one row of each graph (-1 for none), and their confidences, surest first.

    `matches` holds (rows, columns, confidences). Known pairs, whose confidence is 1, are joined
    first, then those that close a cycle through a third graph. One that contradicts a group is
    dropped. A group is as sure as the mean over its pairs, where one not matched directly counts 0.
    """
    if graphs == 2:
        rows, columns, confidence = matches[0, 1]
        groups = np.column_stack([rows, columns])
    else:
        groups, confidence = _groups(matches, graphs)
    order = np.argsort(-confidence, kind="stable")
    return groups[order], confidence[order]


def _groups(
    matches: Mapping[tuple[int, int], tuple[np.ndarray, np.ndarray, np.ndarray]], graphs: int
) -> tuple[np.ndarray, np.ndarray]:
    Node = tuple[int, int]
    links: dict[Node, dict[Node, float]] = defaultdict(dict)
    for (a, b), own in matches.items():
        for row, column, sure in zip(*(part.tolist() for part in own), strict=True):
            links[a, row][b, column] = links[b, column][a, row] = sure
    ranked = sorted(
        (sure < 1, -len(links[u].keys() & links[v].keys()), -sure, u, v)
        for u, near in links.items()
        for v, sure in near.items()
        if u < v
    )
    group_of = {node: dict([node]) for node in links}
    for *_, u, v in ranked:
        if group_of[u].keys().isdisjoint(group_of[v]):
            group_of[u].update(group_of[v])
            group_of |= dict.fromkeys(group_of[v].items(), group_of[u])
    groups = [g for node, g in sorted(group_of.items()) if len(g) > 1 and node == min(g.items())]
    confidence = [
        np.mean([links[u].get(v, 0.0) for u in group.items() for v in group.items() if u < v])
        for group in groups
    ]
    table = [[group.get(graph, -1) for graph in range(graphs)] for group in groups]
    return np.array(table, int).reshape(-1, graphs), np.array(confidence)
