"""Randomness that must stay secret: keyed in a simulation, and else from the operating system."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import randomness
from .tensors import Tensors

SERVER = -1
"""The server's place among the clients' keys."""


class Secret:
    """The secret draws of some parties in one round."""

    def __init__(self, seed: int, parties: Sequence[int], round: int, simulated: bool) -> None:
        self._keys, self._simulated = (seed, parties, round), simulated

    def streams(self, purpose: str) -> np.ndarray:
        seed, parties, round = self._keys
        if self._simulated:
            return randomness.streams(seed, purpose, np.array(parties), round)
        return _from_system((len(parties),))

    def uniform(self, purpose: str, count: int) -> np.ndarray:
        """A row of values in (0, 1) for each party."""
        if self._simulated:
            words = randomness.bits(self.streams(purpose)[:, None], np.arange(count))
        else:
            words = _from_system((len(self._keys[1]), count))
        return ((words >> np.uint64(12)) + 0.5) * 2.0**-52

    def normal(self, purpose: str, like: Tensors) -> Tensors:
        """Standard normal values in the shape of a stack."""
        sizes = [tensor[0].numel() for tensor in like.values()]
        if self._simulated:
            rows, generator = torch.empty(len(self._keys[1]), sum(sizes)), torch.Generator()
            for row, key in zip(rows, self.streams(purpose).tolist(), strict=True):
                row.normal_(generator=generator.manual_seed(key))
        else:
            rows = torch.special.ndtri(torch.from_numpy(self.uniform(purpose, sum(sizes))))
        parts = zip(like.items(), rows.split(sizes, 1), strict=True)
        return Tensors({name: part.view(t.shape).to(t) for (name, t), part in parts})

    def add_normal(self, purpose: str, stack: Tensors, deviations: Tensor) -> None:
        """Add noise in place, with a deviation for each party. It suits many draws a round."""
        if not self._simulated:
            stack += self.normal(purpose, stack) * deviations
            return
        from .quick_noise import add_normal  # numba takes half a second to import

        scales, quantiles = deviations.float().numpy(force=True), randomness.normal_quantiles()
        for name, tensor in stack.items():
            direct = tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.float32
            rows = tensor if direct else torch.zeros(tensor.shape)
            streams = self.streams(f"{purpose} {name}")
            add_normal(rows.view(len(rows), -1).numpy(), streams, scales, quantiles)
            if not direct:
                tensor += rows.to(tensor)


def _from_system(shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(os.urandom(8 * int(np.prod(shape))), np.uint64).reshape(shape).copy()
