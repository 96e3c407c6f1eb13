from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from kit import shared

from fedlab.clients.matching import features
from fedlab.clients.matching.formats import read_graph
from fedlab.clients.matching.graph import Graph, symmetric
from fedlab.clients.matching.orbits import exact_orbits
from fedlab.clients.matching.sampler import sampled_orbits
from fedlab.workloads.matching.experiment import Matching

# Up to 4 nodes, the degrees within a graphlet identify it and each node's orbit.
ORBIT_BY_DEGREE = {
    (1, 1): {1: 0},
    (1, 1, 2): {1: 1, 2: 2},
    (2, 2, 2): {2: 3},
    (1, 1, 2, 2): {1: 4, 2: 5},
    (1, 1, 1, 3): {1: 6, 3: 7},
    (2, 2, 2, 2): {2: 8},
    (1, 2, 2, 3): {1: 9, 2: 10, 3: 11},
    (2, 2, 3, 3): {2: 12, 3: 13},
    (3, 3, 3, 3): {3: 14},
}


def adjacency(graph):
    return symmetric(np.array(graph.edges), len(graph))


def enumerated(graph):
    counts = np.zeros((len(graph), 15), int)
    for size in (2, 3, 4):
        for nodes in combinations(graph, size):
            if nx.is_connected(part := graph.subgraph(nodes)):
                degrees = dict(part.degree)
                for node, degree in degrees.items():
                    counts[node, ORBIT_BY_DEGREE[tuple(sorted(degrees.values()))][degree]] += 1
    return counts


def published(name, size):
    table = np.loadtxt(shared(f"data/graphs/{name}.orbits{size}.tsv"), np.int64, skiprows=1)
    graph = Graph.build(read_graph(shared(f"data/graphs/{name}.edges")), name)
    return graph.adjacency, table[np.argsort(table[:, 0])][[*map(int, graph.names)], 1:]


@pytest.mark.parametrize("density", [0.15, 0.4, 0.7, 1.0])
def test_exact_counts_equal_an_enumeration(density):
    graph = nx.gnp_random_graph(12, density, seed=1)
    np.testing.assert_array_equal(exact_orbits(adjacency(graph)), enumerated(graph))


@pytest.mark.parametrize(
    "name",
    ["yeast/yeast0", "yeast/yeast5", "yeast/yeast25", "arenas1/g1", "arenas1/g2", "arenas5/g2"],
)
def test_exact_counts_equal_the_published_ones(name):
    matrix, expected = published(name, 4)
    np.testing.assert_array_equal(exact_orbits(matrix), expected)


def test_a_large_star_does_not_overflow():
    assert exact_orbits(adjacency(nx.star_graph(2500)))[0, 7] == 2_601_042_500


def test_walks_stuck_in_small_components_bias_nothing():
    parts = [nx.gnp_random_graph(8, 0.6, seed=2), nx.complete_graph(3), *[nx.path_graph(2)] * 5]
    graph = nx.disjoint_union_all([*parts, nx.empty_graph(1)])
    estimate = sampled_orbits(adjacency(graph), 4, 400_000, np.random.default_rng(0))
    np.testing.assert_allclose(estimate, enumerated(graph), rtol=0.06)


@pytest.mark.parametrize(
    ("name", "size"), [("yeast/yeast0", 4), ("yeast/yeast0", 5), ("arenas1/g1", 5)]
)
def test_sampled_counts_converge_to_the_published_ones(name, size):
    matrix, expected = published(name, size)
    rng = np.random.default_rng(0)
    few, many = (sampled_orbits(matrix, size, samples, rng) for samples in (20_000, 2_000_000))
    error = [np.abs(counts - expected).sum() / expected.sum() for counts in (few, many)]
    assert error[1] < error[0] / 5  # 100 times the samples: about a tenth
    np.testing.assert_allclose(many.sum(0), expected.sum(0), rtol=0.1)
    # Orbits of one graphlet can have equal totals, so a mix-up shows only node by node.
    likeness = np.corrcoef(many.T, expected.T)[: many.shape[1], many.shape[1] :]
    assert (likeness.diagonal() > likeness.max(1) - 0.01).all()


def test_the_default_samples_only_where_exact_counting_is_too_much(monkeypatch):
    matrix, rng = adjacency(nx.complete_graph(30)), np.random.default_rng(0)
    assert features.orbit_counts(matrix, Matching(), rng).dtype == np.int64
    five = features.orbit_counts(matrix, Matching(graphlet_size=5), rng)
    np.testing.assert_array_equal(five[:, :15], exact_orbits(matrix))
    assert five[:, 72].mean() == pytest.approx(29 * 28 * 27 * 26 / 24)
    monkeypatch.setattr(features, "MAX_EXACT_WORK", 1000)
    assert features.orbit_counts(matrix, Matching(), rng).dtype == np.float64
    assert features.orbit_counts(matrix, Matching(orbits="exact"), rng).dtype == np.int64


def test_propagation_and_sketches_equal_their_dense_formulas():
    graph = nx.disjoint_union(nx.gnp_random_graph(20, 0.2, seed=3), nx.empty_graph(1))
    a, rng = nx.to_numpy_array(graph), np.random.default_rng(0)
    inverse = np.diag(1 / np.maximum(a.sum(1), 1))
    z, p = rng.normal(size=(21, 11)), inverse @ a
    np.testing.assert_allclose(
        features.propagate(adjacency(graph), z), np.hstack([z, p @ z, p @ p @ z])
    )

    def unit(rows):
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)

    anchors, codes, e = np.array([4, 0, 9]), rng.normal(size=(3, 6)), np.zeros((21, 6))
    e[anchors] = codes
    e = np.sqrt(inverse) @ e
    two_hops = a @ inverse @ a
    np.fill_diagonal(two_hops, 0)
    expected = unit(unit(a @ e) + 0.25 * unit(two_hops @ e))
    np.testing.assert_allclose(
        features.sketch(adjacency(graph), anchors, codes), expected, atol=1e-5
    )
