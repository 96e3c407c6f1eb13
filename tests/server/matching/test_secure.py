"""Whole runs in the secure mode, simulated."""

import re

import networkx as nx
import numpy as np
import pytest
from graphs import is_true, matching, random_graph, read_table, write_graphs
from kit import client_states, shared
from typer.testing import CliRunner

import fedlab
from fedlab.base.codec import pack
from fedlab.cli import app
from fedlab.clients.matching.secure import scores, steps
from fedlab.workloads.matching.secure import layout, plan

SECURE = "matching.mode=secure"


@pytest.fixture
def two(tmp_path):
    return write_graphs(tmp_path, "alpha", "bravo") | {"rounds": 4}


def output(results, name="matches.csv"):
    return (results.folder / name).read_bytes()


def yeast(other):
    folder = shared("data/graphs/yeast")
    return matching(folder / "yeast0.edges", folder / f"{other}.edges", truth=folder / "truth.tsv")


@pytest.mark.long
@pytest.mark.parametrize(("other", "least"), [("yeast5", 0.80), ("yeast25", 0.64)])
def test_accuracy_on_yeast(run, other, least):
    runs = [run(yeast(other), SECURE, f"seed={seed}").metrics for seed in range(5)]
    mean = {name: np.mean([one[name] for one in runs]) for name in runs[0]}
    assert mean["match_accuracy"] > least
    assert mean["edge_recovery"] < 1.2 * mean["edge_recovery_chance"]


@pytest.mark.long
def test_a_rewired_graph_does_not_match(run, tmp_path):
    graph = nx.read_edgelist(original := shared("data/graphs/yeast/yeast0.edges"))
    nx.double_edge_swap(graph, 40_000, max_tries=10**6, seed=0)
    nx.write_edgelist(graph, tmp_path / "rewired.edges")
    (tmp_path / "truth").write_text("".join(f"{node} {node}\n" for node in graph))
    results = run(
        matching(original, tmp_path / "rewired.edges", truth=tmp_path / "truth"),
        SECURE,
        "matching.repeats=2",
    )
    assert results.metrics["match_accuracy"] < 0.01 and results.metrics["agreement"] < 0.1


@pytest.mark.parametrize("source", ["ring", pytest.param("yeast", marks=pytest.mark.long)])
def test_the_audit_finds_the_edges_only_with_the_masks_off(run, source, tmp_path, monkeypatch):
    ring = nx.watts_strogatz_graph(200, 12, 0.1, seed=0)
    experiment = (
        yeast("yeast25")
        if source == "yeast"
        else write_graphs(tmp_path, "alpha", "bravo", graph=ring) | {"rounds": 4}
    )
    masked, real = run(experiment, SECURE).metrics, scores.mask
    monkeypatch.setattr(scores, "mask", lambda *given: 0 * real(*given))
    assert run(experiment, SECURE).metrics["edge_recovery"] > 0.6
    assert masked["edge_recovery"] == pytest.approx(masked["edge_recovery_chance"], rel=0.2)


def test_the_table_has_what_the_metrics_count_and_no_message_a_name_or_key(run, two, messages):
    results = run(two, SECURE, workers=2)
    rows = read_table(results.folder / "matches.csv")
    assert list(rows[0]) == ["alpha", "bravo", "confidence"]
    right = sum(is_true(row["alpha"], row["bravo"]) for row in rows)
    assert right / 120 == results.metrics["match_accuracy"] == results.metrics["hits_at_1"] > 0.9
    assert results.history[0]["match_accuracy"] < results.history[-1]["match_accuracy"]
    assert not results.summary["notes"]
    everything = b"".join(map(pack, messages))
    assert not re.search(rb"(alpha|bravo)-\d", everything)
    for state in client_states(results).values():
        assert not any(key in everything for key in (state["seed"], *state["links"].values()))


def test_a_holder_gets_the_signs_of_its_totals_once_a_round(run, two, messages):
    run(two, SECURE, "rounds=2")
    calls = [call for sent, _ in messages for call in (sent["body"] or {}).get("calls", ())]
    for party in range(2):
        asked = [c["each"][party][0] for c in calls if c["step"] == "choose" and party in c["each"]]
        assert sum(own["above"] is not None for own in asked) == 2 < len(asked)


def test_pieces_bound_the_messages_and_need_no_cache(run, two, messages, monkeypatch):
    monkeypatch.setattr(layout, "PIECE_PAIRS", 5000)
    cached = run(two, SECURE)
    calls = [call for sent, _ in messages for call in (sent["body"] or {}).get("calls", ())]
    shares = [c["each"][1][0]["shares"] for c in calls if c["step"] in ("more_scores", "compare")]
    assert 4000 < max(own.size for own in shares) <= 5000
    answer = steps.SecureSteps._answer

    def forgetful(self, *given):  # as where each message meets a new process
        self._unfinished.clear()
        self._features.clear()
        return answer(self, *given)

    monkeypatch.setattr(steps.SecureSteps, "_answer", forgetful)
    assert output(run(two, SECURE)) == output(cached) and cached.metrics["match_accuracy"] > 0.9


