"""What a curious server can tell of a graph from its uploads: a lower bound on the leak."""

import numpy as np
from scipy.sparse import csr_array

from fedlab.workloads.matching.search import Score, search, unit

_NEAREST = 64
_NOISE_WIDTH = 16


def edge_recovery(
    adjacency: csr_array,
    white: np.ndarray,
    sketches: list[np.ndarray],
    rng: np.random.Generator,
) -> float:
    """The share of edges among the most similar pairs of rows, by the best of a few guesses.

    The attacker has the whitened features and the sketches, and is granted the degrees.
    """
    centred = white - white.mean(0)
    views = [Score(centred, centred), Score(unit(centred), unit(centred))]
    if sketches:
        parts = [(u / len(sketches), u) for u in sketches]
        views += [Score(centred, centred, weight, parts) for weight in (0.0, 0.1)]
    return max(_guess(adjacency, view, rng) for view in views)


def edge_chance(adjacency: csr_array, sketched: bool, rng: np.random.Generator) -> float:
    """What the same attack finds in noise. The degrees alone lift it above the density."""
    features, sketch = rng.standard_normal((2, adjacency.shape[0], _NOISE_WIDTH))
    return edge_recovery(adjacency, features, [sketch.astype(np.float32)] * sketched, rng)


def _guess(adjacency: csr_array, score: Score, rng: np.random.Generator) -> float:
    """As many guesses as edges: the closest pairs overall, or each node's closest."""
    found = search(score, _NEAREST + 1, rng)
    others = (found.columns >= 0) & (found.columns != np.arange(len(found.columns))[:, None])
    rows, places = np.nonzero(others)
    columns = found.columns[rows, places]
    right = np.asarray(adjacency[rows, columns]) > 0
    overall = np.argsort(-found.scores[rows, places], kind="stable")[: adjacency.nnz]
    by_node = others.cumsum(1)[rows, places] <= np.diff(adjacency.indptr)[rows]
    return int(max(right[overall].sum(), right[by_node].sum())) / max(adjacency.nnz, 1)
