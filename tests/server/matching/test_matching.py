import re

import networkx as nx
import numpy as np
import pytest
import torch
from graphs import is_true, matching, noisy_copy, random_graph, read_table, write_graphs
from kit import client_states, last_checkpoint, model_bytes, shared
from typer.testing import CliRunner

import fedlab
from fedlab.base.codec import leaves, pack
from fedlab.cli import app
from fedlab.clients.matching.features import propagate
from fedlab.clients.matching.graph import symmetric
from fedlab.clients.matching.orbits import exact_orbits
from fedlab.clients.site.keys import derive
from fedlab.server.matching.pair import Pair


@pytest.fixture
def two(tmp_path):
    return write_graphs(tmp_path, "alpha", "bravo")


def output(results, name="matches.csv"):
    return (results.folder / name).read_bytes()


def public(folder, *stems, attributes=False):
    base = shared(f"data/graphs/{folder}")
    tables = [base / f"{stem}.attrs.tsv" for stem in stems if attributes]
    graphs = [base / f"{stem}.edges" for stem in stems]
    return matching(*graphs, truth=base / "truth.tsv", attributes=tables)


@pytest.mark.parametrize(
    ("pair", "attributes", "refined", "features"),
    [
        ("yeast yeast0 yeast5", False, 0.79, 0.67),
        ("yeast yeast0 yeast15", False, 0.71, 0.47),
        ("yeast yeast0 yeast25", False, 0.63, 0.34),
        ("arenas5 g1 g2", False, 0.95, 0.86),
        pytest.param("acm-dblp g1 g2", False, 0.47, 0.18, marks=pytest.mark.long),
        pytest.param("acm-dblp g1 g2", True, 0.64, 0.59, marks=pytest.mark.long),
    ],
)
def test_accuracy_on_public_pairs(run, pair, attributes, refined, features):
    results = run(public(*pair.split(), attributes=attributes))
    hits = [line["hits_at_1"] for line in results.history]
    assert hits[1] >= features  # round 2 is where the mode `features` ends
    assert hits[-1] >= max(refined, max(hits) - 0.015)
    assert results.metrics["exchanges"] <= 60


def test_whitening_by_each_party_cancels_edges_that_one_graph_lacks_throughout(run, tmp_path):
    graph = nx.powerlaw_cluster_graph(200, 8, 0.5, seed=0)
    experiment = write_graphs(tmp_path, "alpha", "bravo", graph=graph, noise=0)
    nx.write_edgelist(noisy_copy(graph, "bravo", 0.15), tmp_path / "bravo.edges", data=False)
    pooled, own = (
        run(experiment, "rounds=1", f"matching.whitening={how}").metrics["hits_at_1"]
        for how in ("pooled", "own")
    )
    assert own > pooled + 0.1


def test_a_rewired_graph_does_not_match(run, tmp_path):
    graph = nx.read_edgelist(original := shared("data/graphs/yeast/yeast0.edges"))
    nx.double_edge_swap(graph, 40_000, max_tries=10**6, seed=0)
    nx.write_edgelist(graph, tmp_path / "rewired.edges")
    (tmp_path / "truth").write_text("".join(f"{node} {node}\n" for node in graph))
    results = run(matching(original, tmp_path / "rewired.edges", truth=tmp_path / "truth"))
    assert max(line["hits_at_1"] for line in results.history) < 0.01


def test_the_table_has_the_names_that_the_metrics_count(run, two):
    results = run(two, "matching.top_k=3")
    rows = read_table(results.folder / "matches.csv")
    assert list(rows[0]) == ["alpha", "bravo", "confidence"]
    right = sum(is_true(row["alpha"], row["bravo"]) for row in rows)
    assert right / 120 == results.metrics["match_accuracy"] > 0.9
    confidence = [float(row["confidence"]) for row in rows]
    assert (
        confidence == sorted(confidence, reverse=True) and 0 <= confidence[-1] < confidence[0] <= 1
    )
    candidates = read_table(results.folder / "candidates.csv")
    assert [row["rank"] for row in candidates] == ["1", "2", "3"] * 120
    first = sum(is_true(row["node"], row["candidate"]) for row in candidates[::3])
    assert first / 120 >= results.metrics["hits_at_1"] > 0.9
    assert results.metrics["edge_recovery"] > 3 * results.metrics["edge_recovery_chance"]


def test_neither_the_truth_nor_the_order_of_lines_changes_a_match(run, two, tmp_path):
    scored = run(two)
    lines = (tmp_path / "alpha.edges").read_text().splitlines()
    (tmp_path / "alpha.edges").write_text("\n".join(",".join(x.split()[::-1]) for x in lines[::-1]))
    blind = run(two, {"matching.truth": None})
    assert output(blind) == output(scored) and "hits_at_1" not in blind.metrics


