"""Graphs given as Python objects become files, so that config.toml can repeat the run."""

import hashlib
import json
import os
import re
from collections import Counter
from typing import Any

import numpy as np

from fedlab.datasets.downloads import cache_folder
from fedlab.protocol.run_folder import write_atomically


def save_objects(graphs: Any) -> Any:
    """The list with each networkx graph or PyG `Data` replaced by the path of a saved copy."""
    if not isinstance(graphs, list | tuple):
        return graphs
    return [_saved(graph, f"graph{party}") for party, graph in enumerate(graphs)]


def _saved(graph: Any, label: str) -> Any:
    if hasattr(graph, "adj") and hasattr(graph, "nodes"):
        content = _from_networkx(graph)
        label = graph.name if re.fullmatch(r"\w[\w -]{0,60}", str(graph.name)) else label
    elif getattr(graph, "edge_index", None) is not None:
        content = _from_pyg(graph)
    elif isinstance(graph, str | os.PathLike):
        return graph
    else:
        raise ValueError(
            f"a graph is a path, a networkx graph or a PyG Data, not a {type(graph).__name__}."
        )
    text = json.dumps(content, default=_plain).encode()
    folder = cache_folder() / "graphs" / hashlib.sha256(text).hexdigest()[:16]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (path := folder / f"{label}.json").exists():
        write_atomically(path, text)
    return path


def _from_networkx(graph: Any) -> dict[str, Any]:
    if max(Counter(map(str, graph)).values(), default=0) > 1:
        raise ValueError("two nodes of a graph have the same name as text. Relabel them.")
    return {
        "nodes": [
            {str(key): value for key, value in attributes.items()} | {"id": str(node)}
            for node, attributes in graph.nodes(data=True)
        ],
        "edges": [
            {"source": str(u), "target": str(v), "weight": weight}
            for u, v, weight in graph.edges(data="weight", default=1)
        ],
    }


def _from_pyg(data: Any) -> dict[str, Any]:
    nodes: list[dict[str, Any]] = [{"id": str(node)} for node in range(data.num_nodes)]
    if data.x is not None:
        for node, row in zip(nodes, data.x.tolist(), strict=True):
            node["x"] = row
    ends = data.edge_index.t().tolist()
    weights = [1] * len(ends) if data.edge_weight is None else data.edge_weight.tolist()
    edges = [
        {"source": str(u), "target": str(v), "weight": weight}
        for (u, v), weight in zip(ends, weights, strict=True)
    ]
    return {"nodes": nodes, "edges": edges}


def _plain(value: Any) -> Any:
    return np.asarray(value).tolist() if hasattr(value, "tolist") else str(value)
