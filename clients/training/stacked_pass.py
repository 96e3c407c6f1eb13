"""One pass of any module over a stack of clients, in which fedlab computes the `Layer`s itself.

`vmap` keeps the clients apart. Each of these layers, and each dropout, steps out of it to work on
the whole stack at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.grad import conv2d_weight
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from fedlab.core.stacked import Gradient, Implicit, Outer

from .dropout import DROPS_CHANNELS, Masks
from .layers import Layer, weights_read
from .products import linear


@dataclass
class _Record:
    edge: GradientEdge
    """Where the slope of the layer's output arrives, even if the module overwrites that."""
    gradients: Callable[[Tensor], dict[str, Gradient]]


class StackedPass(TorchFunctionMode):
    def __init__(
        self,
        layers: Mapping[str, Layer],
        names: Mapping[int, str],
        y: Mapping[str, Any],
        shares: Tensor,
        masks: Masks,
    ) -> None:
        """`layers` are by weight, and `names` has the ids of the module's own tensors for them.

        In `y`, the weight of a linear layer may be `Implicit`.
        """
        self._layers, self._names, self._y = layers, names, y
        self._shares, self._masks = shares, masks
        self._rearranges = any(layer.vectors is None for layer in layers.values())
        self._records: dict[str, _Record] = {}
        self.leaves = {
            name: y[name].detach().requires_grad_() for name in y if name not in names.values()
        }
        """What the module must be called with. Their gradients are left to autograd."""
        self._kernels: dict[str, Tensor] = {}

    def gradients(self, loss: Tensor) -> dict[str, Gradient]:
        """Those of the tensors on which the loss depends."""
        leaves, records = self.leaves | self._kernels, self._records.values()
        wanted: list[Any] = [*leaves.values(), *(record.edge for record in records)]
        found: Sequence[Tensor | None] = torch.autograd.grad(loss, wanted, allow_unused=True)
        gradients: dict[str, Gradient] = {
            name: g.to_dense() for name, g in zip(leaves, found, strict=False) if g is not None
        }
        with torch.no_grad():
            for record, slope in zip(records, found[len(leaves) :], strict=True):
                if slope is not None:
                    gradients |= record.gradients(slope)
        return gradients

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if read := [*weights_read(self._names, func, args, kwargs)]:
            layer = self._layers.get(read[0])
            is_first = read[0] not in self._records and read[0] not in self._kernels
            if not (layer and is_first and read == layer.names and func in (F.linear, F.conv2d)):
                raise RuntimeError(
                    f"the model uses {read[0]} otherwise than on its first rows. "
                    "Set train.trainer=plain"
                )
            if func is F.linear:
                return self._on_stack(args[0], partial(self._linear, layer))
            options = _convolution_options(*args, **kwargs)
            return self._on_stack(args[0], partial(self._convolution, layer, options))
        if func is F.linear and not kwargs and all(map(_is_frozen, args[1:])):
            return linear(*args)
        if func in DROPS_CHANNELS and kwargs["training"] and 0 < kwargs["p"] < 1:
            draw = partial(self._masks.draw, shares=self._shares, rate=kwargs["p"])
            masks = self._on_stack(args[0], partial(draw, channels=DROPS_CHANNELS[func]))
            return args[0].mul_(masks) if kwargs["inplace"] else args[0] * masks
        if self._rearranges:
            return self._with_channels_last(func, args, kwargs)
        return func(*args, **kwargs)

    def _on_stack(self, signal: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        if len(self._shares) == 1:  # there is no vmap to step out of
            return function(signal[None])[0]
        return _OutOfVmap.apply(signal, function)

    def _linear(self, layer: Layer, signal: Tensor) -> Tensor:
        weight, bias = self._y[layer.weight], self._y[layer.bias] if layer.bias else None
        inputs = _tracked(signal.reshape(len(signal), -1, signal.shape[-1]))
        if isinstance(weight, Implicit):
            outputs = weight.forward(inputs)
        elif _is_shared(weight):
            outputs = linear(inputs.flatten(0, 1), weight[0])
        else:
            outputs = torch.bmm(inputs, weight.mT)

        def gradients(slope: Tensor) -> dict[str, Gradient]:
            slope = slope.reshape(*inputs.shape[:2], -1)
            found: dict[str, Gradient] = {layer.weight: Outer(slope, inputs.detach())}
            if layer.bias and bias is not None:
                found[layer.bias] = slope.sum(1, dtype=bias.dtype)
            return found

        self._records[layer.weight] = _Record(get_gradient_edge(outputs), gradients)
        outputs = outputs.view(*inputs.shape[:2], -1)
        if bias is not None:
            outputs = outputs + bias[:, None].to(outputs.dtype)
        return outputs.view(*signal.shape[:-1], -1)

    def _convolution(self, layer: Layer, options: dict[str, Any], maps: Tensor) -> Tensor:
        """Each client is a group of one convolution, unless all share the kernels."""
        clients, weight = len(maps), self._y[layer.weight]
        grouped = options | {"groups": clients * options["groups"]}
        if not all(_is_shared(self._y[name]) for name in layer.names):
            own = {name: self._y[name].detach().requires_grad_() for name in layer.names}
            self._kernels |= own
            joined = (tensor.flatten(0, 1) for tensor in own.values())
            inputs = _channels_last(maps.transpose(0, 1).flatten(1, 2))
            outputs = F.conv2d(inputs, *joined, **grouped)
            return outputs.unflatten(1, (clients, -1)).transpose(0, 1)

        def gradients(slope: Tensor) -> dict[str, Gradient]:
            slope = slope.unflatten(0, (clients, -1)).to(weight.dtype)
            sides = (t.transpose(0, 1).flatten(1, 2).contiguous() for t in (maps.to(slope), slope))
            shape = [clients * weight.shape[1], *weight.shape[2:]]
            kernels = conv2d_weight(next(sides), shape, next(sides), **grouped)
            found: dict[str, Gradient] = {layer.weight: kernels.view(weight.shape)}
            if layer.bias:
                found[layer.bias] = slope.sum((1, 3, 4))
            return found

        shared = (self._y[name][0] for name in layer.names)
        outputs = F.conv2d(_tracked(_channels_last(maps.flatten(0, 1))), *shared, **options)
        self._records[layer.weight] = _Record(get_gradient_edge(outputs), gradients)
        return outputs.unflatten(0, (clients, -1))

    def _with_channels_last(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The convolutions leave the channels last, which pooling likes and `view` refuses."""
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return args[0].reshape(*args[1:])
        if func is Tensor.contiguous:
            return args[0]
        if func in (F.group_norm, F.instance_norm):  # which vmap runs only in the usual order
            return func(self._on_stack(args[0], Tensor.contiguous), *args[1:], **kwargs)
        if func is F.max_pool2d and args[0].ndim == 4:
            return self._on_stack(args[0], partial(_pooled, options=args[1:], named=kwargs))
        return func(*args, **kwargs)


class _OutOfVmap(torch.autograd.Function):
    """Calls a function with the whole stack behind a tensor of `vmap`. Autograd sees into it."""

    @staticmethod
    def forward(signal: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        raise RuntimeError("a layer's input does not come from the rows")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int], signal: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        return function(signal.movedim(in_dims[0], 0)), 0


def _pooled(maps: Tensor, options: Sequence[Any], named: dict[str, Any]) -> Tensor:
    """It joins the clients with the rows or with the channels, whichever needs no copy."""
    clients = len(maps)
    if maps.stride(0) >= maps.stride(1):
        return F.max_pool2d(maps.flatten(0, 1), *options, **named).unflatten(0, (clients, -1))
    pooled = F.max_pool2d(maps.transpose(0, 1).flatten(1, 2), *options, **named)
    return pooled.unflatten(1, (clients, -1)).transpose(0, 1)


def _convolution_options(
    _inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> dict[str, Any]:
    if padding == "same":
        spans = zip(_pair(dilation), weight.shape[2:], strict=True)
        padding = [gap * (side // 2) for gap, side in spans]
    padding = 0 if padding == "valid" else padding
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def _is_frozen(weight: Tensor | None) -> bool:
    return weight is None or (isinstance(weight, nn.Parameter) and not weight.requires_grad)


def _is_shared(stack: Tensor) -> bool:
    return stack.stride(0) == 0


def _tracked(inputs: Tensor) -> Tensor:
    """So that the layer's output has a slope. Autograd skips that of these inputs."""
    return inputs if inputs.requires_grad else inputs.detach().requires_grad_()


def _channels_last(maps: Tensor) -> Tensor:
    return maps.to(memory_format=torch.channels_last)
