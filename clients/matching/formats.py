"""Reads a graph file of any supported format."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedlab.core import InputError, read_text

from .edge_list import read_edge_list
from .graph import RawGraph
from .rows import number, tidy

_STARTS = {
    "GraphML": re.compile(r"\s*<(\?xml|graphml|!--)"),
    "GML": re.compile(r"(\s*(#.*|Creator\s.*|Version\s.*)\n)*\s*graph\s*\[", re.IGNORECASE),
    "node-link JSON": re.compile(r'\s*\{\s*"\w+"\s*:'),
}


def read_graph(path: Path, header: bool | None = None) -> RawGraph:
    """The content decides the format, not the file's name."""
    text = read_text(path)
    kind = next((kind for kind, start in _STARTS.items() if start.match(text[:4096])), None)
    if kind is None:
        if re.match(r"\s*(\*(vertices|network)|(strict )?(di)?graph\b.*\{)", text[:200], re.I):
            raise InputError(f"{path} is Pajek or DOT. Save it as an edge list, GraphML or GML.")
        return read_edge_list(path, header)
    try:
        return _from_json(text) if kind == "node-link JSON" else _from_markup(text, kind)
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise many kinds, and their messages quote names
        place = re.search(r"line:? (\d+)|at \((\d+),", str(error))
        near = f" near line {place[1] or place[2]}" if place else ""
        raise InputError(
            f"{path} is not valid {kind}{near}. Export it again, or as an edge list."
        ) from None


def _from_json(text: str) -> RawGraph:
    content = json.loads(text)
    edges = content["edges"] if "edges" in content else content["links"]
    return _assemble(
        {str(node.pop("id")): node for node in content["nodes"]},
        [(str(edge["source"]), str(edge["target"]), edge) for edge in edges],
    )


def _from_markup(text: str, kind: str) -> RawGraph:
    import networkx as nx

    if kind == "GraphML":
        graph = nx.parse_graphml(text.lstrip())
        # igraph numbers its nodes n0, n1, ... and keeps their names in an attribute.
        title = "name" if all(re.fullmatch(r"n\d+", node) for node in graph) else None
    else:
        if not re.search(r"\bmultigraph\s+\d", text):  # or a repeated edge is an error
            text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1)
        graph = nx.parse_gml(text, label=None)
        title = "label" if any("label" in own for own in graph.nodes.values()) else "name"
    names = {node: str(own[title]) for node, own in graph.nodes.items() if title in own}
    if len(set(names.values())) < len(graph):
        names, title = {node: str(node) for node in graph}, None
    nodes = {
        names[node]: {key: value for key, value in own.items() if key != title}
        for node, own in graph.nodes.items()
    }
    return _assemble(nodes, [(names[u], names[v], own) for u, v, own in graph.edges(data=True)])


def _assemble(
    nodes: Mapping[str, Mapping[str, Any]], edges: Iterable[tuple[str, str, Mapping[str, Any]]]
) -> RawGraph:
    graph, weights = RawGraph([], [*map(tidy, nodes)]), []
    for u, v, own in edges:
        graph.ends += tidy(u), tidy(v)
        weights.append(number(str(own.get("weight", own.get("Weight", own.get("value", 1))))))
    graph.drop_weightless(weights)
    for name, own in nodes.items():
        for key, value in own.items():
            parts = enumerate(value) if isinstance(value, list) else [(None, value)]
            for place, part in parts:
                column = key if place is None else f"{key}.{place}"
                if part is not None:
                    graph.attributes.setdefault(column, {})[tidy(name)] = tidy(str(part))
    return graph
