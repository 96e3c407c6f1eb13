from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .compressor import Dice, Wire, WithFeedback


class Quantize(WithFeedback):
    """Round each coordinate up or down at random, so that its mean is kept.

        C(x) = step · ⌊x / step + U(0, 1)⌋,   step = max |x| / s,   s = 2^(bits − 1) − 1

    Alistarh et al. 2017, "QSGD", with the largest magnitude as the norm. Two bits are TernGrad
    (Wen et al. 2017).
    """

    bits: Literal[2, 4, 8] = 4
    """Bits for each coordinate."""

    def compress(self, x: Tensor, dice: Dice) -> Wire:
        s, per_byte = self._levels, 8 // self.bits
        step = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)) / s
        table = torch.from_numpy(dice.table().random(x.shape[1], np.float32))
        uniform = (table + dice.shifts().float()).frac_()
        codes = uniform.addcdiv_(x, step.where(step > 0, 1.0)).add_(s).clamp_(0, 2 * s)
        codes = torch.from_numpy(codes.numpy().astype(np.uint8))  # it rounds down
        planes = F.pad(codes, (0, -x.shape[1] % per_byte)).view(len(x), per_byte, -1)
        packed = planes[:, 0].clone()
        for place in range(1, per_byte):
            packed.add_(planes[:, place], alpha=1 << (place * self.bits))
        return {"codes": packed, "step": step}

    def expand(self, wire: Wire, size: int, dice: Dice) -> Tensor:
        packed, mask = wire["codes"].to(torch.uint8).numpy(), (1 << self.bits) - 1
        codes = np.hstack([(packed >> shift) & mask for shift in range(0, 8, self.bits)])
        levels = torch.from_numpy(codes[:, :size].astype(np.float32))
        return levels.sub_(self._levels).mul_(wire["step"])

    @property
    def _levels(self) -> int:
        return (1 << (self.bits - 1)) - 1
