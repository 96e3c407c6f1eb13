"""What a party computes from its graph: features of its nodes, and sketches of their anchors."""

import numpy as np
import torch
from scipy.sparse import csr_array

from fedlab.workloads.matching.experiment import Matching
from fedlab.workloads.matching.search import unit

from .graph import symmetric
from .orbits import exact_orbits, exact_work
from .sampler import sampled_orbits

MAX_EXACT_WORK = 2e10
UNEQUAL = 1.5
"""Past this ratio of sizes, the smaller graph is taken for a part of the larger."""
_FULL_DEGREE = 16


def orbit_counts(adjacency: csr_array, settings: Matching, rng: np.random.Generator) -> np.ndarray:
    exact = settings.orbits == "exact" or (
        settings.orbits == "auto" and exact_work(adjacency) <= MAX_EXACT_WORK
    )
    if exact and settings.graphlet_size == 4:
        return exact_orbits(adjacency)
    samples = settings.samples_per_node * adjacency.shape[0]
    counts = sampled_orbits(adjacency, settings.graphlet_size, samples, rng)
    if exact:
        counts[:, :15] = exact_orbits(adjacency)
    return counts


def propagate(adjacency: csr_array, z: np.ndarray) -> np.ndarray:
    """[Z, PZ, P²Z] with P = D⁻¹A: a linear GCN without weights, so comparable across graphs."""
    from torch_geometric.nn import SimpleConv  # seconds to import, and needed in one step only

    mean = SimpleConv(aggr="mean")
    edges = torch.from_numpy(np.array(adjacency.nonzero(), np.int64))
    hops = [torch.from_numpy(z.astype(np.float64))]
    for _ in range(2):  # a few columns at a time, since each edge gets a copy of them
        hops.append(torch.cat([mean(part, edges) for part in hops[-1].split(8, dim=1)], dim=1))
    return torch.cat(hops, dim=1).numpy()


def whitened_orbits(adjacency: csr_array, orbits: np.ndarray) -> np.ndarray:
    """[Z, PZ, P²Z] by its own mean and covariance, which cancels what all nodes gain or lose."""
    hops = [np.log1p(orbits, dtype=np.float64)]
    for _ in range(2):
        hops.append(adjacency @ hops[-1] / _degrees(adjacency))
    h = np.hstack(hops)
    values, vectors = np.linalg.eigh(np.cov(h, rowvar=False))
    return (h - h.mean(0)) @ ((vectors / np.sqrt(np.maximum(values, 0) + 0.01)) @ vectors.T)


def attribute_hops(adjacency: csr_array, counts: np.ndarray) -> list[np.ndarray]:
    """unit(√X), unit(√(ÂX)) and unit(√(Â²X)), with Â = D^−½ A D^−½."""
    scale, hops = _degrees(adjacency) ** -0.5, [counts]
    for _ in range(2):
        hops.append(scale * (adjacency @ (scale * hops[-1])))
    return [unit(np.sqrt(hop)) for hop in hops]


def is_larger(own: int, other: int) -> bool | None:
    """None for graphs of about the same size."""
    return own > other if max(own, other) > UNEQUAL * min(own, other) else None


def degree_column(adjacency: csr_array, larger: bool) -> np.ndarray:
    """A node of the larger graph with few edges is unlikely to be in the smaller graph at all."""
    degrees = np.minimum(_degrees(adjacency), _FULL_DEGREE)
    return np.log(degrees) / np.log(_FULL_DEGREE) if larger else np.ones_like(degrees)


def _degrees(adjacency: csr_array) -> np.ndarray:
    return np.maximum(np.diff(adjacency.indptr), 1.0)[:, None]


def sketch(adjacency: csr_array, anchors: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Which anchors lie one and two hops from each node, as a sum of the anchors' codes."""
    inverse = 1 / np.maximum(np.diff(adjacency.indptr), 1).astype(np.float32)[:, None]
    e = np.zeros((adjacency.shape[0], codes.shape[1]), np.float32)
    e[anchors] = codes * np.sqrt(inverse[anchors])
    one_hop = adjacency @ e
    # Without the walks that return, or a wrong anchor would confirm itself.
    two_hops = adjacency @ (inverse * one_hop) - (adjacency @ inverse) * e
    return unit(unit(one_hop) + 0.25 * unit(two_hops))


def compile_features(settings: Matching) -> None:
    """Load all that stage 1 needs, by running it on a triangle."""
    triangle = symmetric(np.array([[0, 1], [1, 2], [2, 0]]), 3)
    few = settings.model_copy(update={"samples_per_node": 1})
    propagate(triangle, orbit_counts(triangle, few, np.random.default_rng(0)))
