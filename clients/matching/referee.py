"""In simulation: scores, the leakage audit, and the table that has every party's names."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedlab.base import randomness
from fedlab.base.compiled import blas_threads
from fedlab.core import Metrics, Node, Referee, Tree
from fedlab.workloads.matching.experiment import MatchingExperiment
from fedlab.workloads.matching.outcome import Outcome, listed_candidates
from fedlab.workloads.matching.search import Candidates

from ..site.keys import private_seed
from .audit import edge_chance, edge_recovery
from .known import known_pairs, read_known
from .output import CANDIDATES_FILE, MATCHES_FILE, write_table
from .party import shuffle
from .scoring import ABSENT, UNKNOWN, are_among, ranks, read_truth
from .secure.replay import Replay
from .sources import generated_names, simulated_graph


class MatchingReferee(Referee[MatchingExperiment]):
    """It reads the graphs itself, and undoes the shuffles, which a simulation seeds."""

    def __init__(self, experiment: MatchingExperiment) -> None:
        super().__init__(experiment)
        self._settings = settings = experiment.matching
        self._names, self._adjacency, self._order, seeds = [], [], [], []
        for party in range(self.experiment.population):
            graph = simulated_graph(experiment, party, lambda text: None)
            seeds.append(private_seed(Node({}, simulated=True), experiment.seed, party))
            order = shuffle(seeds[-1], len(graph.names))
            self._order.append(order)
            self._names.append([graph.names[node] for node in order])
            self._adjacency.append(graph.adjacency[order][:, order].sorted_indices())
        rows_of = [{name: row for row, name in enumerate(names)} for names in self._names]
        self._known = np.zeros((0, len(seeds)), np.int64)
        if settings.known:
            self._known = read_known(Path(settings.known), experiment.labels(), rows_of)
        self._replay = None
        if settings.mode == "secure":
            own = zip(self._order, self._known.T, strict=True)
            nodes = np.column_stack([np.where(rows < 0, -1, order[rows]) for order, rows in own])
            self._replay = Replay(experiment, seeds, [len(names) for names in self._names], nodes)
        self._truth = None
        if settings.truth:
            self._truth = read_truth(Path(settings.truth), self.experiment.labels(), rows_of)
        elif settings.generate:
            self._truth = np.transpose(
                [[own[n] for n in generated_names(experiment, p)] for p, own in enumerate(rows_of)]
            )

    def score(self, state: Tree) -> Metrics:
        """Pooled over all pairs of graphs. A pair's nodes of the first rank those of the second."""
        if self._truth is None:
            return {}
        ranked, right, made = [], 0, 0
        for index, (a, b) in enumerate(self.experiment.pairs()):
            true = self._truth[(self._truth[:, [a, b]] != ABSENT).all(1)][:, [a, b]]
            rows, columns = self._without_known(true, a, b).T
            if self._replay:  # a node's match is its only candidate
                both = np.column_stack([self._replayed(state, index, party) for party in (a, b)])
                ranked.append(np.where(are_among(rows, columns, both), 1, np.inf))
            else:
                ranked.append(ranks(Candidates(**state["pairs"][index]["found"]), rows, columns))
            if "outcome" in state:
                both = self._outcome(state).groups[:, [a, b]]
                both = self._without_known(both[(both >= 0).all(1)], a, b)
            right += int(are_among(rows, columns, both).sum())
            made += len(both)
        pooled = np.concatenate(ranked)
        if len(self._known) and not len(pooled):  # nothing is left to score
            return {}
        depths = [1] if self._replay else [1, 10]
        return {f"hits_at_{k}": int((pooled <= k).sum()) / max(len(pooled), 1) for k in depths} | {
            "match_accuracy": right / max(len(pooled), 1),
            "match_precision": right / max(made, 1),
        }

    def finish(self, state: Tree, folder: Path) -> Metrics:
        labels = self.experiment.labels()
        write_table(
            folder / MATCHES_FILE, [*labels, *self._outcome(state).measures()], self._matches(state)
        )
        if self._settings.top_k:
            titles = ["graph", "node", "candidate_graph", "candidate", "rank", "score"]
            write_table(folder / CANDIDATES_FILE, titles, self._candidates(state, labels))
        with blas_threads(self.experiment.threads):
            metrics = self.score(state) | (self._secure_audit if self._replay else self._audit)(
                state
            )
        if self._truth is not None and (unknown := int((self._truth == UNKNOWN).sum())):
            metrics["unknown_names_in_truth"] = unknown
        return metrics

    def _without_known(self, pairs: np.ndarray, a: int, b: int) -> np.ndarray:
        known = known_pairs(self._known, a, b)
        return pairs[~np.isin(pairs[:, 0], known[:, 0]) & ~np.isin(pairs[:, 1], known[:, 1])]

    def _replayed(self, state: Tree, index: int, party: int) -> np.ndarray:
        assert self._replay
        return np.argsort(self._order[party])[self._replay.matched(state, index, party)]

    def _outcome(self, state: Tree) -> Outcome:
        return Outcome(**state["outcome"]).at_least(self._settings.min_confidence)

    def _matches(self, state: Tree) -> Iterator[list[object]]:
        """The matches, then a row for each node that has none."""
        outcome = self._outcome(state)
        groups, measures = outcome.groups, np.column_stack([*outcome.measures().values()])
        for group, sure in zip(groups.tolist(), measures.tolist(), strict=True):
            own = zip(self._names, group, strict=True)
            yield [*(names[row] if row >= 0 else "" for names, row in own), *sure]
        for party, names in enumerate(self._names):
            in_order = np.argsort(self._order[party])
            for row in in_order[~np.isin(in_order, groups[:, party])]:
                cells = (names[row] * (p == party) for p in range(len(self._names)))
                yield [*cells, *[0.0] * measures.shape[1]]

    def _candidates(self, state: Tree, labels: list[str]) -> Iterator[list[object]]:
        for (a, b), pair in zip(self.experiment.pairs(), state["pairs"], strict=False):
            listed = listed_candidates(Candidates(**pair["found"]), self._settings.top_k)
            order = np.argsort(self._order[a][listed[0]], kind="stable")
            for row, rank, column, score in zip(*(p[order].tolist() for p in listed), strict=True):
                node, candidate = self._names[a][row], self._names[b][column]
                yield [labels[a], node, labels[b], candidate, rank, score]

    def _secure_audit(self, state: Tree) -> Metrics:
        assert self._replay
        rng, audits = randomness.generator(self.experiment.seed, "audit"), []
        for party in state["seen"]:
            rows = np.argsort(self._order[party])
            audits.append(
                self._replay.audit(state, party, self._adjacency[party][rows][:, rows], rng)
            )
        # The most exposed party of each, or chance alone would lift the first above the second.
        recovery, chance = np.max(audits, axis=0).tolist() if audits else (0.0, 0.0)
        return {"edge_recovery": recovery, "edge_recovery_chance": chance}

    def _audit(self, state: Tree) -> Metrics:
        """Of the party that is most exposed, in the first run."""
        rng, audits = randomness.generator(self.experiment.seed, "audit"), []
        for party, adjacency in enumerate(self._adjacency):
            own = [
                (pair, ends.index(party))
                for ends, pair in zip(self.experiment.pairs(), state["pairs"], strict=False)
                if party in ends
            ]
            white = state["features"][party] @ own[0][0]["whitener"]
            sketches = [both[side] for pair, side in own for both in pair["sketches"]]
            audits.append((edge_recovery(adjacency, white, sketches, rng), party, bool(sketches)))
        recovery, party, sketched = max(audits)
        noise = randomness.generator(self.experiment.seed, "audit of noise")
        chance = edge_chance(self._adjacency[party], sketched, noise)
        return {"edge_recovery": recovery, "edge_recovery_chance": chance}
