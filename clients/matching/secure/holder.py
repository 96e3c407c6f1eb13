"""One holder in one matching: what it remembers, and its answer to each message of a pass."""

from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csr_array

from fedlab.core import SiteRule, Tree
from fedlab.workloads.matching.secure.keys import Key
from fedlab.workloads.matching.secure.layout import is_array

from . import signs, sums, tokens, vectors
from .link import Link, Pass
from .scores import Scores

NO_NODES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Profile:
    """What does not change during a matching."""

    adjacency: csr_array
    features: np.ndarray
    known: np.ndarray
    """Its nodes of the known pairs, in the same order as the other holder's."""
    has_attributes: bool
    has_prices: bool
    buckets: int
    starts_with_sketch: bool = False


@dataclass
class Memory:
    """It lasts from message to message. Its arrays are replaced, and never changed in place."""

    prices: np.ndarray
    """For each node outside the known pairs."""
    anchors: list[np.ndarray]
    bar: float = vectors.FIRST_BAR
    found: np.ndarray = field(default_factory=NO_NODES.copy)
    """The nodes that this round has matched so far, by slot."""
    above: np.ndarray | None = None
    """From this round's first pass, for the prices of the next round."""
    header: Tree = None
    """The latest pass, as the server announced it."""
    answered: int = 0
    """How many of its messages."""
    sums: list[np.ndarray] = field(default_factory=list)


