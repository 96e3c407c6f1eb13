"""Generated data of real sizes. Each writes a file, and returns the settings that read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY = 1000


@dataclass(frozen=True)
class Arrays:
    """Noise around a centre for each class, or token ids."""

    shape: tuple[int, ...]
    rows: int
    """Of each client, or their mean if `spread` is above 0."""
    classes: int = 10
    spread: float = 0.0
    """The standard deviation of the logarithm of a client's rows."""
    tokens: bool = False

    def write(self, folder: Path, clients: int) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        factors = rng.lognormal(0, self.spread, clients)
        sizes = np.rint(self.rows * factors / factors.mean()).clip(1).astype(int)
        labels = rng.permutation(sizes.sum()) % self.classes
        if self.tokens:
            inputs = rng.integers(VOCABULARY, size=(len(labels), *self.shape))
        else:
            inputs = rng.standard_normal((len(labels), *self.shape), np.float32)
            inputs += 0.3 * rng.standard_normal((self.classes, *self.shape), np.float32)[labels]
        np.savez(folder / "rows.npz", x=inputs, y=labels, client=np.arange(clients).repeat(sizes))
        data = {"path": str(folder / "rows.npz"), "task": "classification", "standardize": False}
        return {"data": data | {"test_fraction": 0.0}, "clients.column": "client"}


@dataclass(frozen=True)
class Play:
    """Each speaker says so many sequences of 80 random letters."""

    rows: int

    def write(self, folder: Path, clients: int) -> dict[str, Any]:
        rng, alphabet = np.random.default_rng(0), [*"abcdefghijklmnopqrstuvwxyz"]
        speeches = (
            f"Speaker {client}:\n{''.join(rng.choice(alphabet, 80 * self.rows + 1))}\n"
            for client in range(clients)
        )
        (path := folder / "play.txt").write_text("\n".join(speeches))
        return {"data": {"name": "shakespeare", "path": str(path), "test_fraction": 0.0}}
