"""What a party computes from its graph: the features of stage 1 and the sketches of stage 4."""

import numpy as np
import torch
from scipy.sparse import csr_array

from fedlab.workloads.matching.experiment import Matching
from fedlab.workloads.matching.search import unit

from .graph import symmetric
from .orbits import exact_orbits, exact_work
from .sampler import sampled_orbits

MAX_EXACT_WORK = 2e10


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