class Holder:
    def __init__(self, profile: Profile, link: Link, saved: Tree) -> None:
        self._profile, self._link = profile, link
        known, nodes = profile.known, len(profile.features)
        anchors = [known] if profile.starts_with_sketch else []
        first = {"prices": np.zeros(nodes - len(known)), "anchors": anchors}
        self.memory = Memory(**saved or first)
        self.cached: Scores | None = None
        """It saves work between the pieces of a pass, and can be made again from the memory."""

    def position(self) -> list[int]:
        """The number of the pass, and of the answer within it. It must only ever rise."""
        return [*self.memory.header["number"], self.memory.answered]

    def scores(self, question: Tree) -> Tree:
        """Opens a pass. The slots of the one before come with it."""
        memory, header = self.memory, question["header"]
        if memory.header:
            if header["number"] <= memory.header["number"]:
                raise SiteRule("it has already answered this pass number, or a later one.")
            self._take_slots(question["slots"])
            if header["number"][-1] == 0:
                self._close_round()
        memory.header, memory.answered, self.cached = header, 1, None
        _require(self._pass.grid[self._link.side] == len(self._left()))
        memory.sums = sums.no_sums(self._pass.grid)
        return {"vectors": self._scores().masked, "corrections": self._corrections(0)}

    def more_scores(self, question: Tree) -> Tree:
        """Takes the shares of one piece, and gives the corrections of the next."""
        _require(self.memory.answered < len(self._pass.grid.pieces()))
        piece = self.memory.answered
        self._take_shares(question["shares"])
        return {"corrections": self._corrections(piece)}

    def compare(self, question: Tree) -> Tree:
        """Takes the shares of the last piece."""
        memory, this = self.memory, self._pass
        _require(memory.answered == len(this.grid.pieces()))
        self._take_shares(question["shares"])
        tags, top_bits = signs.tags(this, sums.differences(this, memory.sums, round(memory.bar)))
        memory.sums = []
        return {"tags": tags, "top_bits": top_bits}

    def choose(self, question: Tree) -> Tree:
        memory, this = self.memory, self._pass
        _require(memory.answered == len(this.grid.pieces()) + 1)
        queries = this.grid.queries(question["queries"]) if this.side == 0 else question["queries"]
        _require(all(is_array(queries[s], np.uint64, *this.grid.query_shape(s)) for s in range(2)))
        veil = signs.veil(this)
        if memory.header["number"][-1] == 0 and self._prices_are_on():
            memory.above = (question["above"] ^ veil.above[this.side])[np.argsort(this.order())]
        memory.answered += 1
        return {"tokens": tokens.answers(this, queries, veil.partners)}

    def matched(self, slots: np.ndarray) -> np.ndarray:
        """After the last pass: its matched nodes by slot, the known pairs first."""
        if self.memory.header:
            _require(self.memory.header["last"])
            self._take_slots(slots)
        return np.concatenate([self._profile.known, self.memory.found])

    def agreement_tags(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each slot of the first run, a tag of the slot that its node has in the second.

        The two holders' tags are equal where the second run made the same pair. The key is of the
        last pass, so that a round that is played again repeats no tag.
        """
        slots = np.full(len(self._profile.features), -1 - self._link.side)
        slots[second] = np.arange(len(second))
        key = self._link.common.of("agreement", self.memory.header)
        tags = (key.of(*both).secret[:8] for both in enumerate(slots[first].tolist()))
        return np.frombuffer(b"".join(tags), np.uint64)

    @property
    def _pass(self) -> Pass:
        return self._link.open(self.memory.header)

    def _left(self) -> np.ndarray:
        return nodes_left(len(self._profile.features), self._profile.known, self.memory.found)

    def _prices_are_on(self) -> bool:
        return self._profile.has_prices and bool(self.memory.anchors)

    def _scores(self) -> Scores:
        if self.cached is None:
            profile, memory, this = self._profile, self.memory, self._pass
            nodes, count = self._left()[this.order()], len(profile.features)
            own = profile.features[nodes]
            if memory.anchors:
                key = self._link.common.of("buckets", memory.header["number"][:-1])
                codes = vectors.anchor_codes(count, memory.anchors, profile.buckets, key)
                sketch = profile.adjacency[nodes] @ codes
                own = vectors.with_sketch(sketch, own, profile.has_attributes)
            prices = None
            if self._prices_are_on():
                prices = memory.prices[np.searchsorted(nodes_left(count, profile.known), nodes)]
            self.cached = Scores(this, vectors.whole_numbers(own, prices, this.noise, this.side))
        return self.cached

    def _corrections(self, piece: int) -> np.ndarray:
        corrections = self._scores().corrections(piece)
        if piece == len(self._pass.grid.pieces()) - 1:
            self.cached = None
        return corrections

    def _take_shares(self, given: Tree) -> None:
        """A is sent a seed, and B the numbers."""
        memory, this = self.memory, self._pass
        piece = memory.answered - 1
        shape = this.grid.piece_shape(piece)
        shares = Key(given).draw(np.uint64, *shape) if this.side == 0 else given
        _require(is_array(shares, np.uint64, *shape))
        memory.sums = sums.with_piece(this, memory.sums, piece, shares)
        memory.answered += 1

    def _take_slots(self, slots: np.ndarray) -> None:
        memory, this = self.memory, self._pass
        _require(memory.answered == len(this.grid.pieces()) + 2)
        memory.found = np.concatenate([memory.found, slot_nodes(this, self._left(), slots)])
        memory.answered += 1

    def _close_round(self) -> None:
        memory = self.memory
        if memory.above is not None:
            round = memory.header["number"][-2]
            memory.prices, memory.bar = vectors.repriced(
                memory.prices, memory.bar, memory.above, round
            )
        newest = np.concatenate([memory.found, self._profile.known])
        memory.anchors = [newest, *memory.anchors][: vectors.REMEMBERED_ROUNDS]
        memory.found, memory.above = NO_NODES, None


def nodes_left(nodes: int, *taken: np.ndarray) -> np.ndarray:
    return np.delete(np.arange(nodes), np.concatenate(taken))


def slot_nodes(this: Pass, left: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The nodes behind the places that the server found in step 3."""
    _require(len(np.unique(slots)) == len(slots) and bool((slots >= 0).all()))
    return left[this.order()[this.mix(this.side)[slots]]]


def _require(condition: bool) -> None:
    if not condition:
        raise SiteRule("the server's message does not follow the protocol of secure matching.")
