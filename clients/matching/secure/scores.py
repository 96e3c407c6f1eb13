"""Step 1: the masked vectors, and the corrections that leave the server with padded levels.

(U + Ra)(V + Rb)ᵀ − U Rbᵀ − Ra (V + Rb)ᵀ = U Vᵀ. The server computes the first term, A the
second and B the third.
"""

import numpy as np

from fedlab.workloads.matching.secure.layout import LEVEL_MASK, RING_BITS, top_bits

from .link import Pass

_RING_MASK = (1 << RING_BITS) - 1


class Scores:
    """`numbers` is U for A and V for B, in the order of the pass."""

    def __init__(self, this: Pass, numbers: np.ndarray) -> None:
        self._pass = this
        ra, rb = (mask(this, side, numbers.shape[1]) for side in range(2))
        own = numbers.astype(np.int32).view(np.uint32)  # negative ones wrap, as in the ring
        self.masked = (own + (ra, rb)[this.side]) & _RING_MASK
        factors = (numbers, rb) if this.side == 0 else (ra, self.masked)
        self._left, self._right = (np.asarray(factor, np.float64) for factor in factors)

    def corrections(self, piece: int) -> np.ndarray:
        this = self._pass
        found = top_bits(self._left[this.grid.pieces()[piece]], self._right)
        found += this.pad(this.side, piece)
        if this.side == 0 and this.noise:
            draws = this.own.of("noise", piece).draw(np.uint8, *found.shape)
            found -= (draws * np.uint16(this.noise + 1) >> 8).astype(np.uint8)
        return np.bitwise_and(found, LEVEL_MASK, out=found)


def mask(this: Pass, side: int, width: int) -> np.ndarray:
    """Ra or Rb."""
    return this.common.of("mask", side).draw(np.uint32, this.grid[side], width) & _RING_MASK
