"""Keyed randomness: a draw depends on (seed, purpose, client, round), and on nothing else."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key(seed: int, purpose: str, *indices: int) -> int:
    text = ",".join(str(int(number)) for number in (seed, *indices))
    digest = hashlib.blake2b(f"{purpose}:{text}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """A NumPy generator for one purpose, such as `generator(seed, "cohort", round)`."""
    return np.random.default_rng(key(seed, purpose, *indices))


@contextmanager
def seeded_torch(seed: int, purpose: str, *indices: int) -> Iterator[None]:
    """Key the draws that PyTorch makes by itself (initial weights, dropout), then restore it."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(key(seed, purpose, *indices))
        if gpus:
            torch.cuda.manual_seed(key(seed, purpose, *indices))
        yield


@contextmanager
def seeded_globals(seed: int, purpose: str, *indices: int) -> Iterator[None]:
    """The same, and for Python's and NumPy's global generators, from which a user's code draws."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(key(seed, f"{purpose}-python", *indices))
    np.random.seed([key(seed, f"{purpose}-numpy", *indices, word) % 2**32 for word in range(4)])
    try:
        with seeded_torch(seed, purpose, *indices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def streams(seed: int, purpose: str, clients: ArrayLike, *indices: int) -> np.ndarray:
    """One stream id for each client. Unlike a generator each, a thousand cost microseconds."""
    return bits(np.array([key(seed, purpose, *indices)], np.uint64), clients)


def bits(stream: np.ndarray, position: ArrayLike) -> np.ndarray:
    """The 64 random bits at a position of a stream (SplitMix64). The arguments broadcast."""
    z = stream + (np.atleast_1d(position).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def uniform(stream: np.ndarray, position: ArrayLike) -> np.ndarray:
    """The number in [0, 1) at a position of a stream. The arguments broadcast."""
    return (bits(stream, position) >> np.uint64(11)) * 2.0**-53


def normal(stream: np.ndarray, count: int) -> np.ndarray:
    """`count` standard normal values per stream, at 16-bit resolution: for simulations alone."""
    words = bits(stream[..., None], np.arange(-(-count // 4)))
    return normal_quantiles().take(words.view(np.uint16)[..., :count])


@cache
def normal_quantiles() -> np.ndarray:
    levels = (torch.arange(1 << 16, dtype=torch.float64) + 0.5) / (1 << 16)
    return torch.special.ndtri(levels).float().numpy()
