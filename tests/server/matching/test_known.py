"""Known pairs and the probability of a match, in every mode that has them."""

import networkx as nx
import numpy as np
import pytest
from graphs import is_true, matching, noisy_copy, random_graph, read_table, write_graphs
from kit import shared
from scipy.special import expit

import fedlab
from fedlab.server.matching.assignment import join
from fedlab.server.matching.probability import CALIBRATIONS, Found, result

QUICK = "trust_region.steps=3", "rounds=4"


def write_known(folder, *lines):
    (path := folder / "known.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    return {"matching.known": path}


def pairs(numbers, names=("alpha", "bravo")):
    return [names, *([f"{name}-{number}" for name in names] for number in numbers)]


@pytest.mark.parametrize("mode", ["secure", "refined"])
def test_known_pairs_match_what_structure_alone_cannot(run, tmp_path, mode):
    regular = nx.random_regular_graph(4, 80, seed=0)  # nearly all its nodes look alike
    experiment = write_graphs(tmp_path, "alpha", "bravo", graph=regular, noise=0.04)
    settings = f"matching.mode={mode}", "trust_region.steps=3", "rounds=6"
    assert run(experiment, *settings).metrics["match_accuracy"] < 0.3
    results = run(experiment, *settings, write_known(tmp_path, *pairs(range(20))))
    assert results.metrics["match_accuracy"] > 0.85 and results.metrics["known_pairs"] == 20


@pytest.mark.parametrize("mode", ["secure", "refined", "features"])
def test_known_pairs_are_kept_and_left_out_of_the_scores(run, tmp_path, mode):
    experiment = write_graphs(tmp_path, "alpha", "bravo")
    given = [
        *pairs(range(10)),
        ["alpha-10", "bravo-11"],
        ["alpha-0", "bravo-0"],
        ["gone", "bravo-5"],
    ]
    results = run(experiment, f"matching.mode={mode}", *QUICK, write_known(tmp_path, *given))
    rows = read_table(results.folder / "matches.csv")
    sure = {(row["alpha"], row["bravo"]) for row in rows if row["confidence"] == "1.0000"}
    assert sure == {*map(tuple, given[1:12])}
    guessed = [row for row in rows[11:] if row["alpha"] and row["bravo"]]
    right = sum(is_true(row["alpha"], row["bravo"]) for row in guessed)
    assert results.metrics["match_accuracy"] == right / 108 > 0.6  # 10 and 11 cannot be found
    assert results.metrics["match_precision"] == right / len(guessed)
    assert any("known.csv: line 14 is left out" in note for note in results.summary["notes"])


@pytest.mark.parametrize("mode", ["secure", pytest.param("refined", marks=pytest.mark.long)])
def test_three_graphs_with_a_partial_table_and_two_runs(run, tmp_path, mode):
    names = "alpha", "bravo", "delta"
    experiment = write_graphs(tmp_path, *names, graph=random_graph(60))
    given = write_known(tmp_path, *pairs(range(3), names), ["", "bravo-7", "delta-7"])
    results = run(experiment, f"matching.mode={mode}", *QUICK, given, "matching.repeats=2")
    rows = read_table(results.folder / "matches.csv")
    assert list(rows[0]) == [*names, "confidence", "probability"]
    assert {row["alpha"] for row in rows if row["probability"] == "1.0000"} == {
        f"alpha-{number}" for number in range(3)
    }
    assert results.metrics["known_pairs"] == 10 and results.metrics["match_accuracy"] > 0.8


def test_one_known_pair_does_not_drown_the_features(run, tmp_path):
    experiment = write_graphs(tmp_path, "alpha", "bravo") | {"rounds": 1}
    none, one = (
        run(experiment, "matching.mode=secure", given).metrics["match_accuracy"]
        for given in ({}, write_known(tmp_path, *pairs([50])))
    )
    assert one > none - 0.1 > 0.6


def test_a_table_may_know_everything_but_not_contradict_itself(run, tmp_path):
    experiment = write_graphs(tmp_path, "alpha", "bravo", graph=nx.cycle_graph(12), noise=0)
    given = write_known(tmp_path, *pairs(range(12)))
    results = run(experiment, "matching.mode=secure", "matching.repeats=2", given)
    assert results.metrics["matched"] == 12 and "match_accuracy" not in results.metrics
    given = write_known(tmp_path, *pairs(range(3)), ["alpha-1", "bravo-5"])
    with pytest.raises(fedlab.InputError, match="gives 'alpha-1' of alpha two partners in bravo"):
        run(experiment, given)


def test_a_known_pair_is_joined_before_a_cycle_that_contradicts_it():
    links = {(0, 1): (0, 0, 1.0), (0, 2): (0, 0, 0.7), (0, 3): (0, 0, 0.7)}
    links |= {(1, 2): (1, 0, 0.7), (1, 3): (1, 0, 0.7), (2, 3): (0, 0, 0.7)}
    groups, _ = join({ends: np.array([own], object).T for ends, own in links.items()}, 4)
    assert groups.tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize("mode", ["secure", "refined"])
def test_a_second_run_adds_a_probability_and_changes_no_match(run, tmp_path, mode):
    tree = nx.barabasi_albert_graph(120, 1, seed=0)  # its leaves are matched by chance
    experiment = write_graphs(tmp_path, "alpha", "bravo", graph=tree, noise=0)
    once, twice = (
        run(experiment, f"matching.mode={mode}", *QUICK, f"matching.repeats={n}") for n in (1, 2)
    )
    rows = read_table(twice.folder / "matches.csv")
    chances = np.array([float(row.pop("probability")) for row in rows])
    assert rows == read_table(once.folder / "matches.csv")
    made = np.array([bool(row["alpha"] and row["bravo"]) for row in rows])
    right = np.array([is_true(row["alpha"], row["bravo"]) for row in rows])[made]
    repeated, share = chances[made] == chances.max(), twice.metrics["agreement"]
    assert repeated.mean() == share and 0.3 < share < 1 and not chances[~made].any()
    assert right[repeated].mean() > right[~repeated].mean() + 0.2
    a, s, offset = CALIBRATIONS[mode]
    np.testing.assert_allclose(chances[made], expit(a * repeated + s * share + offset), atol=1e-4)
    assert not any("none can be trusted" in note for note in twice.summary["notes"])


@pytest.mark.parametrize("mode", ["secure", pytest.param("refined", marks=pytest.mark.long)])
def test_unrelated_graphs_get_a_warning(run, tmp_path, mode):
    for seed, name in enumerate(["alpha", "bravo"]):
        graph = noisy_copy(nx.gnm_random_graph(200, 1000, seed=seed), name)
        nx.write_edgelist(graph, tmp_path / f"{name}.edges", data=False)
    experiment = matching(tmp_path / "alpha.edges", tmp_path / "bravo.edges", mode=mode, repeats=2)
    results = run(experiment, "trust_region.steps=3", "rounds=6" if mode == "secure" else "seed=0")
    assert any("none can be trusted" in note for note in results.summary["notes"])
    assert results.metrics["mean_probability"] < 0.15


def test_a_group_is_as_likely_as_its_least_likely_match():
    rows, sure = np.arange(2), np.full(2, 0.75)
    found = {ends: Found(rows, rows, sure, np.ones(2, bool)) for ends in [(0, 1), (0, 2), (1, 2)]}
    found[0, 2] = Found(rows, rows, sure, np.array([True, False]))
    probability = result(found, 3, "secure")["outcome"]["probability"]
    assert (
        probability.tolist() == CALIBRATIONS["secure"].probability(np.array([1, 0]), 0.5).tolist()
    )


@pytest.mark.parametrize("setting", ["matching.mode=features", "rounds=2"])
def test_runs_that_cannot_differ_are_refused(run, setting):
    with pytest.raises(fedlab.InputError, match="would be the same"):
        run("graph-matching", "matching.repeats=2", setting)


@pytest.mark.long
def test_douban_with_a_tenth_of_its_pairs_known(run, tmp_path):
    folder = shared("data/graphs/douban")
    titles, *true = (line.split() for line in (folder / "truth.tsv").read_text().splitlines())
    given = write_known(tmp_path, titles, *np.random.default_rng(0).permutation(true)[:111])
    graphs = (folder / f"{title}.edges" for title in titles)
    results = run(matching(*graphs, truth=folder / "truth.tsv", mode="secure"), given)
    assert results.metrics["match_accuracy"] > 0.35