def test_stages_one_to_three_do_not_depend_on_the_key(run, tmp_path):
    twins = nx.barabasi_albert_graph(150, 1, seed=0)  # a tree, whose many leaves tie
    experiment, runs = write_graphs(tmp_path, "alpha", "bravo", graph=twins), []
    for letter in "ab":
        (tmp_path / "secret").write_text(letter * 64)
        runs.append(
            run(experiment, "matching.mode=features", f"matching.secret_file={tmp_path / 'secret'}")
        )
    uploads = [last_checkpoint(results).state["features"][0] for results in runs]
    assert not np.allclose(*uploads, atol=1)
    assert output(runs[0]) == output(runs[1]) and len(runs[0].history) == 2
    assert runs[0].metrics == pytest.approx(runs[1].metrics, abs=1e-3)


def test_with_enough_steps_the_run_reaches_the_optimal_metric(run, two):
    state = last_checkpoint(run(two, "rounds=1")).state
    c, _ = Pair.from_tree(state["pairs"][0]).scatter(*state["features"])
    results = run(two, "rounds=2", "trust_region.steps=2000", "trust_region.tolerance=1e-5")
    m = results.state_dict()["metric.0-1"].numpy()
    np.testing.assert_allclose(m @ m.T, np.linalg.inv(c), atol=1e-3)
    assert results.metrics["trust_region_steps"] < 2000


def test_no_message_holds_a_secret_an_edge_list_or_a_name(run, two, tmp_path, messages):
    results = run(two, "matching.top_k=2", workers=2)
    assert len(messages) == 2 * (2 + results.metrics["exchanges"])
    everything = b"".join(map(pack, messages))
    assert not re.search(rb"(alpha|bravo)-\d", everything)
    for state in client_states(results).values():
        for secret in (state["secret"], state["seed"], derive(state["seed"], "part")):
            assert secret not in everything and secret.hex().encode() not in everything
    # All that parties send in bulk is a few real numbers for each node, or for the metric.
    arrays = [leaf for _, reply in messages for leaf in leaves(reply) if hasattr(leaf, "shape")]
    assert {(a.dtype.kind, a.shape) for a in arrays} == {
        ("f", (120, 45)),
        ("f", (45, 45)),
        ("f", (120, 128)),
    }
    assert max(len(list(leaves(reply))) for _, reply in messages) < 20

    # The features are turned and shuffled, and nothing else.
    graph = nx.read_edgelist(tmp_path / "alpha.edges")
    matrix = symmetric(np.array([[int(name[6:]) for name in edge] for edge in graph.edges]), 120)
    plain = propagate(matrix, np.log1p(exact_orbits(matrix)))
    sent = next(array for array in arrays if array.shape == (120, 45))
    lengths = [np.linalg.norm(rows, axis=1) for rows in (plain, sent)]
    np.testing.assert_allclose(*map(np.sort, lengths))
    assert (
        abs(np.corrcoef(lengths)[0, 1]) < 0.3 and not np.isin(sent.round(9), plain.round(9)).any()
    )


@pytest.mark.parametrize("order", [1, -1])
def test_five_nodes_against_eight(run, tmp_path, order):
    (tmp_path / "five.csv").write_text("a,b\nb,c\nc,a\nc,d\nd,=1+1\n")
    (tmp_path / "eight.csv").write_text("A,B\nB,C\nC,A\nC,D\nD,E\nF,G\nG,H\n")
    results = run(matching(*[tmp_path / "five.csv", tmp_path / "eight.csv"][::order]))
    rows = read_table(results.folder / "matches.csv")
    pairs = {row["eight"]: row["five"] for row in rows}
    assert len(rows) == 8 and {pairs["A"], pairs["B"]} == {"a", "b"}
    assert [pairs[name] for name in "CDEFGH"] == ["c", "d", "'=1+1", "", "", ""]
    assert any("not refined" in note for note in results.summary["notes"])


def test_three_graphs_give_one_consistent_table(run, tmp_path):
    names = "alpha", "bravo", "delta"
    results = run(write_graphs(tmp_path, *names), workers=2)
    rows = [[row[name] for name in names] for row in read_table(results.folder / "matches.csv")]
    listed = [name for row in rows for name in row if name]
    assert len(listed) == len(set(listed)) == 360
    assert sum(is_true(*row) for row in rows) > 110 and results.metrics["exchanges"] <= 60


