"""The server's calls to the parties."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedlab.core import Call, Federation, RunError, Tree

Ends = tuple[int, int]


class SetUp(NamedTuple):
    answers: dict[int, Tree]
    known: dict[Ends, list[Tree]]
    """What both ends say of their known pairs: the count in the secure mode, or else the rows."""


class Relay:
    """A round's exchanges. Every party that is asked must answer."""

    def __init__(self, federation: Federation) -> None:
        self.federation, self.exchanges = federation, 0

    def ask(self, step: str, each: Mapping[int, Tree], payload: Tree = None) -> dict[int, Tree]:
        self.exchanges += 1
        call = Call(step, sorted(each), payload, each, gather=True, quorum=len(each))
        return {party: update.values for party, update in self.federation.call(call).each.items()}

    def ask_pairs(
        self, step: str, questions: Mapping[Ends, Tree], payload: Tree = None
    ) -> dict[Ends, list[Tree]]:
        """One exchange, in which both ends of each pair get their own question."""
        each: dict[int, Tree] = {}
        for (a, b), (for_a, for_b) in questions.items():
            each.setdefault(a, {})[b], each.setdefault(b, {})[a] = for_a, for_b
        answers = self.ask(step, each, payload) if each else {}
        return {(a, b): [answers[a][b], answers[b][a]] for a, b in questions}

    def agree_keys(self, step: str, parties: int, with_known: list[int]) -> SetUp:
        """Pass on the parties' keys and boxes, and have them find their known pairs.

        `step` opens the boxes, which proves to each party who the others are.
        """
        everyone = dict.fromkeys(range(parties))
        keys = {party: own["key"] for party, own in self.ask("announce", everyone).items()}
        offers = {party: own["boxes"] for party, own in self.ask("offer", everyone, keys).items()}
        answers = self.ask(step, _addressed(offers), keys)
        if not with_known:
            return SetUp(answers, {})
        boxes = dict.fromkeys(with_known)
        if not self.federation.simulated:
            for intersecting in ("blind_keys", "reblind_keys"):
                boxes = _addressed(self.ask(intersecting, boxes, keys))
        told = self.ask("find_known", boxes, keys)
        return SetUp(answers, {(a, b): [told[a][b], told[b][a]] for a, b in combinations(told, 2)})


def check_rows(party: int, rows: Tree, count: int, nodes: int) -> None:
    is_list = isinstance(rows, np.ndarray) and rows.dtype == np.int64 and rows.shape == (count,)
    if not is_list or len(np.intersect1d(rows, np.arange(nodes))) < count:
        raise RunError(f"client {party} did not name {count} different rows of its own.")


def _addressed(sent: Mapping[int, Tree]) -> dict[int, Tree]:
    """From each party's boxes for its peers, each party's boxes from its peers."""
    return {to: {by: own[to] for by, own in sent.items() if by != to} for to in sent}
