"""Where a backdoor's trigger sits in an input."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

Corner = Literal["bottom-right", "bottom-left", "top-right", "top-left"]
CORNERS: tuple[Corner, ...] = get_args(Corner)


def patch(shape: Sequence[int], size: int, corner: Corner) -> Tensor:
    """A mask: a square in every channel of an image, or else size² inputs at one end."""
    mask = torch.zeros(*shape, dtype=torch.bool)
    top, left = corner.startswith("top"), corner.endswith("left")
    if len(shape) == 3:
        mask[:, _end(size, top), _end(size, left)] = True
    else:
        mask.view(-1)[_end(min(size**2, math.prod(shape)), top)] = True
    return mask


def pieces(mask: Tensor, count: int) -> Tensor:
    """A stack of masks that together are this one. A pixel's channels stay together."""
    places = mask.any(0) if mask.ndim == 3 else mask
    rank = places.flatten().cumsum(0).view_as(places) - 1
    return torch.stack([mask & (rank * count // places.sum() == k) for k in range(count)])


def _end(size: int, first: bool) -> slice:
    return slice(size) if first else slice(-size, None)
