"""The optional fast path: a module's own gradient for a stack of clients.

Such a gradient may stay in factors, so that plain SGD adds it to the weights in one pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedlab.base.tensors import Tensors
from fedlab.data.rows import Rows


@dataclass
class Outer:
    """For each client, the sum over its rows of left ⊗ right."""

    left: Tensor
    right: Tensor

    def add_to(self, weights: Tensor, scale: float) -> None:
        weights.baddbmm_(self.left.to(weights.dtype).mT, self.right.to(weights.dtype), alpha=scale)

    def dense(self, weights: Tensor) -> Tensor:
        return torch.bmm(self.left.to(weights.dtype).mT, self.right.to(weights.dtype))


@dataclass
class Scattered:
    """Values at positions of the flattened stack. Repeated positions add up."""

    positions: Tensor
    values: Tensor

    def add_to(self, weights: Tensor, scale: float) -> None:
        weights.view(-1).scatter_add_(0, self.positions, self.values * scale)

    def dense(self, weights: Tensor) -> Tensor:
        gradient = torch.zeros_like(weights)
        gradient.view(-1).scatter_add_(0, self.positions, self.values)
        return gradient


@dataclass
class Implicit:
    """Stands for a stack of a linear layer's weights W that is never formed."""

    forward: Callable[[Tensor], Tensor]
    """Each client's inputs times Wᵀ."""
    backward: Callable[[Tensor], Tensor]
    """Each client's slopes times W."""


Gradient = Tensor | Outer | Scattered
Backward = Callable[[Tensor], Mapping[str, Gradient]]


def formed(gradients: Mapping[str, Gradient], weights: Tensors) -> Tensors:
    """As whole tensors, in the order of the weights."""
    pairs = ((name, gradients[name]) for name in weights if name in gradients)
    return Tensors({n: g if isinstance(g, Tensor) else g.dense(weights[n]) for n, g in pairs})


def factors_row_gradients(part: object) -> bool:
    """Whether a module or a task says that one stacked pass gives each row's own gradient.

    A subclass does not inherit the claim, since it might let rows interact.
    """
    return vars(type(part)).get("factors_row_gradients", False)


class StackedForward(Protocol):
    """The signature of a module's `stacked_forward` method.

    `batch` holds equally many rows for each client of `weights`, one client after the other.
    It returns `batch.pick(outputs)`, and a function from their slope to the gradients.
    """

    def __call__(self, weights: Tensors, batch: Rows) -> tuple[Tensor, Backward]: ...
