import numpy as np
import torch
from torch import Tensor

from .compressor import Dice, Wire, WithFeedback
from .sparse import Fraction, budget, pack, unpack


class TopK(WithFeedback):
    """Send the largest coordinates. It is biased, and without error feedback it can diverge."""

    fraction: Fraction = 0.05
    """The share of each tensor's coordinates to send."""

    def compress(self, x: Tensor, dice: Dice) -> Wire:
        indices = largest(x.abs(), budget(self.fraction, x.shape[1]))
        return pack(indices, x.gather(1, indices), x.shape[1])

    def expand(self, wire: Wire, size: int, dice: Dice) -> Tensor:
        return unpack(wire, size)

    def take_out(self, x: Tensor, wire: Wire, dice: Dice) -> None:
        x.scatter_(1, wire["indices"].long(), 0.0)


def largest(magnitudes: Tensor, k: int) -> Tensor:
    """The indices of each row's k largest. Of equal ones, the first."""
    a, (rows, size) = magnitudes.numpy(), magnitudes.shape
    least = np.partition(a, size - k, axis=1)[:, size - k, None]  # far faster than torch.topk
    chosen = a >= least
    if np.count_nonzero(chosen) > rows * k:
        for row in np.flatnonzero(np.count_nonzero(chosen, axis=1) > k):
            surplus = np.count_nonzero(chosen[row]) - k
            chosen[row, np.flatnonzero(a[row] == least[row])[-surplus:]] = False
    places = np.flatnonzero(chosen).reshape(rows, k)
    return torch.from_numpy(places - size * np.arange(rows)[:, None])
