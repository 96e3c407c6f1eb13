"""The steps that the server may call in the secure mode."""

from collections.abc import Callable

import numpy as np

from fedlab.base.compiled import blas_threads
from fedlab.core import Client, Node, Tree, Update, step
from fedlab.workloads.matching.experiment import MatchingExperiment
from fedlab.workloads.matching.secure.plan import BUCKETS

from ..attributes import count_table
from ..features import is_larger
from ..party import Party
from . import ledger, vectors
from .holder import NO_NODES, Holder, Profile
from .link import Link, shared_key
from .scores import Scores


class SecureSteps(Party):
    """A message has a question for each of some matchings, under the matching's number."""

    def __init__(self, experiment: MatchingExperiment, node: Node) -> None:
        super().__init__(experiment, node)
        self._features: dict[tuple[bytes, bool | None], np.ndarray] = {}
        self._unfinished: dict[tuple[int, int], tuple[Tree, Scores]] = {}

    @step
    def link(self, client: Client) -> Update:
        self._require_mode(secure=True)
        channel, announced = self._channel(client), self._announced(client)
        channel.join_secret(announced, client.own)  # it proves who the peers are
        links = {
            peer: shared_key(channel, peer, key)
            for peer, key in announced.items()
            if peer != client.id
        }
        client.state = client.state | {"links": links, "matchings": {}}
        return Update()

    @step
    def scores(self, client: Client) -> Update:
        return self._answer(client, Holder.scores)

    @step
    def more_scores(self, client: Client) -> Update:
        return self._answer(client, Holder.more_scores)

    @step
    def compare(self, client: Client) -> Update:
        return self._answer(client, Holder.compare)

    @step
    def choose(self, client: Client) -> Update:
        return self._answer(client, Holder.choose)

    @step
    def report(self, client: Client) -> Update:
        """Each slot's node as a row number, under a shuffle that no pass has used.

        Of a second run, the server gets only what shows which matches it repeated.
        """
        matchings, rows = self.experiment.matchings(), np.argsort(self._open(client)[1])
        holders = {index: self._holder(client, index) for index in client.own}
        nodes = {index: own.matched(client.own[index]["slots"]) for index, own in holders.items()}
        answers: dict[int, Tree] = {}
        for index, holder in holders.items():
            a, b, repeat = matchings[index]
            if repeat:
                answers[index] = holder.agreement_tags(
                    nodes[matchings.index((a, b, 0))], nodes[index]
                )
            else:
                answers[index] = rows[nodes[index]]
        return Update(answers)

    def _answer(self, client: Client, method: Callable[[Holder, Tree], Tree]) -> Update:
        answers, positions, saved = {}, {}, dict(client.state["matchings"])
        for index, question in client.own.items():
            holder = self._holder(client, index)
            header, cached = self._unfinished.pop((client.id, index), (None, None))
            holder.cached = cached if header == holder.memory.header else None
            with blas_threads(self.experiment.threads):
                answers[index] = method(holder, question)
            if holder.cached:
                self._unfinished[client.id, index] = holder.memory.header, holder.cached
            saved[index], positions[index] = vars(holder.memory), holder.position()
        if not self.node.simulated:
            assert self.node.folder
            ledger.record(self.node.folder, positions)
        client.state = client.state | {"matchings": saved}
        return Update(answers)

    def _holder(self, client: Client, index: int) -> Holder:
        self._require_mode(secure=True)
        matching = a, b, _ = self.experiment.matchings()[index]
        peer, state = b if client.id == a else a, client.state
        link = Link.of(client.id, matching, state["links"][peer], state["seed"])
        return Holder(self._profile(client, peer), link, state["matchings"].get(index))

    def _profile(self, client: Client, peer: int) -> Profile:
        graph, agreed = self._graph(client), self._agreed
        sizes = len(graph.names), agreed["nodes"][peer]
        larger = is_larger(*sizes)
        if (key := (client.state["seed"], larger)) not in self._features:
            with blas_threads(self.experiment.threads):
                table = count_table(graph, agreed["numeric"], agreed["secure"]["counts"])
                orbits = self._orbits(client)
                self._features[key] = vectors.features(graph.adjacency, orbits, table, larger)
        known = client.state.get("known", {}).get(peer, NO_NODES)
        return Profile(
            graph.adjacency,
            self._features[key],
            known,
            has_attributes=bool(agreed["numeric"]),
            has_prices=larger is None,
            buckets=min(BUCKETS, *sizes),
            starts_with_sketch=vectors.starts_with_sketch(len(known), sizes),
        )
