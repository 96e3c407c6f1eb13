"""The server half of graph matching: it settles the mode, plays its rounds, and delivers."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedlab.base.compiled import blas_threads
from fedlab.core import Federation, InputError, Metrics, Overview, ServerHalf, Tree
from fedlab.data.wording import short, some
from fedlab.workloads.matching.experiment import MatchingExperiment
from fedlab.workloads.matching.outcome import Outcome

from .masked import MaskedRounds
from .mode import choose_mode
from .probability import LEAST_AGREEMENT
from .relay import Relay
from .secure.rounds import SecureRounds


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
        agreed = {"numeric": columns[0], **{key: [own[key] for own in parties] for key in kept}}
        mode = choose_mode(self.experiment.matching, parties)
        self._warnings = [mode.warning] if mode.warning else []
        self._labels = labels
        if with_known := self._with_known(parties):
            agreed["known"] = with_known
        if mode.is_secure:
            counts = set.intersection(*(set(own["counts"]) for own in parties))
            agreed["secure"] = {"counts": sorted(counts)}
        return agreed

    def overview(self) -> Overview:
        return Overview(self._facts | self._rounds.facts(), warnings=list(self._warnings))

    def prepare(self, agreed: Tree) -> None:
        self._settings, self._nodes = self.experiment.matching, agreed["nodes"]
        self._rounds: SecureRounds | MaskedRounds = (
            SecureRounds if "secure" in agreed else MaskedRounds
        )(self.experiment, agreed)
        self.last_round_is_partial = self._rounds.is_cut_short

    def total_rounds(self) -> int:
        return self._rounds.rounds

    def start(self) -> Tree:
        return self._rounds.start() | {"exchanges": 0}

    def round(self, state: Tree, federation: Federation) -> tuple[Tree, Metrics]:
        relay = Relay(federation)
        with blas_threads(self.experiment.threads):
            new, metrics = self._rounds.round(state, relay)
        if federation.round == 1 and metrics.get("known_pairs") == 0:
            federation.note(
                "Warning: no pair is known. Check that the graphs' keys are written alike."
            )
        new["exchanges"] = state["exchanges"] + relay.exchanges
        return new, metrics | self._counts(new)

    def model(self, state: Tree) -> Mapping[str, Tensor]:
        return {name: torch.tensor(array) for name, array in self._rounds.model(state).items()}

    def finish(self, state: Tree, federation: Federation, folder: Path) -> Metrics:
        """Tell each party the match id of each of its rows; 0 is none."""
        if "outcome" not in state:
            raise InputError("the run lacks its last round, which matches. Ask for one more round.")
        self._warn_of_disagreement(state, federation)
        outcome = Outcome(**state["outcome"]).at_least(self._settings.min_confidence)
        each: dict[int, Tree] = {}
        for party, nodes in enumerate(self._nodes):
            present = np.flatnonzero(outcome.groups[:, party] >= 0)
            ids = np.zeros(nodes, np.int64)
            ids[outcome.groups[present, party]] = present + 1
            measures = {
                title: np.append(0.0, own)[ids] for title, own in outcome.measures().items()
            }
            each[party] = {"ids": ids, "measures": measures, "candidates": {}}
        for (a, b), (rows, _, columns, scores) in self._rounds.candidates(state).items():
            each[a]["candidates"][b], each[b]["candidates"][a] = [rows, scores], [columns, scores]
        Relay(federation).ask("deliver", each)
        return self._counts(state | {"exchanges": state["exchanges"] + 1})

    def _with_known(self, parties: list[Tree]) -> list[int]:
        """The parties that look for known pairs. It takes two."""
        found = [party for party, own in enumerate(parties) if own["has_known"]]
        if len(found) < 2 and self.experiment.matching.known:
            raise InputError(
                "matching.known is set, but fewer than two sites list their nodes' keys. "
                "Each names its own table as `known` in its site.toml."
            )
        if len(found) == 1:
            self._warnings.append(f"only {self._labels[found[0]]} lists keys, so no pair is known.")
        return found if len(found) > 1 else []

    def _warn_of_disagreement(self, state: Tree, federation: Federation) -> None:
        for (a, b), share in zip(self.experiment.pairs(), state.get("agreement", ()), strict=False):
            if share < LEAST_AGREEMENT:
                federation.note(
                    f"Warning: two independent runs agree on only {share:.0%} of the matches "
                    f"between {self._labels[a]} and {self._labels[b]}, so none can be trusted. The "
                    "graphs may be unrelated, or too different. Attributes or known pairs can help."
                )

    def _counts(self, state: Tree) -> Metrics:
        if "outcome" not in state:  # the secure mode has none before its last round
            return {"exchanges": state["exchanges"]}
        outcome = Outcome(**state["outcome"]).at_least(self._settings.min_confidence)
        counts: Metrics = {"matched": len(outcome.groups)}
        for title, values in outcome.measures().items():
            counts[f"mean_{title}"] = float(values.mean()) if len(values) else 0.0
        if "agreement" in state:
            counts["agreement"] = float(np.mean(state["agreement"]))
        return counts | {"exchanges": state["exchanges"]}
