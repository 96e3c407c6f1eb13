"""Small data sets and models with known answers."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedlab.core import Column, Model, Node, Partitioner, Rows, Table, TableSource, Task, Tensors
from fedlab.core.stacked import Backward

TILT: ContextVar[Tensor | float] = ContextVar("tilt", default=0.0)
"""A constant that `Bowl` adds to its gradient."""

SMALL: dict[str, Any] = {
    "rounds": 3,
    "data": {
        "name": "synthetic",
        "features": 6,
        "classes": 3,
        "samples_per_client": 12,
        "size_spread": 0.8,
        "test_rows": 60,
    },
    "clients": {"count": 6, "per_round": 4},
    "model": {"name": "mlp", "hidden": [5]},
    "train": {"batch_size": 5, "epochs": 2},
}


class Listed(TableSource):
    """Rows [x..., y], as they are written."""

    rows: list[list[float]]
    test_fraction: float = 0.0
    standardize: bool = False

    def tables(self, node: Node) -> tuple[Table, None]:
        names = [f"x{i}" for i in range(len(self.rows[0]) - 1)] + ["y"]
        return Table(np.array(self.rows), [Column(name) for name in names], ["y"]), None


class Given(Partitioner):
    """Consecutive rows, this many for each client."""

    sizes: list[int]

    def owners(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.repeat(np.arange(self.count), self.sizes)


def federation(*clients: Sequence[Sequence[float]], model: Any) -> dict[str, Any]:
    """An experiment with one client for each list of rows [x..., y]."""
    return {
        "data": {"name": Listed, "rows": [[*map(float, row)] for rows in clients for row in rows]},
        "clients": {"partition": Given, "count": len(clients), "sizes": [*map(len, clients)]},
        "model": {"name": model},
    }


class Bowl(nn.Module):
    """For a row [curvature, centre...], the output is curvature · ‖w − centre‖² / 2."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(in_features - 1))

    def forward(self, rows: Tensor) -> Tensor:
        return _height(self.w, rows)

    def stacked_forward(self, weights: Tensors, batch: Rows) -> tuple[Tensor, Backward]:
        rows = batch.inputs.unflatten(0, (len(weights["w"]), -1))
        w = weights["w"][:, None]
        gradients = rows[..., :1] * (w - rows[..., 1:]) + TILT.get()
        return _height(w, rows).flatten(0, 1), lambda slope: {
            "w": (slope.reshape(*rows.shape[:2], 1) * gradients).sum(1)
        }


def _height(w: Tensor, rows: Tensor) -> Tensor:
    tilt = TILT.get() * (w - w.detach())  # a slope without a height
    return (rows[..., :1] / 2 * (w - rows[..., 1:]).square() + tilt).sum(-1, keepdim=True)


class Height(Task):
    """The model's output is the loss."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, 0]


class Awkward(nn.Module):
    """BatchNorm, dropout, a frozen layer and tied weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, 4).requires_grad_(False)
        self.first, self.twin = nn.Linear(4, 4), nn.Linear(4, 4)
        self.twin.weight = self.first.weight
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.2)
        self.head = nn.Linear(4, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.norm(self.twin(self.first(self.frozen(x)).tanh()))))


class Tanh(Model):
    """It has no gradient of its own, so it takes the vmap path."""

    def build(self, shape: Sequence[int], outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(shape[0], 5), nn.Tanh(), nn.Linear(5, outputs))
