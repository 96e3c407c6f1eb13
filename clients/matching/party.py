"""The client half of graph matching. A party's state is its seed, the secret and its step sizes."""

from pathlib import Path

import numpy as np
from scipy.special import ndtri

from fedlab.base.compiled import blas_threads
from fedlab.core import Client, ClientHalf, InputError, Node, Tree, Update, step
from fedlab.workloads.matching.experiment import MatchingExperiment, stem

from ..site.keys import Channel, Credentials, derive, keystream, private_seed, read_secret
from .attributes import encode, numeric_columns
from .features import compile_features, orbit_counts, propagate, sketch
from .graph import Graph
from .output import CANDIDATES_FILE, MATCHES_FILE, write_table
from .scoring import read_truth
from .sources import simulated_graph, site_graph

MIN_ANCHORS = 10
"""A sketch of fewer anchors would show the server their neighbourhoods. A site may ask for more."""


def shuffle(seed: bytes, nodes: int) -> np.ndarray:
    """The node behind each row number that the server sees."""
    draws = np.frombuffer(keystream(derive(seed, "shuffle"), 8 * nodes), "<u8")
    return np.argsort(draws, kind="stable")


def normal(key: bytes, rows: int, columns: int) -> np.ndarray:
    """Unlike NumPy's generators, the same on every machine and version, and not predictable."""
    draws = np.frombuffer(keystream(key, 4 * rows * columns), "<u4")
    return ndtri((draws + 0.5) / 2**32).reshape(rows, columns)


def mask(secret: bytes, width: int) -> np.ndarray:
    """K, a uniformly random orthogonal matrix."""
    q, r = np.linalg.qr(normal(derive(secret, "mask"), width, width))
    return q * np.sign(np.diag(r))


