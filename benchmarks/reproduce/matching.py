"""Graph matching: python benchmarks/reproduce/matching.py DATA [PART]...

The parts are accuracy, whitening, douban, orbits, leakage and scale; by default, all.
DATA holds graphs/yeast, graphs/arenas5, graphs/acm-dblp and graphs/douban. The part `orbits`
times ORCA, which is GPL and no dependency of fedlab: `pip install orbit-count` to include it.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from _common import data_file, header, mean, over_seeds, row, spread
from _graphs import PUBLIC, public, shuffled

import fedlab
from fedlab.clients.matching.formats import read_graph
from fedlab.clients.matching.graph import Graph
from fedlab.clients.matching.orbits import exact_orbits
from fedlab.clients.matching.sampler import sampled_orbits


def experiment(title: str) -> dict[str, Any] | None:
    name, *stems = PUBLIC[title].split()
    if not (folder := data_file(f"graphs/{name}")):
        return None
    tables = [folder / f"{stem}.attrs.tsv" for stem in stems if "attributes" in title]
    graphs = [folder / f"{stem}.edges" for stem in stems]
    matching = {"graphs": graphs, "attributes": tables, "truth": folder / "truth.tsv"}
    return {"workload": "graph-matching", "matching": matching}


def accuracy() -> None:
    titles = "features", "refined", "best round", "hits_at_10", "match_accuracy", "edge_recovery"
    header("Pair", *titles, "chance")
    with tempfile.TemporaryDirectory() as folder:
        settings = {title: experiment(title) for title in PUBLIC}
        for title, own in (settings | {"yeast 0, rewired": rewired(Path(folder))}).items():
            if own:
                runs = over_seeds(own, seeds=[0])
                hits = np.mean([[line["hits_at_1"] for line in r.history] for r in runs], axis=0)
                rest = (mean(runs, name) for name in (*titles[3:], "edge_recovery_chance"))
                row(title, *(f"{value:.3f}" for value in (hits[1], hits[-1], hits.max(), *rest)))


def whitening() -> None:
    header("Pair", "match_accuracy, pooled", "own")
    for title in ("yeast 0 and 25", "arenas5", "Douban"):
        if pair := public(title):
            runs: dict[str, list[fedlab.Results]] = {"pooled": [], "own": []}
            for seed, how in product(range(5), runs):
                with shuffled(pair, seed) as own:
                    runs[how] += over_seeds(own, f"matching.whitening={how}", seeds=[seed])
            row(title, *(spread(own, "match_accuracy") for own in runs.values()))


def douban() -> None:
    header("Douban", "hits_at_1")
    if own := experiment("Douban"):
        for setting in ("matching.graphlet_size=4", "matching.graphlet_size=5"):
            row(setting, spread(over_seeds(own, setting, seeds=range(3)), "hits_at_1"))


def rewired(folder: Path) -> dict[str, Any] | None:
    """A graph against a random one with the same degrees, where any hit is luck."""
    if not (original := data_file("graphs/yeast/yeast0.edges")):
        return None
    graph = nx.read_edgelist(original)
    nx.double_edge_swap(graph, 10 * len(graph.edges), max_tries=10**7, seed=0)
    nx.write_edgelist(graph, folder / "rewired.edges")
    (folder / "truth").write_text("".join(f"{node} {node}\n" for node in graph))
    matching = {"graphs": [original, folder / "rewired.edges"], "truth": folder / "truth"}
    return {"workload": "graph-matching", "matching": matching}


def orbits() -> None:
    try:
        from orbit_count import _orca
    except ImportError:
        print("Skipping the orbits, which need orbit-count.", file=sys.stderr)
        return
    header("Graph", "fedlab, CPU ms", "ORCA, CPU ms", "Equal", "5-node samples a second")
    for name in ("yeast/yeast0", "yeast/yeast25", "arenas5/g1", "douban/online", "acm-dblp/g2"):
        if path := data_file(f"graphs/{name}.edges"):
            matrix = Graph.build(read_graph(path), path).adjacency
            edges = np.transpose(matrix.nonzero()).astype(np.int32)
            # Its compiled core, without the conversion from networkx.
            peer = partial(_orca.motif_counts, "node", 4, matrix.shape[0], edges[np.less(*edges.T)])
            ours = partial(exact_orbits, matrix)
            sample = partial(sampled_orbits, matrix, 5, 10**5, np.random.default_rng(0))
            times = (f"{1000 * least_cpu(count):.1f}" for count in (ours, peer))
            row(name, *times, np.array_equal(ours(), peer()), f"{1e5 / least_cpu(sample):,.0f}")


def least_cpu(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def leakage() -> None:
    titles = "yeast 0 and 15", "arenas5"
    header("Setting", *(f"{title}: hits_at_1, edge_recovery" for title in titles))
    widths = (f"matching.sketch_width={width}" for width in (32, 16, 8))
    for setting in ("rounds=22", "rounds=10", "rounds=5", *widths, "matching.mode=features"):
        runs = [over_seeds(own, setting, seeds=[0]) for own in map(experiment, titles) if own]
        row(setting, *(f"{mean(r, 'hits_at_1'):.3f}, {mean(r, 'edge_recovery'):.3f}" for r in runs))


def scale() -> None:
    """Each run is a process of its own, with start-up and the audit."""
    header("Pair", "hits_at_1", "rounds_s", "CPU s", "Peak GB")
    commands = {}
    for title in ("yeast 0 and 25", "ACM-DBLP with attributes"):
        if own := experiment(title):
            files = own["matching"]
            tables = (f"--attributes={table}" for table in files["attributes"])
            commands[title] = ["match", *files["graphs"], f"--truth={files['truth']}", *tables]
    commands["100,000 nodes"] = ["run", "graph-matching", "matching.generate.nodes=100000"]
    for title, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            words = [sys.executable, "-m", "fedlab", *command, "--out", folder]
            usage = os.wait4(subprocess.Popen(words, stdout=sys.stderr).pid, 0)[2]
            results = fedlab.load(folder)
        cost = results.summary["timing"]["rounds_s"], usage.ru_utime + usage.ru_stime
        peak = usage.ru_maxrss * 1024 / 1e9
        row(
            title, f"{results.metrics['hits_at_1']:.3f}", *(f"{s:.1f}" for s in cost), f"{peak:.2f}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, whitening, douban, orbits, leakage, scale)}
    for name in sys.argv[2:] or parts:
        parts[name]()