@pytest.mark.parametrize("value", [lambda n: n * n, lambda n: f"kind {n % 7},{n % 5}"])
def test_attributes_tell_apart_what_structure_cannot(run, tmp_path, value):
    experiment = write_graphs(tmp_path, "alpha", "bravo", graph=nx.cycle_graph(35), noise=0)
    tables = [tmp_path / "alpha.tsv", tmp_path / "bravo.tsv"]
    for table in tables:
        table.write_text(
            "node\tx\n" + "".join(f"{table.stem}-{n}\t{value(n)}\n" for n in range(35))
        )
    assert run(experiment, "matching.mode=features").metrics["hits_at_1"] == 0
    assert run(experiment, {"matching.attributes": tables}).metrics["hits_at_1"] == 1
    own = run(experiment, {"matching.attributes": tables}, "matching.whitening=own", "rounds=1")
    assert own.metrics["hits_at_1"] == 1
    tables[1].write_text(tables[1].read_text().replace("\tx\n", "\ty\n"))
    with pytest.raises(fedlab.InputError, match="alpha lacks the attribute 'y'"):
        run(experiment, {"matching.attributes": tables})


def test_networkx_and_pyg_objects_run_and_repeat(run, tmp_path, monkeypatch):
    from torch_geometric.data import Data

    monkeypatch.setenv("FEDLAB_CACHE", str(tmp_path / "cache"))
    ring = nx.cycle_graph(20)
    data = Data(torch.eye(20), torch.tensor(list(ring.edges)).t())
    nx.set_node_attributes(ring, dict(enumerate(np.eye(20))), "x")
    ring.name = "ring"
    results = run(matching(ring, data, columns=["x"], mode="features"))
    rows = read_table(results.folder / "matches.csv")
    assert len(rows) == 20 and all(row["ring"] == row["graph1"] for row in rows)
    assert output(run(results.folder / "config.toml")) == output(results)


def test_sampled_graphlets_of_five_nodes_match_too(run, two):
    results = run(
        two, "matching.graphlet_size=5", "matching.orbits=sampled", "trust_region.steps=5"
    )
    assert results.state_dict()["metric.0-1"].shape == (219, 219)
    assert results.metrics["match_accuracy"] > 0.9


@pytest.mark.parametrize("stop", [1, 2, 5])
def test_a_resumed_run_has_the_same_bytes(run, two, stop):
    whole = run(two)
    resumed = fedlab.resume(run(two, f"rounds={stop}").folder, "rounds=9", quiet=True)
    assert output(resumed) == output(whole) and model_bytes(resumed) == model_bytes(whole)
    assert output(resumed, "metrics.jsonl") == output(whole, "metrics.jsonl")


def test_resume_can_raise_the_bar_but_not_change_a_graph(run, two, tmp_path):
    first = run(two)
    bar = float(read_table(first.folder / "matches.csv")[60]["confidence"]) + 1e-4
    strict = fedlab.resume(first.folder, f"matching.min_confidence={bar}", quiet=True)
    rows = read_table(first.folder / "matches.csv")
    assert 0 < sum(all(row.values()) for row in rows) == strict.metrics["matched"] <= 60
    nx.write_edgelist(noisy_copy(random_graph(), "alpha", 0.05), tmp_path / "alpha.edges")
    with pytest.raises(fedlab.InputError, match="not what this run started with"):
        fedlab.resume(first.folder, quiet=True)


def test_the_command_and_the_built_in_experiment(run, two, tmp_path):
    graphs = [str(path) for path in two["matching"]["graphs"]]
    options = ["--truth", str(tmp_path / "truth.csv"), "--out", str(tmp_path / "out"), "rounds=9"]
    result = CliRunner().invoke(app, ["match", *graphs, *options])
    assert result.exit_code == 0 and str(tmp_path / "out" / "matches.csv") in result.output
    assert output(fedlab.load(tmp_path / "out")) == output(run(two))
    assert CliRunner().invoke(app, ["match", graphs[0]]).exit_code == 2
    assert run("graph-matching").metrics["hits_at_1"] > 0.95


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"graphs": []}, "matching.graphs is missing"),
        ({"graphs": ["one"]}, "needs 2 to 16 files"),
        ({"graphs": ["no", "such"]}, "does not exist"),
        ({"graphs": [1, 2]}, "a path, a networkx graph"),
        ({"attributes": ["one"]}, "one file for each"),
        ({"columns": ["age"]}, "has no attribute 'age'"),
        ({"graphlet_size": 5, "orbits": "exact"}, "cannot be counted exactly"),
    ],
)
def test_bad_settings_are_refused_before_the_run(run, two, tmp_path, settings, message):
    with pytest.raises(fedlab.InputError, match=message):
        run(two, {"matching": settings}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
