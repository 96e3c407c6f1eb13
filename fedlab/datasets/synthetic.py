from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field

from fedlab.base import randomness
from fedlab.core import DataSource, InputError, Node, Partitioner, Pool, Rows, Schema, Tree
from fedlab.data.rows import positions_within
from fedlab.data.source import ClientData

MAX_TESTERS = 100


class Synthetic(DataSource):
    """Gaussian classes, generated for each client on demand, so that any population fits."""

    features: int = Field(64, ge=1, le=1_000_000)
    """The number of inputs."""
    classes: int = Field(10, ge=2, le=100_000)
    """The number of classes."""
    samples_per_client: int = Field(50, ge=1, le=10_000_000)
    """A client's mean number of training rows."""
    size_spread: float = Field(0.0, ge=0, le=3)
    """Above 0, client sizes are log-normal with this standard deviation of the logarithm."""
    separation: float = Field(3.0, ge=0)
    """The typical distance of a class centre from the origin, in units of the noise."""
    test_rows: int = Field(1000, ge=0, le=10_000_000)
    """Held-out rows in all, spread over the first 100 clients."""

    def open(self, clients: Partitioner, seed: int, node: Node) -> ClientData:
        if clients.partition not in ("iid", "shared", "dirichlet"):
            raise InputError("clients.partition must be iid or dirichlet for the synthetic data.")
        return SyntheticData(self, clients, seed)


class SyntheticData(ClientData):
    def __init__(self, settings: Synthetic, clients: Partitioner, seed: int) -> None:
        self._settings, self._seed, self._count = settings, seed, clients.count
        self._alpha: float | None = getattr(clients, "alpha", None)
        self._testers = min(clients.count, MAX_TESTERS, settings.test_rows)
        shape = (settings.classes, settings.features)
        centres = randomness.generator(seed, "centres").standard_normal(shape, np.float32)
        self._centres = torch.from_numpy(centres) * settings.separation / settings.features**0.5

    def census(self, shard: range) -> Tree:
        classes = [str(label) for label in range(self._settings.classes)]
        return {"schema": Schema("classification", classes, (self._settings.features,)).to_tree()}

    def prepare(self, schema: Schema) -> None:
        testers = np.arange(self._testers)
        sizes = np.bincount(np.arange(self._settings.test_rows) % max(self._testers, 1))
        self._test = self._generate("test", testers, sizes)

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        mean, spread = self._settings.samples_per_client, self._settings.size_spread
        if not spread:
            return np.full(len(clients), mean)
        z = randomness.normal(randomness.streams(self._seed, "size", clients), 1)[:, 0]
        return np.maximum(np.rint(mean * np.exp(spread * z - spread**2 / 2)), 1).astype(np.int64)

    def testers(self, shard: range) -> list[int]:
        return [client for client in range(self._testers) if client in shard]

    def train(self, clients: Sequence[int]) -> Pool:
        ids = np.asarray(clients)
        return self._generate("train", ids, self.sizes(ids))

    def test(self, clients: Sequence[int]) -> Pool:
        return self._test.of(list(clients))

    def whole(self) -> tuple[Pool, Pool]:
        everyone = np.arange(self._count)
        if self._count * self._settings.samples_per_client * self._settings.features > 1 << 28:
            return super().whole()
        return self._generate("train", everyone, self.sizes(everyone)), self._test

    def _generate(self, purpose: str, clients: np.ndarray, sizes: np.ndarray) -> Pool:
        streams = np.repeat(randomness.streams(self._seed, purpose, clients), sizes)
        rows = randomness.bits(streams, positions_within(sizes))
        labels = torch.from_numpy(self._labels(randomness.uniform(rows, 1 << 40), clients, sizes))
        noise = torch.from_numpy(randomness.normal(rows, self._settings.features))
        return Pool.consecutive(
            Rows(noise.add_(self._centres.index_select(0, labels)), labels), sizes
        )

    def _labels(self, draws: np.ndarray, clients: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        classes = self._settings.classes
        if self._alpha is None or not len(draws):
            return (draws * classes).astype(np.int64)
        labels = []
        for client, own in zip(clients, np.split(draws, np.cumsum(sizes)[:-1]), strict=True):
            mix = randomness.generator(self._seed, "mix", client).dirichlet([self._alpha] * classes)
            labels.append(np.searchsorted(np.cumsum(mix)[:-1], own))
        return np.concatenate(labels)
