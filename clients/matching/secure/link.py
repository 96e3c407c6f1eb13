"""A holder's keys for one matching, and those that it derives from them for one pass."""

from dataclasses import dataclass

import numpy as np

from fedlab.core import Tree
from fedlab.workloads.matching.secure import plan
from fedlab.workloads.matching.secure.keys import Key
from fedlab.workloads.matching.secure.layout import LEVEL_MASK, Grid

from ...site.keys import Channel, derive


def shared_key(channel: Channel, peer: int, announced: bytes) -> bytes:
    """The key of two holders alone. With three graphs, the third holder does not have it."""
    return derive(channel.key_with(peer, announced), "secure matching")


@dataclass(frozen=True)
class Pass:
    side: int
    """0 for A, whose nodes are the rows, and 1 for B."""
    grid: Grid
    noise: int
    common: Key
    """Both holders have it, and the server does not."""
    own: Key

    def order(self) -> np.ndarray:
        """The private shuffle: for each row or column, its place among the nodes of the pass."""
        return self.own.of("order").shuffle(self.grid[self.side])

    def mix(self, side: int) -> np.ndarray:
        """The common shuffle of step 3: the row or column behind each place in the answer."""
        return self.common.of("mix", side).shuffle(self.grid[side])

    def pad(self, side: int, piece: int) -> np.ndarray:
        """ra or rb."""
        pad = self.common.of("pad", side, piece).draw(np.uint8, *self.grid.piece_shape(piece))
        return np.bitwise_and(pad, LEVEL_MASK, out=pad)


@dataclass(frozen=True)
class Link:
    side: int
    common: Key
    own: Key

    @classmethod
    def of(cls, party: int, matching: tuple[int, int, int], shared: bytes, seed: bytes) -> "Link":
        common, own = (Key(secret).of("secure", matching) for secret in (shared, seed))
        return cls(matching[:2].index(party), common, own)

    def open(self, header: Tree) -> Pass:
        """Each pass has keys of its own, which depend on all that the server says about it."""
        number, last, grid = header["number"], header["last"], Grid(*header["grid"])
        common, own = (key.of("pass", number, last, grid) for key in (self.common, self.own))
        return Pass(self.side, grid, plan.noise(number[-1], last), common, own)
