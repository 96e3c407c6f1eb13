"""What the server computes in one pass. Each method takes A's answer and B's, in that order."""

import numpy as np

from fedlab.base.compiled import compiled
from fedlab.core import RunError, Tree
from fedlab.workloads.matching.secure.keys import Key
from fedlab.workloads.matching.secure.layout import LEVEL_MASK, TAGS, Grid, is_array, top_bits


class ServerPass:
    """`key` is the server's alone. Each seed that it gives away goes to A and never to B."""

    def __init__(self, grid: Grid, key: Key) -> None:
        self.grid, self._key = grid, key
        self._vectors: list[np.ndarray] = []

    def shares(self, piece: int, answers: list[Tree]) -> list[Tree]:
        """Step 1: z = level − ra − rb, and two shares of 2ᶻ."""
        if piece == 0:
            width = np.shape(answers[0]["vectors"])[-1]
            for own, nodes in zip(answers, self.grid, strict=True):
                _require(is_array(own["vectors"], np.uint32, nodes, width), "vectors")
            self._vectors = [own["vectors"].astype(np.float64) for own in answers]
        z = top_bits(self._vectors[0][self.grid.pieces()[piece]], self._vectors[1])
        for own in answers:
            _require(is_array(own["corrections"], np.uint8, *z.shape), "corrections")
            z -= own["corrections"]
        seed = self._key.of("shares", piece)
        shares = seed.draw(np.uint64, *z.shape)
        _subtract_from_powers(shares, z)
        return [{"shares": seed.secret}, {"shares": shares}]

    def queries(self, answers: list[Tree], opens_round: bool) -> list[Tree]:
        """Step 2 ends with each sign under a veil. Step 3 asks for the veiled best partners.

        A holder can unveil the signs of its totals, so it gets only those that its prices need.
        """
        count = self.grid.comparisons()
        for own in answers:
            _require(is_array(own["tags"], np.uint32, count, TAGS), "tags")
            _require(is_array(own["top_bits"], np.uint8, (count + 7) // 8), "top bits")
        a, b = answers
        carries = (a["tags"] == b["tags"]).any(1)
        signs = self.grid.read(carries ^ np.unpackbits(a["top_bits"] ^ b["top_bits"], count=count))
        seed = self._key.of("queries").secret
        flipped = self.grid.queries(seed)
        for words, partners in zip(flipped, signs.partners, strict=True):
            bits = np.uint64(1) << (partners % 64).astype(np.uint64)
            words[np.arange(len(words)), partners // 64] ^= bits
        above = signs.above if opens_round else (None, None)
        return [{"queries": seed, "above": above[0]}, {"queries": flipped, "above": above[1]}]

    def slots(self, answers: list[Tree]) -> list[np.ndarray]:
        """Step 3: the places of the rows and columns that chose each other, in a random order."""
        for own in answers:
            for tokens, nodes in zip(own["tokens"], self.grid, strict=True):
                _require(is_array(tokens, np.uint64, nodes), "tokens")
        rows, columns = (answers[0]["tokens"][s] ^ answers[1]["tokens"][s] for s in range(2))
        _, *places = np.intersect1d(rows, columns, return_indices=True)
        # Sorted by token, which the holders know, the order would tell them the partners.
        order = self._key.of("slots").shuffle(len(places[0]))
        return [own[order] for own in places]


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise RunError(f"a holder sent {what} of the wrong shape or type.")


@compiled
def _subtract_from_powers(shares: np.ndarray, z: np.ndarray) -> None:
    """Each share s becomes 2ᶻ − s modulo 2⁶⁴ − 1."""
    for i in range(shares.shape[0]):
        for j in range(shares.shape[1]):
            power = np.uint64(1) << np.uint64(z[i, j] & LEVEL_MASK)
            total = power + ~shares[i, j]
            shares[i, j] = total + np.uint64(total < power)
