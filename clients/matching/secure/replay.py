"""In simulation: the referee's reading of the server's state, with both holders' keys in hand."""

import numpy as np
from scipy.sparse import csr_array

from fedlab.core import Tree
from fedlab.workloads.matching.experiment import MatchingExperiment
from fedlab.workloads.matching.search import unit
from fedlab.workloads.matching.secure.layout import RING_BITS
from fedlab.workloads.matching.secure.plan import BUCKETS

from ...site.keys import Channel
from ..audit import edge_recovery
from ..known import known_pairs
from ..party import simulated_credentials
from .holder import NO_NODES, nodes_left, slot_nodes
from .link import Link, shared_key
from .vectors import starts_with_sketch


class Replay:
    """Nodes are numbered as in their graph."""

    def __init__(
        self,
        experiment: MatchingExperiment,
        seeds: list[bytes],
        nodes: list[int],
        known: np.ndarray,
    ) -> None:
        self._matchings, self._nodes = experiment.matchings(), nodes
        self._known = known
        credentials = simulated_credentials(experiment.matching)
        channels = [Channel(party, seed, credentials) for party, seed in enumerate(seeds)]
        self._links = {}
        for index, (a, b, repeat) in enumerate(self._matchings):
            shared = shared_key(channels[a], b, channels[b].public_key)
            for party in (a, b):
                self._links[index, party] = Link.of(party, (a, b, repeat), shared, seeds[party])

    def matched(self, state: Tree, index: int, party: int) -> np.ndarray:
        """A party's nodes that the latest round matched, by slot."""
        link, found = self._links[index, party], NO_NODES
        for one in state["passes"][index]:
            left = self._left(index, party, found)
            found = np.append(found, slot_nodes(link.open(one), left, one["slots"][link.side]))
        return found

    def audit(
        self, state: Tree, party: int, adjacency: csr_array, rng: np.random.Generator
    ) -> tuple[float, float]:
        """`edge_recovery` from a party's masked vectors, and from uniform noise of their shape."""
        seen = state["seen"][party]
        order = self._links[seen["matching"], party].open(seen["header"]).order()
        nodes = self._left(seen["matching"], party, NO_NODES)[order]
        among = adjacency[nodes][:, nodes].sorted_indices()
        a, b, _ = self._matchings[seen["matching"]]
        sizes, known = (self._nodes[a], self._nodes[b]), self._nodes[party] - len(nodes)
        is_sketched = seen["header"]["number"][1] > 1 or starts_with_sketch(known, sizes)
        buckets = min(BUCKETS, *sizes) if is_sketched else 0
        noise = rng.integers(1 << RING_BITS, size=seen["vectors"].shape, dtype=np.uint32)
        return _attack(among, seen["vectors"], buckets, rng), _attack(among, noise, buckets, rng)

    def _left(self, index: int, party: int, found: np.ndarray) -> np.ndarray:
        a, b, _ = self._matchings[index]
        known = known_pairs(self._known, a, b)[:, (a, b).index(party)]
        return nodes_left(self._nodes[party], known, found)


def _attack(
    adjacency: csr_array, sent: np.ndarray, buckets: int, rng: np.random.Generator
) -> float:
    """The attack on the other modes, with the numbers read as if they had no mask."""
    half = 1 << (RING_BITS - 1)
    signed = ((sent[:, :-2] + half) % (2 * half)).astype(np.float32) - half
    sketches = [unit(signed[:, :buckets])] if buckets else []
    return edge_recovery(adjacency, signed[:, buckets:].astype(float), sketches, rng)
