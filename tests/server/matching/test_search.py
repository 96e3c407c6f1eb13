import runpy

import networkx as nx
import numba
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fedlab.base.compiled import compiled
from fedlab.clients.matching.audit import edge_chance, edge_recovery
from fedlab.clients.matching.graph import symmetric
from fedlab.clients.matching.scoring import UNKNOWN, ranks
from fedlab.server.matching.assignment import assign, join
from fedlab.workloads.matching import search as searching
from fedlab.workloads.matching.search import Score, search, unit


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dense(x, y):
    q = cdist(x, y, "sqeuclidean")
    return -0.5 * np.log(q / q.mean() + 0.001)


def test_tiles_find_what_the_whole_matrix_holds(monkeypatch, rng):
    monkeypatch.setattr(searching, "_TILE_CELLS", 200)
    x, y = rng.normal(size=(30, 4)), rng.normal(size=(45, 4))
    sketches = [tuple(rng.normal(size=(n, 3)).astype("f4") for n in (30, 45)) for _ in range(2)]
    whole = 0.1 * dense(x, y) + sum(u @ v.T for u, v in sketches)
    found = search(Score(x, y, 0.1, sketches), 5, rng)
    np.testing.assert_array_equal(found.columns, np.argsort(-whole)[:, :5])
    for place in (0, 3):
        margins = []
        for row, column in enumerate(found.columns[:, place]):
            others = [*np.delete(whole[row], column), *np.delete(whole[:, column], row)]
            margins.append(whole[row, column] - max(others))
        np.testing.assert_allclose(
            found.margins(np.arange(30), np.full(30, place)), margins, atol=1e-4
        )


def test_a_clustered_search_finds_most_and_keeps_what_it_found(monkeypatch, rng):
    monkeypatch.setattr(searching, "EXHAUSTIVE_CELLS", 0)
    x, u = rng.normal(size=(3000, 4)), rng.normal(size=(3000, 64))
    sketches = [tuple(unit(u + 0.5 * rng.normal(size=u.shape)).astype("f4") for _ in range(2))]
    score, found, shares = Score(x, x, 0.1, sketches), None, []
    for _ in range(3):
        found = search(score, 5, rng, found and found.columns)
        shares.append((found.columns[:, 0] == np.arange(3000)).mean())
    assert 0.8 < shares[0] < shares[1] < shares[2] and shares[2] > 0.99
    assert all(len(set(row)) == 5 for row in found.columns.tolist())


def test_ties_count_against_the_matcher(rng):
    same, nodes = np.ones((100, 3)), np.arange(100)
    assert (ranks(search(Score(same, same), 11, rng), nodes, nodes) <= 10).sum() == 0


def test_ranks_are_among_all_nodes(rng):
    found = search(Score(np.zeros((1, 1)), np.arange(100.0)[:, None]), 11, rng)
    columns = np.array([0, 9, 10, 50, UNKNOWN])
    assert ranks(found, np.zeros(5, int), columns).tolist() == [1, 10, 11, np.inf, np.inf]


@pytest.mark.parametrize("shape", [(5, 8), (8, 5), (200, 200), (300, 120), (120, 300)])
@pytest.mark.parametrize("digits", [0, 8])  # with many ties, and with none
def test_the_assignment_is_as_heavy_as_the_dense_optimum(rng, shape, digits):
    found = search(Score(*(rng.normal(size=(n, 3)).round(digits) for n in shape)), 10, rng)
    matches, weights = assign(found), np.zeros((shape[0], shape[1] + 1))  # the last is column -1
    np.put_along_axis(weights, found.columns, np.maximum(found.scores, 0) ** 2, axis=1)
    best = weights[linear_sum_assignment(weights, maximize=True)].sum()
    assert weights[matches.rows, matches.columns].sum() == pytest.approx(best)
    assert len(set(matches.rows)) == len(set(matches.columns)) == len(matches.rows)


def test_a_closed_cycle_beats_a_contradiction():
    def matches(*triples):
        return tuple(np.array(part) for part in zip(*triples, strict=True))

    # Rows 0 close a cycle. Rows 1 do not: the weakest link would bring in a second row of graph 2.
    groups, confidence = join(
        {
            (0, 1): matches((0, 0, 0.6), (1, 1, 0.9)),
            (0, 2): matches((0, 0, 0.6), (1, 2, 0.3)),
            (1, 2): matches((0, 0, 0.6), (1, 1, 0.6)),
        },
        3,
    )
    assert groups.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert confidence == pytest.approx([0.6, 0.5])


def test_the_audit_finds_the_edges_that_rows_give_away_and_no_others(rng):
    nodes = np.arange(400)
    ring = symmetric(np.column_stack([nodes, (nodes + 1) % 400]), 400)
    circle = np.column_stack([np.cos(nodes * np.pi / 200), np.sin(nodes * np.pi / 200)])
    noise = rng.normal(size=(400, 8))
    assert edge_recovery(ring, circle, [], rng) == 1
    assert edge_recovery(ring, noise, [circle.astype("f4")], rng) == 1
    assert edge_recovery(ring, noise, [], rng) < 0.03


def test_the_chance_level_is_what_the_degrees_alone_give_away(rng):
    graph = nx.barabasi_albert_graph(800, 4, seed=0)
    degrees = np.array([degree for _, degree in graph.degree])
    # A node with d neighbours gets d guesses, each right with probability d / (n − 1).
    blind = (degrees**2).sum() / 799 / degrees.sum()
    assert blind > 1.8 * nx.density(graph)
    assert 0.9 * blind < edge_chance(symmetric(np.array(graph.edges), 800), True, rng) < 1.4 * blind


def test_loops_compile_where_no_cache_can_be_written(tmp_path, monkeypatch):
    # Files stand where numba would make its folders, which stops the superuser too.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "loop.py").write_text("def double(x):\n    return 2 * x\n")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    double = compiled(runpy.run_path(str(tmp_path / "loop.py"))["double"])
    assert double(21) == 42 and double.stats.cache_path is None
