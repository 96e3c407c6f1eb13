"""The rounds of the modes `refined` and `features`. All pairs of graphs go side by side."""

import numpy as np

from fedlab.base import randomness
from fedlab.core import Metrics, RunError, Tree
from fedlab.workloads.matching.experiment import FEATURE_ROUNDS, MatchingExperiment
from fedlab.workloads.matching.outcome import Outcome, listed_candidates
from fedlab.workloads.matching.search import compile_search

from .assignment import CANDIDATES, compile_assignment, join
from .metric import metric_loss
from .pair import Pair
from .relay import Ends, Relay


class MaskedRounds:
    is_cut_short = False

    def __init__(self, experiment: MatchingExperiment, agreed: Tree) -> None:
        self.experiment, self._settings = experiment, experiment.matching
        self._nodes, self._min_anchors = agreed["nodes"], agreed["min_anchors"]
        self.mode = "features" if self._settings.mode == "features" else "refined"
        self.rounds = experiment.rounds
        if self.mode == "features":
            self.rounds = min(self.rounds, FEATURE_ROUNDS)
        compile_search()
        compile_assignment()

    def facts(self) -> dict[str, str]:
        return {"Mode": self.mode}

    def start(self) -> Tree:
        return {"features": [], "pairs": []}

    def model(self, state: Tree) -> dict[str, np.ndarray]:
        return {
            f"{name}.{a}-{b}": getattr(pair, name)
            for (a, b), pair in self._pairs(state).items()
            for name in ("whitener", "metric")
        }

    def candidates(self, state: Tree) -> dict[Ends, tuple[np.ndarray, ...]]:
        pairs, k = self._pairs(state), self._settings.top_k
        return {ends: listed_candidates(pair.found, k) for ends, pair in pairs.items()}

    def round(self, state: Tree, relay: Relay) -> tuple[Tree, Metrics]:
        rng = randomness.generator(self.experiment.seed, "clusters", relay.federation.round)
        features, pairs = state["features"], self._pairs(state)
        metrics: Metrics = {}
        if not features:
            features = self._upload(relay)
            # One more than is ranked, to see a tie at the last place.
            k = max(CANDIDATES + 1, self._settings.top_k)
            pairs = {
                (a, b): Pair.begin(features[a], features[b], k, rng)
                for a, b in self.experiment.pairs()
            }
        elif relay.federation.round == FEATURE_ROUNDS:
            pairs, metrics = self._fit_metrics(pairs, features, relay, rng)
        else:
            pairs, metrics = self._refine(pairs, features, relay, rng)
        state = {
            "features": features,
            "pairs": [pair.to_tree() for pair in pairs.values()],
            "outcome": self._outcome(pairs)._asdict(),
        }
        return state, metrics

    def _upload(self, relay: Relay) -> list[np.ndarray]:
        answers = relay.agree_keys("features", self.experiment.population)
        features = [own["features"] for own in answers.values()]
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

    def _check(self, party: int, rows: Tree, width: int) -> None:
        if not isinstance(rows, np.ndarray) or rows.shape != (self._nodes[party], width):
            raise RunError(f"client {party} did not send {self._nodes[party]} rows of {width}.")
