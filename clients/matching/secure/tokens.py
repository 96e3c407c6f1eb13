"""Step 3: shares of the token of each node's best pair, though nobody knows which pair that is.

A's and B's queries differ in one bit, so all tokens but that one cancel in the XOR of the answers.
"""

import numpy as np

from fedlab.base.compiled import compiled

from .link import Pass

_ONE = np.uint64(1)
_LOWER_HALVES = np.array([(2**64 - 1) // (2**2**bit + 1) for bit in range(6)], np.uint64)
"""Entry b has the positions of a word whose number has bit b clear: 0x55..., 0x33..., and so on."""


def answers(
    this: Pass, queries: list[np.ndarray], veils: tuple[np.ndarray, np.ndarray]
) -> list[np.ndarray]:
    """For the rows and for the columns, each in its common shuffle."""
    grid = this.grid
    chosen = [_unmasked(*own) for own in zip(queries, veils, strict=True)]
    found = [np.zeros(nodes, np.uint64) for nodes in grid]
    by_word = np.ascontiguousarray(chosen[1].T)
    for piece, rows in enumerate(grid.pieces()):
        tokens = this.common.of("tokens", piece).draw(np.uint64, *grid.piece_shape(piece))
        _add_chosen(tokens, rows.start, chosen[0], by_word, found[0], found[1])
    for side in range(2):
        spares, covers = this.common.of("spares and covers", side).draw(np.uint64, 2, grid[side])
        found[side] ^= spares * _parity_from(chosen[side], grid[1 - side]) ^ covers
    return [found[side][this.mix(side)] for side in range(2)]


def _parity_from(words: np.ndarray, position: int) -> np.ndarray:
    """Of the bits past the last node. A partner's number may lie there, among ties."""
    tail = words[:, position // 64 :].copy()
    tail[:, :1] >>= np.uint64(position % 64)
    return np.bitwise_count(tail).sum(1, dtype=np.uint64) & _ONE


@compiled
def _unmasked(queries: np.ndarray, veils: np.ndarray) -> np.ndarray:
    """Moves the bit at each position p to the position p XOR veil."""
    moved = np.empty_like(queries)
    for node in range(len(queries)):
        for place in range(queries.shape[1]):
            word = queries[node, place ^ (veils[node] >> 6)]
            for bit in range(6):
                if veils[node] >> bit & 1:
                    lower, step = _LOWER_HALVES[bit], np.uint64(1 << bit)
                    word = ((word & lower) << step) | ((word >> step) & lower)
            moved[node, place] = word
    return moved


@compiled
def _add_chosen(
    tokens: np.ndarray,
    top: int,
    by_row: np.ndarray,
    by_word: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> None:
    for i in range(len(tokens)):
        row, total = top + i, np.uint64(0)
        own, words, position = by_row[row], by_word[row >> 6], np.uint64(row & 63)
        for j in range(tokens.shape[1]):
            total ^= tokens[i, j] * ((own[j >> 6] >> np.uint64(j & 63)) & _ONE)
        for j in range(tokens.shape[1]):
            columns[j] ^= tokens[i, j] * ((words[j] >> position) & _ONE)
        rows[row] = total
