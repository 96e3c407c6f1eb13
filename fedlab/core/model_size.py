"""Refuses a model that cannot fit in memory, before its weights are allocated."""

import math
import os
import resource
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedlab.base.errors import InputError

MAX_WEIGHTS = 1 << 31
MAX_TENSORS = 50_000
BYTES_PER_WEIGHT = 16
"""Training holds at least four copies, in float32."""
_SMALL = 1 << 25  # a model of fewer weights is built at once, and only once

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full, torch.eye}


class _Exceeded(BaseException):
    """No `Exception`, which the code that builds the model might catch."""


class _Budget(TorchFunctionMode):
    """Counts the values of each new tensor before it is made. A dry run makes them without data."""

    def __init__(self, weights: int, dry: bool = False) -> None:
        super().__init__()
        self._weights, self._tensors, self._dry = weights, MAX_TENSORS, dry

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.repeat:
            self._spend(args[0].numel() * _count(args[1:], kwargs))
        elif func in _FACTORIES and str(kwargs.get("device")) != "meta":
            self._spend(_count((*args, *args)[:2] if func is torch.eye else args, kwargs))
            kwargs = kwargs | {"device": "meta"} if self._dry else kwargs
        return func(*args, **kwargs)

    def _spend(self, weights: int) -> None:
        self._weights, self._tensors = self._weights - weights, self._tensors - 1
        if self._tensors < 0:
            raise _Exceeded(f"{MAX_TENSORS:,} tensors")
        if self._weights < 0:
            raise _Exceeded


def most_weights(frozen: bool) -> int:
    """How many fit in this machine's memory."""
    return _memory_bytes() // (4 if frozen else BYTES_PER_WEIGHT)


def build_within_limits(build: Callable[[], nn.Module], frozen: bool = False) -> nn.Module:
    """`build` is called again for a large model, and must then give the same one."""
    limit = min(MAX_WEIGHTS, most_weights(frozen))
    try:
        module = _build(build, limit)
        tensors = (*module.parameters(), *module.buffers())
        if sum(t.numel() for t in tensors if not nn.parameter.is_lazy(t)) > limit:
            raise _Exceeded  # made in a way that is not counted, such as from a file
    except _Exceeded as error:
        what = str(error) or f"{limit:,} weights"
        where = "" if str(error) or limit == MAX_WEIGHTS else " for this machine's memory"
        raise InputError(
            f"model: it has over {what}, the limit{where}. Give it fewer or narrower layers."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):
            raise
        raise InputError("model: it does not fit in memory. Make it smaller.") from None
    return module


def _build(build: Callable[[], nn.Module], limit: int) -> nn.Module:
    try:
        with _Budget(min(_SMALL, limit)):
            return build()
    except _Exceeded as error:
        if str(error):
            raise
    with suppress(Exception), _Budget(limit, dry=True):  # not every module works without data
        build()
    with _Budget(limit):
        return build()


def _count(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    shape = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
    return math.prod(int(length) for length in shape)


def _memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    return physical if allowed == resource.RLIM_INFINITY else min(physical, allowed)
