"""The rounds of graph matching. Every pair of graphs goes through them side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedlab.base import randomness
from fedlab.base.compiled import blas_threads
from fedlab.core import Call, Federation, InputError, Metrics, Overview, RunError, ServerHalf, Tree
from fedlab.data.wording import short, some
from fedlab.workloads.matching.experiment import FEATURE_ROUNDS, MatchingExperiment
from fedlab.workloads.matching.outcome import Outcome, listed_candidates
from fedlab.workloads.matching.search import compile_search

from .assignment import CANDIDATES, compile_assignment, join
from .metric import metric_loss
from .pair import Pair

Ends = tuple[int, int]


class Relay:
    """A round's exchanges. Every party that is asked must answer."""

    def __init__(self, federation: Federation) -> None:
        self.federation, self.exchanges = federation, 0

    def ask(self, step: str, each: Mapping[int, Tree], payload: Tree = None) -> dict[int, Tree]:
        self.exchanges += 1
        call = Call(step, sorted(each), payload, each, gather=True, quorum=len(each))
        return {party: update.values for party, update in self.federation.call(call).each.items()}

    def ask_pairs(self, step: str, questions: Mapping[Ends, Tree]) -> dict[Ends, list[Tree]]:
        """One exchange, in which both ends of each pair get their own question."""
        each: dict[int, Tree] = {}
        for (a, b), (for_a, for_b) in questions.items():
            each.setdefault(a, {})[b], each.setdefault(b, {})[a] = for_a, for_b
        answers = self.ask(step, each) if each else {}
        return {(a, b): [answers[a][b], answers[b][a]] for a, b in questions}


