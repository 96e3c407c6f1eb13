"""Exact counts of each node's 15 orbits in graphlets of up to 4 nodes, in Pržulj's numbering.

Triangles, 4-cycles and 4-cliques are enumerated. Degrees then give every pattern's count as a
subgraph, and subtracting the denser patterns that contain it leaves the induced count.
"""

import numpy as np
from scipy.sparse import csr_array

from fedlab.base.compiled import compiled

# How many times an orbit's pattern lies within each denser orbit's.
_WITHIN = {
    13: {14: 3},
    12: {14: 3},
    11: {13: 2, 14: 3},
    10: {12: 2, 13: 2, 14: 6},
    9: {12: 2, 14: 3},
    8: {12: 1, 13: 1, 14: 3},
    7: {11: 1, 13: 1, 14: 1},
    6: {9: 1, 10: 1, 12: 2, 13: 1, 14: 3},
    5: {8: 2, 10: 1, 11: 2, 12: 2, 13: 4, 14: 6},
    4: {8: 2, 9: 2, 10: 1, 12: 4, 13: 2, 14: 6},
    2: {3: 1},
    1: {3: 2},
}


def exact_orbits(adjacency: csr_array) -> np.ndarray:
    """An int64 array of nodes × 15."""
    order = np.argsort(np.diff(adjacency.indptr), kind="stable")
    ranked = adjacency[order][:, order].astype(np.int64)
    ranked.sort_indices()
    starts, ends = ranked.indptr.astype(np.int64), ranked.indices.astype(np.int64)
    d = np.diff(starts)
    higher = starts[:-1] + _lower_degrees(ranked)
    on_edge, diamond_tips, cliques = _triangles(starts, higher, ends)
    upper = csr_array((on_edge, ends, starts), shape=ranked.shape)

    def over_edges(matrix: csr_array, values: np.ndarray) -> np.ndarray:
        return matrix @ values + matrix.T @ values

    ones = np.ones_like(d)
    triangles, paths = over_edges(upper, ones) // 2, ranked @ (d - 1)
    triangle_pairs = csr_array((_pairs(on_edge), ends, starts), shape=ranked.shape)
    counts = [
        d,
        paths,
        _pairs(d),
        triangles,
        ranked @ paths - d * (d - 1) - 2 * triangles,
        (d - 1) * paths - 2 * triangles,
        ranked @ _pairs(d - 1),
        _pairs(d) * (d - 2) // 3,
        _cycles(starts, higher, ends),
        ranked @ triangles - 2 * triangles,
        over_edges(upper, d - 2),
        triangles * (d - 2),
        diamond_tips,
        over_edges(triangle_pairs, ones),
        cliques,
    ]
    for orbit, denser in _WITHIN.items():
        counts[orbit] = counts[orbit] - sum(times * counts[o] for o, times in denser.items())
    return np.column_stack(counts)[np.argsort(order)]


def exact_work(adjacency: csr_array) -> float:
    """About how many steps `exact_orbits` takes at most. The cliques dominate."""
    order = np.argsort(np.diff(adjacency.indptr), kind="stable")
    ranked = adjacency[order][:, order]
    return float(((np.diff(ranked.indptr) - _lower_degrees(ranked)) ** 3.0).sum() / 6)


def _pairs(count: np.ndarray) -> np.ndarray:
    return count * (count - 1) // 2


def _lower_degrees(ranked: csr_array) -> np.ndarray:
    rows = np.repeat(np.arange(ranked.shape[0]), np.diff(ranked.indptr))
    return np.bincount(rows[ranked.indices < rows], minlength=ranked.shape[0])


# Nodes are ranked by degree. Node v's neighbours of lower rank are ends[starts[v]:higher[v]], and
# the others ends[higher[v]:starts[v + 1]]. Few are higher, even around a hub.


@compiled
def _triangles(
    starts: np.ndarray, higher: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The triangles on each upward edge; each node's diamonds as a tip; and its 4-cliques."""
    nodes = len(higher)
    on_edge = np.zeros(len(ends), np.int64)
    tips, cliques = np.zeros(nodes, np.int64), np.zeros(nodes, np.int64)
    edge_to, in_common = np.full(nodes, -1), np.zeros(nodes, np.int64)
    common = np.zeros(nodes, np.int64)
    for counted in range(2):  # the tips need every edge's triangles first
        for u in range(nodes):
            for uv in range(higher[u], starts[u + 1]):
                edge_to[ends[uv]] = uv
            for uv in range(higher[u], starts[u + 1]):
                v, size = ends[uv], 0
                for vw in range(higher[v], starts[v + 1]):
                    w = ends[vw]
                    uw = edge_to[w]
                    if uw >= 0 and counted:
                        tips[u] += on_edge[vw] - 1
                        tips[v] += on_edge[uw] - 1
                        tips[w] += on_edge[uv] - 1
                    elif uw >= 0:
                        on_edge[uv] += 1
                        on_edge[uw] += 1
                        on_edge[vw] += 1
                        common[size], in_common[w] = w, 1
                        size += 1
                for place in range(size):
                    w, found = common[place], 0
                    for wx in range(higher[w], starts[w + 1]):
                        found += in_common[ends[wx]]
                        cliques[ends[wx]] += in_common[ends[wx]]
                    cliques[u] += found
                    cliques[v] += found
                    cliques[w] += found
                    in_common[w] = 0
            for uv in range(higher[u], starts[u + 1]):
                edge_to[ends[uv]] = -1
    return on_edge, tips, cliques


@compiled
def _cycles(starts: np.ndarray, higher: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each node's 4-cycles, with or without chords. A cycle is found from its highest node."""
    cycles, wedges = np.zeros(len(higher), np.int64), np.zeros(len(higher), np.int64)
    for v in range(len(higher)):
        for phase in range(3):  # count the wedges v-u-w, credit their middles, then their ends
            for vu in range(starts[v], higher[v]):
                u = ends[vu]
                for uw in range(starts[u], starts[u + 1]):
                    w = ends[uw]
                    if w >= v:
                        break
                    if phase == 0:
                        wedges[w] += 1
                    elif phase == 1:
                        cycles[u] += wedges[w] - 1
                    else:
                        closed = wedges[w] * (wedges[w] - 1) // 2
                        cycles[v] += closed
                        cycles[w] += closed
                        wedges[w] = 0
    return cycles
