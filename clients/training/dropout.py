"""Dropout for a stack of clients, with the masks that each would draw if it trained alone."""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

DROPS_CHANNELS: dict[Callable[..., Tensor], bool] = {
    F.dropout: False,
    F.dropout1d: True,
    F.dropout2d: True,
    F.dropout3d: True,
}


class Masks:
    """Each client draws from a generator of its own, so no mask depends on the chunk."""

    def __init__(self, keys: Iterable[int]) -> None:
        """`keys` seed the generators, in the order of the stack. They are read when needed."""
        self._keys = keys

    @cached_property
    def _generators(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(key) for key in self._keys]

    def draw(self, signal: Tensor, shares: Tensor, rate: float, channels: bool) -> Tensor:
        """The factors for `signal`, whose axes are the clients, their rows, and any others."""
        shape = [*signal.shape]
        if channels:
            shape[3:] = [1] * len(shape[3:])
        per_row, rest = divmod(shape[1], shares.shape[1])
        if rest:
            raise RuntimeError("its dropout does not have the rows on the first axis")
        masks, counts = torch.ones(shape, dtype=signal.dtype), shares.count_nonzero(1).tolist()
        for mask, count, generator in zip(masks, counts, self._generators, strict=False):
            real = mask if count == shares.shape[1] else mask[: count * per_row]
            real.bernoulli_(1 - rate, generator=generator)
        return masks.div_(1 - rate).to(signal.device)
