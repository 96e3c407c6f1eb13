"""The gradients of a stack of clients: a module's own, or by `torch.func.vmap`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.func import grad_and_value, vmap
from torch.utils._pytree import tree_map_only

from fedlab.core import Rows, Task, Tensors, dense
from fedlab.core.network import Network
from fedlab.core.stacked import Gradient, StackedForward

StackedGradients = Callable[[Tensors, Rows, Tensor], tuple[Mapping[str, Gradient], Tensor]]
"""From weights, a batch and each row's share of its client's loss, to gradients and losses."""


def own_gradients(forward: StackedForward, task: Task) -> StackedGradients:
    def gradients(y: Tensors, batch: Rows, shares: Tensor) -> tuple[Mapping[str, Gradient], Tensor]:
        outputs, backward = forward(y, batch)
        losses, slope = task.loss_and_slope(outputs, batch.targets)
        return backward(slope * shares.reshape(-1, 1)), (losses.view_as(shares) * shares).sum(1)

    return gradients


def vmap_gradients(network: Network, task: Task) -> StackedGradients:
    def loss(weights: dict[str, Tensor], shares: Tensor, *columns: Any) -> Tensor:
        batch = Rows(columns[0], columns[1], observed=columns[2] if len(columns) > 2 else None)
        outputs = batch.pick(network.under(weights, batch.inputs))
        return (task.loss(outputs, batch.targets) * shares).sum()

    for_each_client = vmap(grad_and_value(loss), randomness="error")

    @torch.enable_grad()
    def alone(y: Tensors, *batch: Any) -> tuple[Mapping[str, Tensor], Tensor]:
        weights = {name: stack[0].detach().requires_grad_() for name, stack in y.items()}
        value = loss(weights, *batch)
        found = torch.autograd.grad(value, [*weights.values()], materialize_grads=True)
        stacks = {name: g.to_dense()[None] for name, g in zip(weights, found, strict=True)}
        return stacks, value.detach()[None]

    def gradients(y: Tensors, batch: Rows, shares: Tensor) -> tuple[Mapping[str, Gradient], Tensor]:
        columns = (dense(batch.inputs), batch.targets, batch.observed)
        by_client = tree_map_only(
            Tensor,
            lambda part: part.to(shares.device).unflatten(0, shares.shape),
            [part for part in columns if part is not None],
        )
        network.module.train()
        if len(shares) == 1:  # vmap would only slow a large model's convolutions
            found, losses = alone(y, shares[0], *tree_map_only(Tensor, lambda t: t[0], by_client))
        else:
            found, losses = for_each_client(dict(y), shares, *by_client)
        return _distinct(found), losses

    return gradients


def _distinct(gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Autograd may hand out one tensor twice, or a broadcast one; a strategy may overwrite them."""
    seen, result = set(), {}
    for name, gradient in gradients.items():
        storage = gradient.untyped_storage().data_ptr()
        fresh = gradient.is_contiguous() and storage not in seen
        result[name] = gradient if fresh else gradient.clone(memory_format=torch.contiguous_format)
        seen.add(storage)
    return result
