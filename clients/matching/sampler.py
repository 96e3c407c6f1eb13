"""Unbiased estimates of each node's orbit counts in graphlets of up to 5 nodes.

A walk starts at a node with probability deg / 2|E|, and keeps adding the far end of a uniform
boundary edge. It reaches the set S with p(S) = Σ_v p(S−v) · e(v, S−v) / boundary(S−v), and adds
1 / (samples · p(S)) to the orbit of each member. Every prefix of a walk is a sample of its size.
"""

from functools import cache
from itertools import permutations

import numpy as np
from scipy.sparse import csr_array

from fedlab.base.compiled import compiled

ORBITS = {4: 15, 5: 73}

# Each graphlet's edges, and the orbits of its nodes 0, 1, ... in Pržulj's numbering.
GRAPHLETS = {
    "02 12": (1, 1, 2),
    "01 02 12": (3, 3, 3),
    "03 12 23": (4, 4, 5, 5),
    "03 13 23": (6, 6, 6, 7),
    "01 03 12 23": (8, 8, 8, 8),
    "03 12 13 23": (9, 10, 10, 11),
    "02 03 12 13 23": (12, 12, 13, 13),
    "01 02 03 12 13 23": (14, 14, 14, 14),
    "03 12 24 34": (15, 15, 16, 16, 17),
    "03 14 24 34": (18, 19, 19, 20, 21),
    "04 14 24 34": (22, 22, 22, 22, 23),
    "04 13 23 24 34": (24, 24, 25, 26, 26),
    "01 14 23 24 34": (27, 28, 29, 29, 30),
    "04 14 23 24 34": (31, 31, 32, 32, 33),
    "01 04 12 23 34": (34, 34, 34, 34, 34),
    "04 12 13 24 34": (35, 36, 37, 37, 38),
    "04 13 14 23 24 34": (39, 40, 40, 41, 42),
    "01 04 14 23 24 34": (43, 43, 43, 43, 44),
    "02 13 14 23 24 34": (45, 46, 47, 48, 48),
    "03 04 13 14 23 24": (49, 49, 49, 50, 50),
    "01 03 14 23 24 34": (51, 51, 52, 53, 53),
    "03 04 13 14 23 24 34": (54, 54, 54, 55, 55),
    "04 12 13 14 23 24 34": (56, 57, 57, 57, 58),
    "03 04 12 14 23 24 34": (59, 59, 60, 60, 61),
    "01 02 13 14 23 24 34": (62, 63, 63, 64, 64),
    "03 04 12 13 14 23 24 34": (65, 66, 66, 67, 67),
    "01 03 04 12 14 23 24 34": (68, 68, 68, 68, 69),
    "02 03 04 12 13 14 23 24 34": (70, 70, 71, 71, 71),
    "01 02 03 04 12 13 14 23 24 34": (72, 72, 72, 72, 72),
}

_BITS = np.array([number.bit_count() for number in range(32)])


def sampled_orbits(
    adjacency: csr_array, size: int, samples: int, rng: np.random.Generator
) -> np.ndarray:
    """A float array of nodes × 15, or × 73 for size 5. Orbit 0, the degree, is exact."""
    starts, ends = adjacency.indptr.astype(np.int64), adjacency.indices.astype(np.int64)
    counts = np.zeros((adjacency.shape[0], ORBITS[size]))
    _walk(starts, ends, size, samples, _orbit_table(), rng, counts)
    counts /= samples
    counts[:, 0] = np.diff(starts)
    return counts


@cache
def _orbit_table() -> np.ndarray:
    """By (the edges as bits, member), the member's orbit. Edge i < j has bit j (j − 1) / 2 + i."""
    table = np.zeros((1 << 10, 5), np.int64)
    for edges, orbits in GRAPHLETS.items():
        for places in permutations(range(len(orbits))):
            pairs = (sorted(places[int(end)] for end in edge) for edge in edges.split())
            table[sum(1 << (j * (j - 1) // 2 + i) for i, j in pairs), places] = orbits
    return table


@compiled
def _walk(
    starts: np.ndarray,
    ends: np.ndarray,
    size: int,
    samples: int,
    table: np.ndarray,
    rng: np.random.Generator,
    counts: np.ndarray,
) -> None:
    members, degrees, links = np.zeros(5, np.int64), np.zeros(5, np.int64), np.zeros(5, np.int64)
    p, boundary = np.zeros(32), np.zeros(32, np.int64)  # by subset of the members, as bits
    for _ in range(samples):
        new, shape, stubs = ends[int(rng.random() * len(ends))], 0, 0
        for j in range(size):
            members[j], degrees[j], links[j] = new, starts[new + 1] - starts[new], 0
            stubs += degrees[j]
            for i in range(j):
                low, high = starts[new], starts[new + 1] - 1
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if ends[middle] < members[i] else (low, middle)
                if ends[low] == members[i]:
                    links[i] |= 1 << j
                    links[j] |= 1 << i
                    shape |= 1 << (j * (j - 1) // 2 + i)
            p[1 << j], boundary[1 << j] = degrees[j] / len(ends), degrees[j]
            for older in range(1, 1 << j):
                subset = older | (1 << j)
                boundary[subset] = boundary[older] + degrees[j] - 2 * _BITS[links[j] & older]
                p[subset] = 0.0  # and so it stays if the subset is not connected
                for v in range(j + 1):
                    rest = subset & ~(1 << v)
                    if rest != subset and links[v] & rest:
                        p[subset] += p[rest] * _BITS[links[v] & rest] / boundary[rest]
            whole = (2 << j) - 1
            for i in range(j + 1 if j >= 2 else 0):
                counts[members[i], table[shape, i]] += 1 / p[whole]
            if j + 1 == size or boundary[whole] == 0:  # a stuck walk still counts as a sample
                break
            inside = True
            while inside:
                stub, i = int(rng.random() * stubs), 0
                while stub >= degrees[i]:
                    stub, i = stub - degrees[i], i + 1
                new, inside = ends[starts[members[i]] + stub], False
                for i in range(j + 1):
                    inside |= members[i] == new
