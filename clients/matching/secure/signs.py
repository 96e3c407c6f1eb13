"""Step 2, second half: tags from which the server gets each sign, under a bit that it lacks.

The top bit of a + b is top(a) XOR top(b) XOR carry, and the carry is [2a > NOT 2b] in 64 bits.
x > y exactly if, at one position, x has a 1 and y a 0 below equal prefixes.
"""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedlab.base.compiled import compiled
from fedlab.workloads.matching.secure.layout import TAGS, Signs

from .link import Pass

_AT_ONCE = 256  # comparisons, so that their blocks stay in the cache
_ONE = np.uint64(1)


def tags(this: Pass, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tags of each comparison, and the padded top bit of each share, packed."""
    coins, pads, turns = _common(this)
    numbers = shares << _ONE if this.side == 0 else ~(shares << _ONE)
    # One number is even and the other odd, so complementing both always reverses the answer.
    numbers = np.where(coins, ~numbers, numbers)
    # AES as a pseudorandom function: no block comes twice, except the one that is meant to agree.
    cipher = Cipher(algorithms.AES(this.common.of("tags").secret), modes.ECB()).encryptor()
    found = np.empty((len(shares), TAGS), np.uint32)
    for first in range(0, len(shares), _AT_ONCE):
        part = slice(first, first + _AT_ONCE)
        blocks = _blocks(numbers[part], turns[part], first, this.side)
        encrypted = np.frombuffer(cipher.update(blocks.data.cast("B")), np.uint32)
        found[part] = encrypted[::4].reshape(-1, TAGS)
    return found, np.packbits((shares >> np.uint64(63)).astype(np.uint8) ^ pads[this.side])


def veil(this: Pass) -> Signs:
    """XOR with the server's bit gives 1 for a positive number."""
    coins, pads, _ = _common(this)
    return this.grid.read(coins ^ pads[0] ^ pads[1] ^ 1)


def _common(this: Pass) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each comparison: the coin, a pad for each holder's top bit, and the rotation."""
    draws = this.common.of("comparisons").draw(np.uint8, 4, this.grid.comparisons())
    return draws[0] & 1, draws[1:3] & 1, draws[3] % TAGS


@compiled
def _blocks(numbers: np.ndarray, turns: np.ndarray, first: int, side: int) -> np.ndarray:
    """(prefix with its last bit set; comparison, position, and whose dummy it is, if any)."""
    blocks = np.empty((len(numbers), TAGS, 2), np.uint64)
    for i in range(len(numbers)):
        for place in range(TAGS):
            position = (place + turns[i]) & (TAGS - 1)
            prefix = numbers[i] >> np.uint64(position)
            is_dummy = np.int64(prefix & _ONE) == side  # A's bit is 0, or B's is 1
            blocks[i, place, 0] = prefix | _ONE
            blocks[i, place, 1] = ((first + i) * TAGS + position) * 4 + is_dummy * (1 + side)
    return blocks
