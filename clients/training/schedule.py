"""Which rows each client trains on in each step. It depends on no trainer, chunk or engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlab.base import randomness
from fedlab.core import Pool, Rows, Train


@dataclass
class Schedule:
    rows: Tensor
    """Row numbers by (step, client, place). A short batch is padded with its first row."""
    counts: np.ndarray
    """The true size of each batch, by (step, client)."""
    steps: np.ndarray
    """The number of steps of each client."""

    streams: np.ndarray
    round: int

    def batch(
        self, rows: Rows, step: int, clients: int, width: int | None = None, start: int = 0
    ) -> Rows:
        """One step's rows for the first `clients`, padded unless `width` cuts them."""
        index = self.rows[step, :clients, start:width]

        def streams() -> np.ndarray:
            places = (1 << 62) + (step << 32) + start + np.arange(index.shape[1])
            return randomness.bits(self.streams[:clients, 0], places).ravel()

        return rows.draw(index.reshape(-1), streams)

    def phases(self) -> Iterator[tuple[int, range]]:
        """Runs of steps in which the first n clients train. Clients come longest first."""
        start = 0
        for end in np.unique(self.steps).tolist():
            yield int((self.steps >= end).sum()), range(start, end)
            start = end

    def shares(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each row's part of its batch's loss, by (step, client, place): 0 for padding."""
        counts = np.ascontiguousarray(self.counts)[..., None]
        real = np.arange(self.rows.shape[-1]) < counts
        return torch.from_numpy(real / np.maximum(counts, 1)).to(dtype)


def plan(
    pool: Pool,
    clients: Sequence[int],
    train: Train,
    seed: int,
    round: int,
    work: np.ndarray | None = None,
    descent: int = 0,
) -> Schedule:
    """`work` is the share of its steps that each client takes. Each descent has its own draws."""
    keys = (round, descent) if descent else (round,)
    streams = randomness.streams(seed, "batches", clients, *keys)[:, None, None]
    train.check_rows(largest := int(pool.sizes.max()))
    width = batch_width(train, largest)
    if train.steps:
        positions, counts = _drawn(streams, pool.sizes, train.steps, width)
    else:
        positions, counts = _shuffled(streams, pool.sizes, train.epochs, width)
    if work is not None:
        steps = np.maximum(np.ceil((counts > 0).sum(1) * work - 1e-9), 1).astype(np.int64)
        positions, counts = positions[:, : steps.max()], counts[:, : steps.max()]
        counts = counts * (np.arange(steps.max()) < steps[:, None])
    positions = np.where(np.arange(width) < counts[..., None], positions, positions[..., :1])
    rows = pool.members[pool.starts[:, None, None] + positions].transpose(1, 0, 2)
    return Schedule(torch.from_numpy(rows.copy()), counts.T, (counts > 0).sum(1), streams, round)


def step_counts(train: Train, sizes: np.ndarray) -> np.ndarray:
    batches = -(-sizes // train.step_rows) if train.step_rows else np.ones_like(sizes)
    return np.full_like(sizes, train.steps) if train.steps else train.epochs * batches


def batch_width(train: Train, rows: int) -> int:
    return min(train.step_rows or rows, rows)


def _drawn(
    streams: np.ndarray, sizes: np.ndarray, steps: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    n, place = sizes[:, None, None], np.arange(width)
    draws = randomness.uniform(streams, (np.arange(steps)[:, None] << 32) + place)
    positions = np.where(n > width, (draws * n).astype(np.int64), place)
    return positions, np.repeat(np.minimum(sizes, width)[:, None], steps, axis=1)


def _shuffled(
    streams: np.ndarray, sizes: np.ndarray, epochs: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    per_epoch = -(-sizes[:, None] // width)
    longest = int(per_epoch.max())
    place = np.arange(longest * width)
    keys = randomness.bits(streams, (np.arange(epochs)[:, None] << 32) + place)
    keys = np.where(place < sizes[:, None, None], keys, np.iinfo(np.uint64).max)
    batches = keys.argsort(-1).reshape(len(sizes), epochs, longest, width)
    epoch, batch = np.divmod(np.arange(epochs * longest), per_epoch)
    positions = batches[np.arange(len(sizes))[:, None], np.minimum(epoch, epochs - 1), batch]
    return positions, np.minimum(sizes[:, None] - batch * width, width) * (epoch < epochs)
