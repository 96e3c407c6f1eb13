"""The gradients of a stack of clients: a module's own, or by `torch.func.vmap`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map_only

from fedlab.core import Rows, Task, Tensors, dense
from fedlab.core.network import Network
from fedlab.core.stacked import Gradient, StackedForward

from .dropout import Masks
from .layers import Layer
from .stacked_pass import StackedPass

GradientsAndLosses = tuple[Mapping[str, Gradient], Tensor]
StackedGradients = Callable[[Tensors, Rows, Tensor, Masks], GradientsAndLosses]
"""From weights, a batch and each row's share of its client's loss."""


def own_gradients(forward: StackedForward, task: Task) -> StackedGradients:
    def gradients(y: Tensors, batch: Rows, shares: Tensor, _masks: Masks) -> GradientsAndLosses:
        outputs, backward = forward(y, batch)
        losses, slope = task.loss_and_slope(outputs, batch.targets)
        return backward(slope * shares.reshape(-1, 1)), (losses.view_as(shares) * shares).sum(1)

    return gradients


class VmapGradients:
    """For any module. The gradient of a linear layer among `layers` stays in factors."""

    def __init__(self, network: Network, task: Task, layers: Sequence[Layer] = ()) -> None:
        self._network, self._task, self.layers = network, task, layers
        self._together = self._indexed(layers)
        # For a client alone, PyTorch's own convolution is as fast, and more so on a large model.
        self._alone = self._indexed([layer for layer in layers if layer.vectors])
        # vmap takes attention and LSTMs client by client, and asks the user to tell PyTorch. A
        # filter for each step alone would make Python repeat every other warning in each step.
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")

    @torch.enable_grad()
    def __call__(
        self, y: Mapping[str, Any], batch: Rows, shares: Tensor, masks: Masks
    ) -> GradientsAndLosses:
        layers, names = self._alone if len(shares) == 1 else self._together
        stacked = StackedPass(layers, names, y, shares, masks)
        losses = self._losses(stacked, stacked.leaves, 0, batch, shares)
        found = _distinct(stacked.gradients(losses.sum()))
        for name, stack in y.items():
            if name not in found and isinstance(stack, Tensor):
                found[name] = stack.new_zeros(stack.shape)
        return found, losses.detach()

    @torch.enable_grad()
    def shared_losses(self, weights: Tensors, batch: Rows, shares: Tensor, masks: Masks) -> Tensor:
        """Each client's loss at the same weights, which are not stacked."""
        stacked = StackedPass({}, {}, {}, shares, masks)
        return self._losses(stacked, dict(weights), None, batch, shares)

    def _losses(
        self,
        stacked: StackedPass,
        weights: dict[str, Tensor],
        axis: int | None,
        batch: Rows,
        shares: Tensor,
    ) -> Tensor:
        """`axis` is that of the clients in the weights."""

        def loss(weights: dict[str, Tensor], shares: Tensor, columns: list[Any]) -> Tensor:
            own = Rows(columns[0], columns[1], observed=columns[2] if len(columns) > 2 else None)
            with stacked:
                outputs = self._network.under(weights, own.inputs)
            return (self._task.loss(own.pick(outputs), own.targets) * shares).sum()

        columns = (dense(batch.inputs), batch.targets, batch.observed)
        by_client = tree_map_only(
            Tensor,
            lambda part: part.to(shares.device).unflatten(0, shares.shape),
            [part for part in columns if part is not None],
        )
        self._network.module.train()
        if len(shares) > 1:
            return vmap(loss, (axis, 0, 0), randomness="error")(weights, shares, by_client)
        # For one client, vmap would only slow a large model's convolutions.
        only = partial(tree_map_only, Tensor, lambda stack: stack.squeeze(0))
        return loss(weights if axis is None else only(weights), *only([shares, by_client]))[None]

    def _indexed(self, layers: Sequence[Layer]) -> tuple[dict[str, Layer], dict[int, str]]:
        live = self._network.live()
        names = {id(live[name]): name for layer in layers for name in layer.names}
        return {layer.weight: layer for layer in layers}, names


def _distinct(gradients: dict[str, Gradient]) -> dict[str, Gradient]:
    """Autograd may hand out one tensor twice, or a broadcast one; a strategy may overwrite them."""
    seen = set()
    for name, gradient in gradients.items():
        if isinstance(gradient, Tensor):
            storage = gradient.untyped_storage().data_ptr()
            if storage in seen or not gradient.is_contiguous():
                gradients[name] = gradient.clone(memory_format=torch.contiguous_format)
            seen.add(storage)
    return gradients
