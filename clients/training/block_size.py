"""How many rows a model scores at once. A rule picks the number, and never a timing."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from fedlab.base.randomness import seeded_globals
from fedlab.core import Examples
from fedlab.core.network import Network
from fedlab.data.rows import select

# Larger tensors leave the cache, and the allocator takes each from the kernel anew, page by page.
_ACTIVATION_BYTES = 4 << 20
_FEWEST_ROWS = 16  # with fewer, reading the weights takes the time

_row_bytes: WeakKeyDictionary[Network, dict[torch.Size, int]] = WeakKeyDictionary()


def rows_that_fit(network: Network, inputs: Any, numbers: Tensor) -> int:
    """For these rows of `inputs`: as many as keep a block's largest activation small."""
    most = network.block_rows
    # A GPU gains from large blocks, and a source's own collate may pad rows to a block's longest.
    is_padded = isinstance(inputs, Examples) and inputs.collate is not default_collate
    is_exempt = network.device.type != "cpu" or is_padded
    if is_exempt or min(most, len(numbers)) <= _FEWEST_ROWS:
        return most
    sample = select(inputs, numbers[:3])
    if not isinstance(sample, Tensor):
        return most
    known = _row_bytes.setdefault(network, {})
    if sample.shape not in known:
        known[sample.shape] = _largest_activation(network, sample)
    if not known[sample.shape] or _normalizes_by_block(network):
        return most
    return min(most, max(_FEWEST_ROWS, _ACTIVATION_BYTES // known[sample.shape]))


def spans(count: int, step: int) -> list[slice]:
    """A lone last row joins the block before it, as a module may squeeze its axis away."""
    starts = [*range(0, count, step)]
    if count > step and count % step == 1:
        starts.pop()
    return [slice(*ends) for ends in zip(starts, [*starts[1:], count], strict=False)]


@torch.no_grad()
def _largest_activation(network: Network, sample: Tensor) -> int:
    """In bytes for each row. What has the same size for a row less comes from the weights alone."""
    with seeded_globals(0, "probe"):
        with _Sizes() as fewer:
            network(sample[:-1].clone())
        with _Sizes() as every:
            network(sample)
    return max(every.found - fewer.found, default=0) // len(sample)


def _normalizes_by_block(network: Network) -> bool:
    """Without running statistics, BatchNorm would give other outputs in other blocks."""
    parts = network.module.modules()
    return any(isinstance(part, _BatchNorm) and part.running_mean is None for part in parts)


class _Sizes(TorchFunctionMode):
    """The bytes of each result. Hooks on layers would miss a module that calls functions."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[int] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        for part in result if isinstance(result, tuple) else [result]:
            if isinstance(part, Tensor) and part.layout == torch.strided:
                self.found.add(part.numel() * part.element_size())
        return result
