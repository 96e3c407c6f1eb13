"""Step 2, first half: shares of the sums of weights that spell out each node's best partner.

Shares are numbers modulo 2⁶⁴ − 1. There, NOT x is −x, and turning x left by r bits is 2ʳ x.
"""

from typing import Any

import numpy as np

from fedlab.base.compiled import compiled
from fedlab.workloads.matching.secure.layout import LEVEL_MASK, Grid

from .link import Pass

Sums = list[np.ndarray]
"""For the rows, then the columns. Entry [b, node] adds up the partners whose number has bit b set,
and the entry after the last bit adds up all of them."""

_LOW, _HALF, _WORD = np.uint64(2**32 - 1), np.uint64(32), np.uint64(64)


def no_sums(grid: Grid) -> Sums:
    return [np.zeros((grid.partner_bits(side) + 1, grid[side]), np.uint64) for side in range(2)]


def with_piece(this: Pass, sums: Sums, piece: int, shares: np.ndarray) -> Sums:
    """Shares of 2ᶻ, turned left by ra + rb bits, are shares of the weights 2^level."""
    rows, columns = (own.copy() for own in sums)
    turns = this.pad(0, piece) + this.pad(1, piece)
    _add_weights(shares, turns, this.grid.pieces()[piece].start, rows, columns)
    return [rows, columns]


def differences(this: Pass, sums: Sums, bar: int) -> np.ndarray:
    """This holder's share of each number whose sign is wanted, in the order of `Grid.read`."""
    parts = []
    for side, own in enumerate(sums):
        ones, total = own[:-1], own[-1]
        bits = _plus(_plus(ones, ones), ~total)  # ones − zeros
        if side == this.side:  # a bar is private, so its owner alone subtracts it
            total = _plus(total, ~np.full_like(total, 1 << bar))
        parts.append(np.vstack([bits, total]).T.ravel())
    return np.concatenate(parts)


@compiled
def _plus(a: Any, b: Any) -> Any:
    """For arrays or single numbers. A carry is worth 2⁶⁴, which is 1."""
    total = a + b
    return total + (total < a) * np.uint64(1)


@compiled
def _add_into(target: np.ndarray, values: np.ndarray) -> None:
    for place in range(len(values)):
        target[place] = _plus(target[place], values[place])


@compiled
def _total(values: np.ndarray) -> np.uint64:
    """In halves, which cannot carry, so that the processor adds many at once."""
    low = high = np.uint64(0)
    for place in range(len(values)):
        low += values[place] & _LOW
        high += values[place] >> _HALF
    return _plus(low, (high << _HALF) | (high >> _HALF))


@compiled
def _add_weights(
    shares: np.ndarray, turns: np.ndarray, top: int, rows: np.ndarray, columns: np.ndarray
) -> None:
    weights = np.empty(shares.shape[1], np.uint64)
    for i in range(len(shares)):
        for j in range(len(weights)):
            turn = np.uint64(turns[i, j] & LEVEL_MASK)
            back = (_WORD - turn) & np.uint64(LEVEL_MASK)
            weights[j] = (shares[i, j] << turn) | (shares[i, j] >> back)
        for bit in range(len(columns) - 1):
            if (top + i) >> bit & 1:
                _add_into(columns[bit], weights)
        _add_into(columns[-1], weights)
        # The upper half has the highest bit set. Folded onto the lower half, it leaves the same
        # task for the next bit.
        size = len(weights)
        for bit in range(len(rows) - 2, -1, -1):
            upper = weights[1 << bit : size]
            rows[bit, top + i] = _total(upper)
            _add_into(weights, upper)
            size = min(size, 1 << bit)
        rows[-1, top + i] = weights[0]
