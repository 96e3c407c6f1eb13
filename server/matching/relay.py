"""The server's calls to the parties."""

from collections.abc import Mapping

from fedlab.core import Call, Federation, Tree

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

    def agree_keys(self, step: str, parties: int) -> dict[int, Tree]:
        """Pass on the parties' keys and boxes. `step` opens the boxes, and gives the answers."""
        everyone = dict.fromkeys(range(parties))
        keys = {party: own["key"] for party, own in self.ask("announce", everyone).items()}
        offers = self.ask("offer", everyone, keys)
        boxes = {
            party: {peer: own["boxes"][party] for peer, own in offers.items() if peer != party}
            for party in everyone
        }
        return self.ask(step, boxes, keys)
