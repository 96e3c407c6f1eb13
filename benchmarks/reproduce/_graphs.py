"""Pairs of graphs with a known truth, written under new random ids for each seed."""

import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from _common import data_file

PUBLIC = {
    "yeast 0 and 5": "yeast yeast0 yeast5",
    "yeast 0 and 15": "yeast yeast0 yeast15",
    "yeast 0 and 25": "yeast yeast0 yeast25",
    "arenas5": "arenas5 g1 g2",
    "Douban": "douban offline online",
    "ACM-DBLP": "acm-dblp g1 g2",
    "ACM-DBLP with attributes": "acm-dblp g1 g2",
}


@dataclass
class GraphPair:
    graphs: list[nx.Graph]
    truth: list[tuple[Any, ...]]
    tables: list[list[list[str]]] = field(default_factory=list)


def public(title: str) -> GraphPair | None:
    name, *stems = PUBLIC[title].split()
    if not (folder := data_file(f"graphs/{name}")):
        return None
    titles, *rows = read(folder / "truth.tsv", "\t")
    return GraphPair(
        [nx.read_edgelist(folder / f"{stem}.edges") for stem in stems],
        [tuple(row[titles.index(stem)] for stem in stems) for row in rows],
        [read(folder / f"{stem}.attrs.tsv", "\t") for stem in stems if "attributes" in title],
    )


def rewired(graph: nx.Graph) -> GraphPair:
    """A graph and a random one with the same degrees, between which any hit is luck."""
    other = nx.double_edge_swap(graph.copy(), 10 * len(graph.edges), max_tries=10**7, seed=0)
    return GraphPair([graph, other], [(node, node) for node in graph])


@contextmanager
def shuffled(pair: GraphPair, seed: int, known: float = 0.0) -> Iterator[dict[str, Any]]:
    """An experiment on a.csv and b.csv. `known` is the share of true pairs that it is given."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as name:
        folder, ids, matching = Path(name), [], {"graphs": [], "attributes": []}
        for side, (stem, graph) in enumerate(zip("ab", pair.graphs, strict=True)):
            titles, *rows = pair.tables[side] if pair.tables else [[]]
            nodes = dict.fromkeys([*graph, *(r[0] for r in rows), *(t[side] for t in pair.truth)])
            ids.append(own := dict(zip(nodes, rng.permutation(len(nodes)).tolist(), strict=True)))
            edges = [("source", "target"), *((own[u], own[v]) for u, v in graph.edges)]
            matching["graphs"].append(write(folder / f"{stem}.csv", edges))
            if rows:
                table = [titles, *([own[node], *cells] for node, *cells in rows)]
                matching["attributes"].append(write(folder / f"{stem}.attrs.csv", table))
        truth = [(ids[0][u], ids[1][v]) for u, v in pair.truth]
        matching["truth"] = write(folder / "truth.csv", ["ab", *truth])
        if known:
            given = rng.permutation(truth)[: int(known * len(truth))].tolist()
            matching["known"] = write(folder / "known.csv", ["ab", *given])
        yield {"workload": "graph-matching", "seed": seed, "matching": matching}


def read(path: Path, delimiter: str = ",") -> list[list[str]]:
    return list(csv.reader(path.read_text().splitlines(), delimiter=delimiter))


def write(path: Path, rows: list[Any]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path
