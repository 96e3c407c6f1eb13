"""Settings of the whole process that a run's speed depends on."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process(threads: int) -> None:
    torch.set_num_threads(threads)
    _keep_freed_memory()


@contextmanager
def tuned_process(threads: int) -> Iterator[None]:
    """For the length of a run, which may be in a user's own process."""
    before, frozen = torch.get_num_threads(), gc.get_freeze_count()
    tune_process(threads)
    gc.freeze()  # or each full collection walks the half million objects that imports made
    try:
        yield
    finally:
        torch.set_num_threads(before)
        if not frozen:
            gc.unfreeze()


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each round would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