class MatchingServer(ServerHalf[MatchingExperiment]):
    files_for_sites = ()  # the model is about each pair, and a site has its matches already

    def agree(self, descriptions: list[Tree]) -> Tree:
        described = {party: own for shard in descriptions for party, own in shard.items()}
        parties = [described[party] for party in range(self.experiment.population)]
        columns = [own["numeric"] for own in parties]
        named = zip(parties, self.experiment.labels(), strict=True)
        labels = [own["name"] or label for own, label in named]
        for label, own in zip(labels, columns, strict=True):
            if lacking := sorted(set().union(*columns) - set(own)):
                raise InputError(
                    f"{label} lacks the attribute '{lacking[0]}', which another graph has. "
                    f"Name those that all have in matching.columns."
                )
            for title in own:
                if not own[title] and any(other[title] for other in columns):
                    raise InputError(
                        f"the attribute '{title}' holds text in {label}, and only numbers in "
                        f"another graph. Mend it, or list it in matching.categorical."
                    )
        nodes = [f"{label}: {own['nodes']:,}" for label, own in zip(labels, parties, strict=True)]
        kinds = {True: "numeric", False: "categorical"}
        attributes = [f"{short(title)} ({kinds[numeric]})" for title, numeric in columns[0].items()]
        self._facts = {
            "Graphs": f"{len(parties):,}",
            "Nodes": some(nodes, 6),
            "Attributes": some(attributes, 8) or "none",
        }
        kept = ("nodes", "min_anchors", "digest")
        return {"numeric": columns[0], **{key: [own[key] for own in parties] for key in kept}}

    def overview(self) -> Overview:
        return Overview(dict(self._facts))

    def prepare(self, agreed: Tree) -> None:
        self._settings = self.experiment.matching
        self._nodes, self._min_anchors = agreed["nodes"], agreed["min_anchors"]
        compile_search()
        compile_assignment()

    def total_rounds(self) -> int:
        refined = self.experiment.matching.mode == "refined"
        return self.experiment.rounds if refined else min(self.experiment.rounds, FEATURE_ROUNDS)

    def start(self) -> Tree:
        return {"features": [], "pairs": [], "exchanges": 0}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        relay = Relay(federation)
        rng = randomness.generator(self.experiment.seed, "clusters", federation.round)
        features, pairs = state["features"], self._pairs(state)
        metrics: Metrics = {}
        with blas_threads(self.experiment.threads):
            if not features:
                features = self._upload(relay)
                # One more than is ranked, to see a tie at the last place.
                k = max(CANDIDATES + 1, self._settings.top_k)
                pairs = {
                    (a, b): Pair.begin(features[a], features[b], k, rng)
                    for a, b in self.experiment.pairs()
                }
            elif federation.round == FEATURE_ROUNDS:
                pairs, metrics = self._fit_metrics(pairs, features, relay, rng)
            else:
                pairs, metrics = self._refine(pairs, features, relay, rng)
        state = {
            "features": features,
            "pairs": [pair.to_tree() for pair in pairs.values()],
            "outcome": self._outcome(pairs)._asdict(),
            "exchanges": state["exchanges"] + relay.exchanges,
        }
        return state, metrics | self._counts(state)

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        return {
            f"{name}.{a}-{b}": torch.from_numpy(getattr(pair, name).copy())
            for (a, b), pair in self._pairs(state).items()
            for name in ("whitener", "metric")
        }

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        """Tell each party the match id of each of its rows; 0 is none."""
        groups, confidence = Outcome(**state["outcome"]).at_least(self._settings.min_confidence)
        each: dict[int, Tree] = {}
        for party, nodes in enumerate(self._nodes):
            present = np.flatnonzero(groups[:, party] >= 0)
            ids, sure = np.zeros(nodes, np.int64), np.zeros(nodes)
            ids[groups[present, party]] = present + 1
            sure[groups[present, party]] = confidence[present]
            each[party] = {"ids": ids, "confidence": sure, "candidates": {}}
        for (a, b), pair in self._pairs(state).items():
            rows, _, columns, scores = listed_candidates(pair.found, self._settings.top_k)
            each[a]["candidates"][b], each[b]["candidates"][a] = [rows, scores], [columns, scores]
        Relay(federation).ask("deliver", each)
        return self._counts(state | {"exchanges": state["exchanges"] + 1})

    def _upload(self, relay: Relay) -> list[np.ndarray]:
        """Relay the key agreement, and collect the masked features."""
        everyone = dict.fromkeys(range(self.experiment.population))
        keys = {party: own["key"] for party, own in relay.ask("announce", everyone).items()}
        offers = relay.ask("offer", everyone, keys)
        boxes = {
            party: {peer: own["boxes"][party] for peer, own in offers.items() if peer != party}
            for party in everyone
        }
        features = [own["features"] for own in relay.ask("features", boxes, keys).values()]
        for party, rows in enumerate(features):
            self._check(party, rows, features[0].shape[-1])
        return features

    def _fit_metrics(
        self,
        pairs: dict[Ends, Pair],
        features: list[np.ndarray],
        relay: Relay,
        rng: np.random.Generator,
    ) -> tuple[dict[Ends, Pair], Metrics]:
        region, losses, searches, pseudo_pairs = self.experiment.trust_region, {}, {}, 0
        weights = [1.0, 1.0]  # both ends hold the same pseudo pairs, and so the same loss
        for (a, b), pair in pairs.items():
            scatter, count = pair.scatter(features[a], features[b])
            losses[a, b], pseudo_pairs = [metric_loss(scatter)] * 2, pseudo_pairs + count
            searches[a, b] = region.begin(pair.metric, losses[a, b], weights)
        for _ in range(region.steps):
            reports = {
                ends: [region.report(search, side) for side in range(2)]
                for ends, search in searches.items()
                if not search["done"]
            }
            for ends, proposals in relay.ask_pairs("propose", reports).items():
                searches[ends] = region.judge(searches[ends], proposals, losses[ends], weights)
        fitted = {
            (a, b): pair.with_metric(searches[a, b]["point"], features[a], features[b], rng)
            for (a, b), pair in pairs.items()
        }
        return fitted, {"pseudo_pairs": pseudo_pairs, "trust_region_steps": relay.exchanges}

    def _refine(
        self,
        pairs: dict[Ends, Pair],
        features: list[np.ndarray],
        relay: Relay,
        rng: np.random.Generator,
    ) -> tuple[dict[Ends, Pair], Metrics]:
        anchors, labels = {}, self.experiment.labels()
        for (a, b), pair in pairs.items():
            least = max(self._min_anchors[a], self._min_anchors[b])
            if chosen := pair.anchors(least):
                anchors[a, b] = chosen
            else:
                relay.federation.note(
                    f"{labels[a]} and {labels[b]} have fewer than the {least} matches that "
                    f"refinement needs as anchors, so their matches are not refined."
                )
        refined = dict(pairs)
        for (a, b), sketches in relay.ask_pairs("refine", anchors).items():
            for party, rows in zip((a, b), sketches, strict=True):
                self._check(party, rows, self._settings.sketch_width)
            refined[a, b] = pairs[a, b].with_sketches(sketches, features[a], features[b], rng)
        return refined, {"anchors": sum(len(rows) for rows, _ in anchors.values())}

    def _pairs(self, state: Tree) -> dict[Ends, Pair]:
        return dict(zip(self.experiment.pairs(), map(Pair.from_tree, state["pairs"]), strict=False))

    def _outcome(self, pairs: dict[Ends, Pair]) -> Outcome:
        matches = {
            ends: (pair.matches.rows, pair.matches.columns, pair.confidence())
            for ends, pair in pairs.items()
        }
        return Outcome(*join(matches, self.experiment.population))

    def _counts(self, state: Tree) -> Metrics:
        _, confidence = Outcome(**state["outcome"]).at_least(self._settings.min_confidence)
        return {
            "matched": len(confidence),
            "mean_confidence": float(confidence.mean()) if len(confidence) else 0.0,
            "exchanges": state["exchanges"],
        }

    def _check(self, party: int, rows: Tree, width: int) -> None:
        if not isinstance(rows, np.ndarray) or rows.shape != (self._nodes[party], width):
            raise RunError(f"client {party} did not send {self._nodes[party]} rows of {width}.")
