"""Settings of the whole process that a run's speed and repeatability depend on."""

import ctypes
import gc
import os
import platform
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from .errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BLOCK = 32 << 20  # glibc takes no higher threshold
_KEPT_BYTES, _MODEL_COPIES = 256 << 20, 16
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def tune_process(threads: int) -> None:
    torch.set_num_threads(threads)
    _keep_freed_memory()


@contextmanager
def tuned_process(threads: int) -> Iterator[None]:
    """For the length of a run, which may be in a user's own process."""
    before, frozen = torch.get_num_threads(), gc.get_freeze_count()
    tune_process(threads)
    if not frozen:
        gc.freeze()  # or each full collection walks the half million objects that imports made
    try:
        with _restoring_determinism():
            yield
    finally:
        torch.set_num_threads(before)
        _keep_freed_memory()
        if not frozen:
            gc.collect()  # or the next run would freeze this one's garbage, data and all
            gc.unfreeze()


def choose_device(wanted: str) -> torch.device:
    """The device for an experiment's `device`. A GPU is made deterministic until the run ends."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(f'device is "cuda", but {_why_no_gpu()}. Or set device=auto.')
    # Runs must repeat on a GPU too, where some kernels add in the order that threads finish.
    os.environ.setdefault(_WORKSPACE, ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda", torch.cuda.current_device())


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA. Install one that has"
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return (
            "this worker was given no GPU. Set gpus_per_worker, or under `flwr run` add "
            "--federation-config client-resources-num-gpus=0.5"
        )
    return "this worker finds no GPU. Check the driver with nvidia-smi"


@contextmanager
def _restoring_determinism() -> Iterator[None]:
    before, workspace = _determinism(), os.environ.get(_WORKSPACE)
    try:
        yield
    finally:
        if _determinism() != before:  # setting it imports PyTorch's compiler, which takes a second
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])
        if workspace is None:
            os.environ.pop(_WORKSPACE, None)


def _determinism() -> tuple[bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def keep_freed_models(sizes: Collection[int]) -> None:
    """Make room for copies of a model whose tensors have these sizes, until the run ends."""
    if max(sizes) >= _LARGE_BLOCK or _MODEL_COPIES * sum(sizes) > _KEPT_BYTES:
        _keep_freed_memory(min(_MODEL_COPIES * sum(sizes), 2**31 - 1), max(sizes) >= _LARGE_BLOCK)


def _keep_freed_memory(kept: int = _KEPT_BYTES, large_blocks: bool = False) -> None:
    """glibc hands large blocks back to the kernel, so each round would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        libc.mallopt(_M_MMAP_MAX, 0 if large_blocks else 1 << 16)
        libc.mallopt(_M_TRIM_THRESHOLD, kept)
