"""The numbers of one pass, and how they are laid out in its messages."""

from typing import NamedTuple

import numpy as np

from fedlab.base.compiled import compiled

from .keys import Key

RING_BITS, FRACTION_BITS = 20, 14
"""Products are taken modulo 2²⁰. Their top 6 bits are the level."""
LEVEL_MASK = 63
PIECE_PAIRS = 4_000_000
"""The pairs of nodes in one piece, whose shares take 32 MB."""
TAGS = 64
"""For each comparison: one for each bit of a share."""


class Signs(NamedTuple):
    """One bit for each comparison of a pass, read as what it stands for."""

    partners: tuple[np.ndarray, np.ndarray]
    """The number of each row's best column, and of each column's best row."""
    above: tuple[np.ndarray, np.ndarray]
    """For each row, and each column: whether its total weight is above the bar."""


class Grid(NamedTuple):
    """The pairs of one pass: a row for each of A's nodes in it, and a column for each of B's."""

    rows: int
    columns: int

    def pieces(self) -> list[slice]:
        height = max(PIECE_PAIRS // self.columns, 1)
        return [slice(top, min(top + height, self.rows)) for top in range(0, self.rows, height)]

    def piece_shape(self, piece: int) -> tuple[int, int]:
        rows = self.pieces()[piece]
        return rows.stop - rows.start, self.columns

    def partner_bits(self, side: int) -> int:
        """The bits in the number of a partner of this side's nodes."""
        return max((self[1 - side] - 1).bit_length(), 1)

    def comparisons(self) -> int:
        return sum(self[side] * (self.partner_bits(side) + 1) for side in range(2))

    def read(self, bits: np.ndarray) -> Signs:
        """The rows come first. Each node has its partner's bits, lowest first, then its total's."""
        split = self.rows * (self.partner_bits(0) + 1)
        a, b = bits[:split].reshape(self.rows, -1), bits[split:].reshape(self.columns, -1)
        rows, columns = (own[:, :-1] @ (1 << np.arange(own.shape[1] - 1)) for own in (a, b))
        return Signs((rows, columns), (a[:, -1], b[:, -1]))

    def query_shape(self, side: int) -> tuple[int, int]:
        """For each node of this side, a bit for each number that a partner could have, in words."""
        return self[side], max((1 << self.partner_bits(side)) // 64, 1)

    def queries(self, seed: bytes) -> list[np.ndarray]:
        return [Key(seed).of(side).draw(np.uint64, *self.query_shape(side)) for side in range(2)]


def top_bits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """top6(left rightᵀ). Sums of under 2¹³ products of 20-bit numbers are exact in float64."""
    return _top_bits(left @ right.T)


def is_array(value: object, dtype: type[np.generic], *shape: int) -> bool:
    """Compiled loops check no bounds, so all that arrives in a message is checked first."""
    return isinstance(value, np.ndarray) and value.dtype == dtype and value.shape == shape


@compiled
def _top_bits(products: np.ndarray) -> np.ndarray:
    levels = np.empty(products.shape, np.uint8)
    for i in range(products.shape[0]):
        for j in range(products.shape[1]):
            levels[i, j] = (np.int64(products[i, j]) >> FRACTION_BITS) & LEVEL_MASK
    return levels
