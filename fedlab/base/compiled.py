"""Compiled loops, and the threads of NumPy's matrix products."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar, cast

import numba
from threadpoolctl import ThreadpoolController

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Cached beside the source or, where that is read-only, in the user's cache folder."""
    try:
        return cast(F, numba.njit(cache=True)(function))
    except RuntimeError:  # neither is writable
        return cast(F, numba.njit(function))


def blas_threads(count: int) -> AbstractContextManager[Any]:
    """A product's last bits depend on the thread count, so a setting fixes it, not the machine."""
    return _controller().limit(limits=count, user_api="blas")


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()
