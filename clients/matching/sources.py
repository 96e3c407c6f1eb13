"""Where a party's graph comes from: the experiment's files, a generator, or the site's own."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedlab.base import randomness
from fedlab.core import InputError
from fedlab.workloads.matching.experiment import Matching, MatchingExperiment

from .attributes import read_attributes, select
from .formats import read_graph
from .graph import Graph, RawGraph

Note = Callable[[str], None]


def simulated_graph(experiment: MatchingExperiment, party: int, note: Note) -> Graph:
    settings = experiment.matching
    if settings.generate:
        names = np.array(generated_names(experiment, party))
        edges = _random_graph(settings.generate.nodes, experiment.seed)
        draws = randomness.generator(experiment.seed, "lost edges", party).random(len(edges))
        ends = names[edges[draws >= settings.generate.noise]].ravel().tolist()
        return Graph.build(RawGraph(ends, names.tolist()), "a generated graph")
    if not settings.graphs:
        raise InputError(
            'matching.graphs is missing. Name a file for each party: graphs = ["a.csv", "b.csv"].'
        )
    table = settings.attributes[party] if settings.attributes else None
    return _from_files(Path(settings.graphs[party]), table, settings, note)


def site_graph(config: Mapping[str, Any], settings: Matching, note: Note) -> Graph:
    """A real site reads only what its own configuration names, never a path from the server."""
    if not config.get("data"):
        raise InputError("this site has no graph. Set `data` in its node config to the file.")
    return _from_files(Path(config["data"]), config.get("attributes"), settings, note)


def generated_names(experiment: MatchingExperiment, party: int) -> list[str]:
    """What a party calls each node of the generated graph."""
    assert experiment.matching.generate
    rng = randomness.generator(experiment.seed, "node names", party)
    return [f"{chr(97 + party)}{n}" for n in rng.permutation(experiment.matching.generate.nodes)]


@lru_cache(maxsize=1)
def _random_graph(nodes: int, seed: int) -> np.ndarray:
    import networkx as nx

    return np.array(nx.powerlaw_cluster_graph(nodes, 5, 0.3, seed=seed).edges)


def _from_files(path: Path, table: str | None, settings: Matching, note: Note) -> Graph:
    raw = read_graph(path, settings.header)
    if settings.columns is None:
        if raw.attributes and not table:
            raw.notes.append("its node attributes are not used. Name them in matching.columns.")
        raw.attributes = {}
    if table:
        known = {*raw.ends, *raw.nodes}
        remarks: list[str] = []
        names, columns = read_attributes(Path(table), known, remarks)
        for text in remarks:
            note(f"{Path(table).name}: {text}")
        if lone := len(set(names) - known):
            raw.notes.append(f"{lone:,} nodes of its attribute table have no edge.")
        if bare := len(known - set(names)):
            raw.notes.append(f"{bare:,} nodes are missing from its attribute table.")
        raw.nodes += names
        raw.attributes |= columns
    raw.attributes = select(raw.attributes, settings.columns, table or path)
    graph = Graph.build(raw, path)
    for text in raw.notes:
        note(f"{path.name}: {text}")
    return graph
