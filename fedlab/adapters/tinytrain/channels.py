"""Trains some output channels of some layers. No gradient of any other channel is formed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import grad

from ..layers import is_transposed
from .products import Product, catching, tensors_of

Choice = Mapping[str, Tensor]
"""By layer, the numbers of the output channels that train."""

_KERNEL_GRADIENTS = {
    3: grad.conv1d_weight,
    4: grad.conv2d_weight,
    5: grad.conv3d_weight,
}


@dataclass
class Part:
    """Some channels of one of the module's tensors, as a parameter of their own."""

    whole: Tensor
    axis: int
    channels: Tensor

    def __post_init__(self) -> None:
        self.values = self.cut(self.whole.detach()).requires_grad_()

    def cut(self, whole: Tensor) -> Tensor:
        return whole.index_select(self.axis, self.channels)

    def among_zeros(self, values: Tensor) -> Tensor:
        return torch.zeros_like(self.whole).index_copy_(self.axis, self.channels, values)

    @torch.no_grad()
    def write_back(self) -> None:
        """The forward pass reads the whole tensor."""
        self.whole.index_copy_(self.axis, self.channels, self.values)


@contextmanager
def frozen(module: nn.Module, layers: Sequence[str]) -> Iterator[list[Tensor]]:
    """The tensors of these layers, which get no gradient meanwhile."""
    tensors = [t for name in layers for t in tensors_of(module.get_submodule(name)).values()]
    for tensor in tensors:
        tensor.requires_grad_(False)
    try:
        yield tensors
    finally:
        for tensor in tensors:
            tensor.requires_grad_(True)


@contextmanager
def training(module: nn.Module, choice: Choice) -> Iterator[dict[str, Part]]:
    """In a module whose layers are frozen: the parts that get gradients, by their tensor's name.

    Nothing before the earliest of them needs a gradient, so autograd records nothing there.
    """
    parts = {}
    for name, channels in choice.items():
        layer = module.get_submodule(name)
        for kind, whole in tensors_of(layer).items():
            axis = int(kind == "weight" and is_transposed(layer))
            parts[f"{name}.{kind}"] = Part(whole, axis, channels.to(whole.device))
    with catching(module, choice, partial(_connected, parts)):
        yield parts


def _connected(parts: Mapping[str, Part], product: Product) -> Tensor:
    weight = parts[f"{product.name}.weight"]
    bias = parts[f"{product.name}.bias"].values if product.has_bias else None
    how = weight, product.axis, product.geometry
    return _ToChannels.apply(product.outputs, product.inputs.detach(), weight.values, bias, how)


class _ToChannels(torch.autograd.Function):
    """The identity on a layer's outputs. On the way back it takes the channels' gradients."""

    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, inputs: Tensor, _weight: Tensor, _bias: Tensor | None, how: Any
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.how = how
        return outputs.clone()  # the next layer may work in place

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), (part, axis, geometry) = ctx.saved_tensors, ctx.how
        chosen = slope.index_select(axis, part.channels)
        chosen = chosen.reshape(-1, *chosen.shape[axis:])
        inputs = inputs.reshape(-1, *inputs.shape[axis:]).to(slope.dtype)
        if chosen.ndim > 2:
            weight = _kernel_gradient(part, inputs, chosen, **geometry)
        else:
            weight = inputs.T @ chosen if part.axis else chosen.T @ inputs
        bias = chosen.transpose(0, 1).flatten(1).sum(1) if ctx.needs_input_grad[3] else None
        return slope, None, weight, bias, None


def _kernel_gradient(
    part: Part,
    inputs: Tensor,
    slope: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    shape = part.values.shape
    if groups > 1:  # each chosen channel becomes a group, with the inputs of its own
        own = part.channels // (len(part.whole) // groups)
        inputs, groups = inputs.unflatten(1, (groups, -1))[:, own].flatten(1, 2), len(own)
    if padding == "same":
        spans = (torch.tensor(dilation) * (torch.tensor(shape[2:]) - 1)).tolist()
        inputs = F.pad(inputs, [side for n in reversed(spans) for side in (n // 2, n - n // 2)])
    padding = 0 if isinstance(padding, str) else padding
    return _KERNEL_GRADIENTS[len(shape)](inputs, shape, slope, stride, padding, dilation, groups)