class Parties(ClientHalf[MatchingExperiment]):
    def __init__(self, experiment: MatchingExperiment, node: Node) -> None:
        super().__init__(experiment, node)
        self._settings = experiment.matching
        self._graphs: dict[int, tuple[Graph, bytes]] = {}
        floors = int(node.config.get("min-anchors", 0)), node.disclosure.min_count
        self._min_anchors = max(MIN_ANCHORS, *floors)

    def describe(self, shard: range) -> Tree:
        self._credentials()  # so that a wrong key file is refused before the run
        described = {}
        for party in shard:
            graph, digest = self._load(party)
            described[party] = {
                "name": None if self.node.simulated else self.node.config.get("name"),
                "nodes": len(graph.names),
                "numeric": numeric_columns(graph.attributes, self._settings.categorical),
                "min_anchors": self._min_anchors,
                # A real site checks its own file: a digest would let the server test guesses.
                "digest": digest if self.node.simulated else None,
            }
        if self.node.simulated:
            compile_features(self._settings)
            if self._settings.truth and 0 in shard:
                self._remark_on_truth(Path(self._settings.truth))
        return described

    def prepare(self, agreed: Tree) -> None:
        self._numeric = agreed["numeric"]

    @step
    def announce(self, client: Client) -> Update:
        seed = private_seed(self.node, self.experiment.seed, client.id)
        client.state = {"seed": seed, "digest": derive(seed + self._load(client.id)[1], "graph")}
        return Update({"key": self._channel(client).public_key})

    @step
    def offer(self, client: Client) -> Update:
        return Update({"boxes": self._channel(client).offer_secret(self._announced(client))})

    @step
    def features(self, client: Client) -> Update:
        secret = self._channel(client).join_secret(self._announced(client), client.own)
        client.state = client.state | {"secret": secret, "memory": {}}
        graph, order = self._open(client)
        rng = np.random.default_rng(list(derive(client.state["seed"], "sampler")))
        with blas_threads(self.experiment.threads):
            counts = orbit_counts(graph.adjacency, self._settings, rng)
            z = np.hstack([np.log1p(counts), encode(graph, self._numeric)])
            h = propagate(graph.adjacency, z)
            return Update({"features": h[order] @ mask(secret, h.shape[1])})

    @step
    def propose(self, client: Client) -> Update:
        """A step of the trust region, for the metric that this party shares with each peer."""
        proposals, memory = {}, dict(client.state["memory"])
        with blas_threads(self.experiment.threads):
            for peer, report in client.own.items():
                proposal = self.experiment.trust_region.propose(report, memory.get(peer))
                proposals[peer], memory[peer] = proposal
        client.state = client.state | {"memory": memory}
        return Update(proposals)

    @step
    def refine(self, client: Client) -> Update:
        """A sketch for each peer. An anchor's id is its place in the list of rows."""
        if self._settings.mode != "refined":
            raise InputError("the server asked for a sketch, but the mode is `features`.")
        (graph, order), sketches = self._open(client), {}
        for peer, rows in client.own.items():
            if len(np.unique(order[rows])) < max(len(rows), self._min_anchors):
                raise InputError(
                    f"client {client.id} refuses to sketch fewer than {self._min_anchors} "
                    f"anchors, or one twice: that would show their neighbours."
                )
            pair = sorted((client.id, peer))
            key = derive(client.state["secret"], "codes", client.round, *pair)
            codes = normal(key, len(rows), self._settings.sketch_width)
            sketches[peer] = sketch(graph.adjacency, order[rows], codes)[order]
        return Update(sketches)

    @step
    def deliver(self, client: Client) -> Update:
        """A real site writes its own names beside the ids that it shares with its peers."""
        if self.node.simulated or self.node.folder is None:
            return Update()
        graph, order = self._open(client)
        names, label = np.array(graph.names, object)[order], stem(Path(self.node.config["data"]))
        label += "-2" * (label in ("match_id", "confidence", "candidate_id", "peer", "score"))
        ids, confidence = client.own["ids"], client.own["confidence"]
        write_table(
            self.node.folder / MATCHES_FILE,
            ["match_id", label, "confidence"],
            (
                (ids[row] or "", names[row], float(confidence[row]))
                for row in np.lexsort((order, ids, ids == 0))
            ),
        )
        if self._settings.top_k:
            write_table(
                self.node.folder / CANDIDATES_FILE,
                ["peer", "candidate_id", label, "score"],
                (
                    (peer, place, names[row], float(score))
                    for peer, own in client.own["candidates"].items()
                    for place, (row, score) in enumerate(zip(*own, strict=True), 1)
                ),
            )
        return Update()

    def _load(self, party: int) -> tuple[Graph, bytes]:
        if party not in self._graphs:
            if self.node.simulated:
                graph = simulated_graph(self.experiment, party, self.node.note)
            else:
                graph = site_graph(self.node.config, self._settings, self.node.note)
            self._graphs[party] = graph, graph.digest()
        return self._graphs[party]

    def _remark_on_truth(self, path: Path) -> None:
        """Only the referee uses the truth, but notes come from nodes."""
        graphs = (self._load(party)[0] for party in range(self.experiment.population))
        rows_of = [{name: row for row, name in enumerate(graph.names)} for graph in graphs]
        notes: list[str] = []
        read_truth(path, self.experiment.labels(), rows_of, notes)
        for text in notes:
            self.node.note(f"{path.name}: {text}")

    def _open(self, client: Client) -> tuple[Graph, np.ndarray]:
        graph, digest = self._load(client.id)
        if derive(client.state["seed"] + digest, "graph") != client.state["digest"]:
            raise InputError(
                f"the graph of client {client.id} has changed since the run began. "
                f"Put it back, or start a new run."
            )
        return graph, shuffle(client.state["seed"], len(graph.names))

    def _credentials(self) -> Credentials:
        if not self.node.simulated:
            return Credentials.of_site(self.node.config, self.experiment.population)
        file = self._settings.secret_file
        return Credentials(shared=read_secret(Path(file)) if file else b"")

    def _channel(self, client: Client) -> Channel:
        return Channel(client.id, client.state["seed"], self._credentials())

    def _announced(self, client: Client) -> dict[int, bytes]:
        """Every party's key. Left to choose the group, the server could split it."""
        return {party: client.payload[party] for party in range(self.experiment.population)}
