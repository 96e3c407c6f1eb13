"""The probability of a match: python benchmarks/reproduce/match_probability.py DATA [MODE]...

It fits the numbers in server/matching/probability.py, and judges the fit on each family of graphs
with that family left out. DATA is as for matching.py.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import networkx as nx
import numpy as np
from _common import header, row
from _graphs import GraphPair, public, read, rewired, shuffled
from sklearn.linear_model import LogisticRegression

import fedlab
from fedlab.server.matching.probability import CALIBRATIONS, Calibration

SEEDS = range(5)
NODES = 400
GENERATED = {
    "power law": lambda seed: nx.powerlaw_cluster_graph(NODES, 3, 0.3, seed=seed),
    "random": lambda seed: nx.gnm_random_graph(NODES, 4 * NODES, seed=seed),
    "small world": lambda seed: nx.watts_strogatz_graph(NODES, 8, 0.2, seed=seed),
    "geometric": lambda seed: nx.random_geometric_graph(NODES, 0.09, seed=seed),
}


class Run(NamedTuple):
    family: str
    title: str
    accuracy: float
    share: float
    counts: list[list[int]]
    """[a][right]: the matches that the second run did not make and made, wrong and right."""


def noisy_copies(graph: nx.Graph, noise: float, seed: int) -> GraphPair:
    rng = np.random.default_rng(seed)
    copies = [nx.Graph([edge for edge in graph.edges if rng.random() > noise]) for _ in range(2)]
    return GraphPair(copies, [(node, node) for node in copies[0] if node in copies[1]])


def cases(seed: int) -> Iterator[tuple[str, str, GraphPair | None, float]]:
    """Family, title, graphs and the share of known pairs."""
    for family, make in GENERATED.items():
        for noise in (0.1, 0.2):
            yield family, f"{family}, {noise:.0%} lost", noisy_copies(make(seed), noise, seed), 0
    for title in ("yeast 0 and 5", "yeast 0 and 25"):
        yield "yeast", title, (yeast := public(title)), 0
    yield "yeast", "yeast 0, rewired", yeast and rewired(yeast.graphs[0]), 0
    yield "arenas", "arenas5", public("arenas5"), 0
    if seed == 0:  # it takes long, and nearly all of its matches are wrong
        yield "Douban", "Douban, one seed", public("Douban"), 0
    yield "Douban", "Douban, 10% known", public("Douban"), 0.1


def runs_in(mode: str) -> Iterator[Run]:
    for seed in SEEDS:
        for family, title, pair, known in cases(seed):
            if pair:
                yield Run(family, title, *one_run(pair, mode, seed, known))


def one_run(pair: GraphPair, mode: str, seed: int, known: float) -> tuple[float, float, list]:
    with shuffled(pair, seed, known) as experiment:
        truth = experiment["matching"]["truth"]
        settings = {"matching": {"mode": mode, "repeats": 2}}
        results = fedlab.run(experiment, settings, out=truth.with_name("run"), quiet=True)
        true, rows = {*map(tuple, read(truth))}, read(results.folder / "matches.csv")[1:]
    share, counts = results.metrics["agreement"], [[0, 0], [0, 0]]
    between = CALIBRATIONS[mode].probability(np.arange(2), share).mean()
    for a, b, confidence, probability in rows:
        if a and b and float(confidence) < 1:
            counts[int(float(probability) > between)][(a, b) in true] += 1
    return results.metrics["match_accuracy"], share, counts


def fit(runs: list[Run]) -> Calibration:
    """Each run weighs the same, however large its graphs."""
    cells = [
        (a, run.share, right, run.counts[a][right] / max(np.sum(run.counts), 1))
        for run in runs
        for a, right in np.ndindex(2, 2)
    ]
    table = np.array(cells)
    model = LogisticRegression(C=1e4, tol=1e-8).fit(table[:, :2], table[:, 2], table[:, 3])
    return Calibration(*model.coef_[0], model.intercept_[0])


def error(calibration: Calibration, run: Run) -> float:
    """The expected calibration error: a run has two probabilities, and each is a bin."""
    counts = np.array(run.counts)
    expected = calibration.probability(np.arange(2), run.share) * counts.sum(1)
    return float(np.abs(expected - counts[:, 1]).sum() / max(counts.sum(), 1))


def report(mode: str, runs: list[Run]) -> None:
    header(f"Mode {mode}", "match_accuracy", "agreement", "Calibration error, family left out")
    errors = []
    for title in dict.fromkeys(run.title for run in runs):
        own = [run for run in runs if run.title == title]
        fitted = fit([run for run in runs if run.family != own[0].family])
        errors.append(np.mean([error(fitted, run) for run in own]))
        accuracy, share = np.mean([(run.accuracy, run.share) for run in own], axis=0)
        row(title, f"{accuracy:.3f}", f"{share:.2f}", f"{errors[-1]:.3f}")
    row("Mean", "", "", f"{np.mean(errors):.3f}")
    print("\nFitted on all: sigmoid({:.2f} a + {:.2f} s + {:.2f})".format(*fit(runs)))


if __name__ == "__main__":
    for name in sys.argv[2:] or CALIBRATIONS:
        report(name, list(runs_in(name)))
