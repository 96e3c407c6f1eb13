"""What a party does in every mode: it reads its graph, agrees keys, and writes its matches."""

from pathlib import Path

import numpy as np

from fedlab.core import Client, ClientHalf, InputError, Node, SiteRule, Tree, Update, step
from fedlab.workloads.matching.experiment import Matching, MatchingExperiment, stem

from ..site.keys import Channel, Credentials, derive, keystream, private_seed, read_secret
from .attributes import count_columns, numeric_columns
from .features import compile_features, orbit_counts
from .graph import Graph
from .known import read_keys, read_known
from .output import CANDIDATES_FILE, MATCHES_FILE, write_table
from .scoring import read_truth
from .sources import simulated_graph, site_graph

MIN_ANCHORS = 10
"""A sketch of fewer anchors would show the server their neighbourhoods. A site may ask for more."""


def shuffle(seed: bytes, nodes: int) -> np.ndarray:
    """The node behind each row number that the server sees."""
    draws = np.frombuffer(keystream(derive(seed, "shuffle"), 8 * nodes), "<u8")
    return np.argsort(draws, kind="stable")


def simulated_credentials(settings: Matching) -> Credentials:
    file = settings.secret_file
    return Credentials(shared=read_secret(Path(file)) if file else b"")


class Party(ClientHalf[MatchingExperiment]):
    def __init__(self, experiment: MatchingExperiment, node: Node) -> None:
        super().__init__(experiment, node)
        self._settings = experiment.matching
        self._graphs: dict[int, tuple[Graph, bytes]] = {}
        floors = int(node.config.get("min-anchors", 0)), node.disclosure.min_count
        self._min_anchors = max(MIN_ANCHORS, *floors)
        self._insists = bool(node.config.get("secure-matching"))

    def describe(self, shard: range) -> Tree:
        self._credentials()  # so that a wrong key file is refused before the run
        mode, described = self._settings.mode, {}
        if self._insists and mode not in ("auto", "secure"):
            raise SiteRule(f"it matches graphs in the secure mode only, and not in `{mode}`.")
        for party in shard:
            graph, digest = self._load(party)
            numeric = numeric_columns(graph.attributes, self._settings.categorical)
            described[party] = {
                "name": None if self.node.simulated else self.node.config.get("name"),
                "nodes": len(graph.names),
                "numeric": numeric,
                "counts": count_columns(graph, numeric),
                "has_known": self._has_known(party),
                "insists": self._insists,
                "min_anchors": self._min_anchors,
                # A real site checks its own file: a digest would let the server test guesses.
                "digest": digest if self.node.simulated else None,
            }
        if self.node.simulated:
            if mode != "secure":
                compile_features(self._settings)
            if 0 in shard:
                self._remark_on_tables()
        return described

    def prepare(self, agreed: Tree) -> None:
        self._agreed = agreed

    @step
    def announce(self, client: Client) -> Update:
        seed = private_seed(self.node, self.experiment.seed, client.id)
        client.state = {"seed": seed, "digest": derive(seed + self._load(client.id)[1], "graph")}
        return Update({"key": self._channel(client).public_key})

    @step
    def offer(self, client: Client) -> Update:
        return Update({"boxes": self._channel(client).offer_secret(self._announced(client))})

    @step
    def deliver(self, client: Client) -> Update:
        """A real site writes its own names beside the ids that it shares with its peers."""
        if self.node.simulated or self.node.folder is None:
            return Update()
        graph, order = self._open(client)
        names, label = np.array(graph.names, object)[order], stem(Path(self.node.config["data"]))
        ids, measures = client.own["ids"], client.own["measures"]
        label += "-2" * (label in ("match_id", *measures, "candidate_id", "peer", "score"))
        write_table(
            self.node.folder / MATCHES_FILE,
            ["match_id", label, *measures],
            (
                (ids[row] or "", names[row], *(float(own[row]) for own in measures.values()))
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

    def _has_known(self, party: int) -> bool:
        if self.node.simulated:
            return bool(self._settings.known)
        if file := self.node.config.get("known"):
            notes: list[str] = []
            self._site_keys(party, notes)
            for text in notes:
                self.node.note(f"{Path(file).name}: {text}")
        return bool(file)

    def _site_keys(self, party: int, notes: list[str]) -> dict[bytes, int]:
        return read_keys(Path(self.node.config["known"]), self._load(party)[0], notes)

    def _remark_on_tables(self) -> None:
        """Only the referee uses the truth, but notes come from nodes."""
        for file, read in ((self._settings.truth, read_truth), (self._settings.known, read_known)):
            notes: list[str] = []
            if file:
                read(Path(file), self.experiment.labels(), self._rows_of(), notes)
                for text in notes:
                    self.node.note(f"{Path(file).name}: {text}")

    def _rows_of(self) -> list[dict[str, int]]:
        """In simulation: for each graph, the row of each name."""
        graphs = (self._load(party)[0] for party in range(self.experiment.population))
        return [{name: row for row, name in enumerate(graph.names)} for graph in graphs]

    def _is_secure(self) -> bool:
        """The server settles only what the experiment and the site have left open."""
        mode = self._settings.mode
        return self._insists or mode == "secure" or (mode == "auto" and "secure" in self._agreed)

    def _require_mode(self, secure: bool) -> None:
        if secure != self._is_secure():
            raise SiteRule("the server asked for a step of another mode than the run's.")

    def _orbits(self, client: Client) -> np.ndarray:
        rng = np.random.default_rng(list(derive(client.state["seed"], "sampler")))
        return orbit_counts(self._graph(client).adjacency, self._settings, rng)

    def _open(self, client: Client) -> tuple[Graph, np.ndarray]:
        graph = self._graph(client)
        return graph, shuffle(client.state["seed"], len(graph.names))

    def _graph(self, client: Client) -> Graph:
        graph, digest = self._load(client.id)
        if derive(client.state["seed"] + digest, "graph") != client.state["digest"]:
            raise InputError(
                f"the graph of client {client.id} has changed since the run began. "
                f"Put it back, or start a new run."
            )
        return graph

    def _credentials(self) -> Credentials:
        if not self.node.simulated:
            return Credentials.of_site(self.node.config, self.experiment.population)
        return simulated_credentials(self._settings)

    def _channel(self, client: Client) -> Channel:
        return Channel(client.id, client.state["seed"], self._credentials())

    def _announced(self, client: Client) -> dict[int, bytes]:
        """Every party's key. Left to choose the group, the server could split it."""
        return {party: client.payload[party] for party in range(self.experiment.population)}
