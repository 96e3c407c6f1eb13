import torch
from torch import Tensor

from .compressor import Dice, Wire, WithFeedback
from .sparse import Fraction, budget, unpack


class RandK(WithFeedback):
    """Send k of d coordinates at random, times d / k, which is unbiased.

    The server repeats the draw, so no index travels. With error feedback the factor is left out,
    since the error would grow from round to round.
    """

    fraction: Fraction = 0.05
    """The share of each tensor's coordinates to send."""

    def compress(self, x: Tensor, dice: Dice) -> Wire:
        return {"values": x.gather(1, self._indices(x.shape[1], dice))}

    def expand(self, wire: Wire, size: int, dice: Dice) -> Tensor:
        indices = self._indices(size, dice)
        factor = 1 if self.error_feedback else size / indices.shape[1]
        return unpack({"indices": indices, "values": factor * wire["values"]}, size)

    def _indices(self, size: int, dice: Dice) -> Tensor:
        """k neighbours in the round's shuffled ring of indices."""
        k, ring = budget(self.fraction, size), torch.from_numpy(dice.table().permutation(size))
        return torch.cat([ring, ring[:k]]).unfold(0, k, 1)[(dice.shifts()[:, 0] * size).long()]