def test_three_graphs_give_one_table_however_they_share_exchanges(run, tmp_path, monkeypatch):
    names = "alpha", "bravo", "delta"
    experiment = write_graphs(tmp_path, *names) | {"rounds": 4}
    together = run(experiment, SECURE, workers=2)
    rows = [[row[name] for name in names] for row in read_table(together.folder / "matches.csv")]
    listed = [name for row in rows for name in row if name]
    assert len(listed) == len(set(listed)) == 360 and sum(is_true(*row) for row in rows) > 105
    links = [state["links"] for state in client_states(together).values()]
    assert len({key for own in links for key in own.values()}) == 3
    monkeypatch.setattr(plan, "BATCH_BYTES", 1)
    apart = run(experiment, SECURE)
    assert output(apart) == output(together)
    assert apart.metrics["exchanges"] > 2 * together.metrics["exchanges"]


def test_a_run_that_is_killed_or_extended_ends_with_the_same_bytes(run, two, tmp_path, monkeypatch):
    whole = run(two, SECURE)
    extended = fedlab.resume(run(two, SECURE, "rounds=2").folder, "rounds=4", quiet=True)
    answer = steps.SecureSteps._answer

    def dying(self, client, method):
        if client.round == 3 and method.__name__ == "choose":
            raise KeyboardInterrupt
        return answer(self, client, method)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps.SecureSteps, "_answer", dying)
        run(two, SECURE, "checkpoint_seconds=0", out=tmp_path / "killed")
    with pytest.raises(fedlab.InputError, match="lacks its last round"):
        fedlab.resume(tmp_path / "killed", "rounds=2", quiet=True)
    for resumed in (extended, fedlab.resume(tmp_path / "killed", "rounds=4", quiet=True)):
        assert output(resumed) == output(whole) and resumed.history == whole.history


@pytest.mark.parametrize("order", [1, -1])
def test_five_nodes_against_eight(run, tmp_path, order):
    (tmp_path / "five.csv").write_text("a,b\nb,c\nc,a\nc,d\nd,e\n")
    (tmp_path / "eight.csv").write_text("A,B\nB,C\nC,A\nC,D\nD,E\nF,G\nG,H\n")
    results = run(matching(*[tmp_path / "five.csv", tmp_path / "eight.csv"][::order]), SECURE)
    rows = read_table(results.folder / "matches.csv")
    assert sorted(row["eight"] for row in rows if row["eight"]) == list("ABCDEFGH")
    assert {row["five"]: row["eight"] for row in rows}["c"] == "C"


@pytest.mark.parametrize(
    "cells",
    [
        lambda n: [1990 + n],
        lambda n: [f"kind {n % 7}-{n % 5}"],
        lambda n: [3 * (n % 7 == k) for k in range(7)] + [int(n % 5 == k) for k in range(5)],
        lambda n: ["" if n % 6 == 0 else -n / 7],
    ],
    ids=["years", "categories", "counts", "negative and missing"],
)
def test_attributes_tell_apart_what_structure_cannot(run, tmp_path, cells):
    experiment = write_graphs(tmp_path, "alpha", "bravo", graph=nx.cycle_graph(35), noise=0)
    tables = [tmp_path / "alpha.tsv", tmp_path / "bravo.tsv"]
    for table in tables:
        lines = [["node", *(f"x{place}" for place in range(len(cells(0))))]]
        lines += [[f"{table.stem}-{n}", *cells(n)] for n in range(35)]
        table.write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
    results = run(experiment, SECURE, "rounds=3", {"matching.attributes": tables})
    assert results.metrics["match_accuracy"] == 1


def test_the_command_says_what_to_expect_and_the_other_modes_warn(two, tmp_path):
    graphs = [str(path) for path in two["matching"]["graphs"]]
    result = CliRunner().invoke(app, ["match", *graphs, "--secure", "--out", tmp_path / "out"])
    assert result.exit_code == 0 and "Warning" not in result.output
    said = re.search(r"about (\d+) MB of traffic, in (\d+) exchanges", result.output)
    summary = fedlab.load(tmp_path / "out").summary
    assert 0.5 < (summary["bytes_up"] + summary["bytes_down"]) / 1e6 / int(said[1]) < 1.2
    assert 0.4 < summary["metrics"]["exchanges"] / int(said[2]) < 1.2 and summary["rounds"] == 15
    result = CliRunner().invoke(app, ["match", *graphs, "rounds=1", "--out", tmp_path / "other"])
    assert re.search("Warning: in the mode `refined` .* can guess many edges", result.output)
    assert CliRunner().invoke(app, ["match", *graphs, "--secure", "--mode=features"]).exit_code == 2


def test_what_does_not_fit_is_refused_before_the_run(run, two, tmp_path):
    with pytest.raises(
        fedlab.InputError, match=r"up to 15,000 nodes.* about [\d,.]+ TB of traffic"
    ):
        run("secure-matching", "matching.generate.nodes=2000000")
    with pytest.raises(fedlab.InputError, match="ranks no candidates"):
        run(two, SECURE, "matching.top_k=3")
    nx.write_edgelist(nx.path_graph(15_001), tmp_path / "long.edges", data=False)
    nx.write_edgelist(random_graph(), tmp_path / "short.edges", data=False)
    with pytest.raises(fedlab.InputError, match=r"one has 15,001.* about [\d.]+ GB"):
        run(matching(tmp_path / "long.edges", tmp_path / "short.edges"), SECURE, out=tmp_path / "o")
    assert not (tmp_path / "o").exists()
