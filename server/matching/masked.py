"""The rounds of the modes `refined` and `features`. All pairs of graphs go side by side."""

from dataclasses import replace

import numpy as np

from fedlab.base import randomness
from fedlab.core import InputError, Metrics, RunError, Tree
from fedlab.workloads.matching.experiment import FEATURE_ROUNDS, MatchingExperiment
from fedlab.workloads.matching.outcome import listed_candidates
from fedlab.workloads.matching.search import compile_search

from .assignment import CANDIDATES, NO_PAIRS, compile_assignment
from .metric import metric_loss
from .pair import Pair
from .probability import Found, result
from .relay import Ends, Relay, check_rows


class MaskedRounds:
    is_cut_short = False

    def __init__(self, experiment: MatchingExperiment, agreed: Tree) -> None:
        self.experiment, self._settings = experiment, experiment.matching
        self._nodes, self._min_anchors = agreed["nodes"], agreed["min_anchors"]
        self._with_known = agreed.get("known", [])
        self.mode = "features" if self._settings.mode == "features" else "refined"
        self.rounds = experiment.rounds
        if self.mode == "features":
            self.rounds = min(self.rounds, FEATURE_ROUNDS)
        if self._settings.repeats > 1 and self.rounds <= FEATURE_ROUNDS:
            raise InputError(
                "the runs of matching.repeats would be the same, since they differ only once they "
                f"refine. Use the mode `refined` with over {FEATURE_ROUNDS} rounds, or `secure`."
            )
        # A second run sees the rows in another order, or it would break every tie as the first did.
        self._orders = [[np.arange(nodes) for nodes in self._nodes]]
        if self._settings.repeats > 1:
            rng = randomness.generator(experiment.seed, "second run")
            self._orders.append([rng.permutation(nodes) for nodes in self._nodes])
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
            features, pairs = self._begin(relay, rng)
            runs = [pairs]
            if self._with_known:
                metrics = {"known_pairs": sum(len(pair.known) for pair in pairs.values())}
        elif relay.federation.round == FEATURE_ROUNDS:
            pairs, metrics = self._fit_metrics(pairs, features, relay, rng)
            runs = [pairs] + [self._second(pairs, features, rng) for _ in self._orders[1:]]
        else:
            refined = [
                self._refine(self._pairs(state, repeat), features, relay, rng, repeat)
                for repeat in range(self._settings.repeats)
            ]
            runs, metrics = [pairs for pairs, _ in refined], refined[0][1]
        trees = [pair.to_tree() for pairs in runs for pair in pairs.values()]
        return {"features": features, "pairs": trees} | self._result(runs), metrics

    def _begin(
        self, relay: Relay, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], dict[Ends, Pair]]:
        answers, told = relay.agree_keys("features", self.experiment.population, self._with_known)
        features = [own["features"] for own in answers.values()]
        for party, rows in enumerate(features):
            self._check(party, rows, features[0].shape[-1])
        # One more than is ranked, to see a tie at the last place.
        k, pairs = max(CANDIDATES + 1, self._settings.top_k), {}
        for a, b in self.experiment.pairs():
            known = NO_PAIRS
            if both := told.get((a, b)):
                for party, rows in zip((a, b), both, strict=True):
                    check_rows(party, rows, np.size(both[0]), self._nodes[party])
                known = np.column_stack(both)
            pairs[a, b] = Pair.begin(features[a], features[b], k, rng, known)
        return features, pairs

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

    def _second(
        self, pairs: dict[Ends, Pair], features: list[np.ndarray], rng: np.random.Generator
    ) -> dict[Ends, Pair]:
        """The start of the second run: the same metrics, with the rows in its own order."""
        orders, second = self._orders[1], {}
        for ends, pair in pairs.items():
            x, y = (features[party][orders[party]] for party in ends)
            own = zip(ends, pair.known.T, strict=True)
            known = np.column_stack([np.argsort(orders[party])[rows] for party, rows in own])
            second[ends] = replace(pair, known=known).with_metric(pair.metric, x, y, rng)
        return second

    def _refine(
        self,
        pairs: dict[Ends, Pair],
        features: list[np.ndarray],
        relay: Relay,
        rng: np.random.Generator,
        repeat: int,
    ) -> tuple[dict[Ends, Pair], Metrics]:
        anchors, labels, orders = {}, self.experiment.labels(), self._orders[repeat]
        for (a, b), pair in pairs.items():
            least = max(self._min_anchors[a], self._min_anchors[b])
            if chosen := pair.anchors(least):
                anchors[a, b] = orders[a][chosen[0]], orders[b][chosen[1]]
            else:
                relay.federation.note(
                    f"{labels[a]} and {labels[b]} have fewer than the {least} matches that "
                    f"refinement needs as anchors, so their matches are not refined."
                )
        refined = dict(pairs)
        for (a, b), sketches in relay.ask_pairs("refine", anchors, repeat or None).items():
            for party, rows in zip((a, b), sketches, strict=True):
                self._check(party, rows, self._settings.sketch_width)
            x, y = features[a][orders[a]], features[b][orders[b]]
            newest = [sketches[0][orders[a]], sketches[1][orders[b]]]
            refined[a, b] = pairs[a, b].with_sketches(newest, x, y, rng)
        return refined, {"anchors": sum(len(rows) for rows, _ in anchors.values())}

    def _pairs(self, state: Tree, repeat: int = 0) -> dict[Ends, Pair]:
        ends = self.experiment.pairs()
        trees = state["pairs"][repeat * len(ends) :]
        return dict(zip(ends, map(Pair.from_tree, trees), strict=False))

    def _result(self, runs: list[dict[Ends, Pair]]) -> Tree:
        found = {}
        for (a, b), pair in runs[0].items():
            found[a, b] = own = Found(pair.matches.rows, pair.matches.columns, pair.confidence())
            if len(runs) > 1:
                second, orders = runs[1][a, b].matches, self._orders[1]
                partners = np.full(self._nodes[a], -1)
                partners[orders[a][second.rows]] = orders[b][second.columns]
                # Runs that were never refined agree, and that says nothing.
                repeated = (partners[own.rows] == own.columns) & bool(pair.refinements)
                found[a, b] = own._replace(repeated=repeated)
        return result(found, self.experiment.population, self.mode)

    def _check(self, party: int, rows: Tree, width: int) -> None:
        if not isinstance(rows, np.ndarray) or rows.shape != (self._nodes[party], width):
            raise RunError(f"client {party} did not send {self._nodes[party]} rows of {width}.")
