"""Catches the product that a linear layer or a convolution takes with its weight.

It is caught below the layer's `forward`, where a subclass may pad or reshape as it likes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..layers import is_transposed, sizes_of

_CONVOLUTION = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: _CONVOLUTION[:3],
    torch.addmm: ("bias", "input", "weight"),
} | dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONVOLUTION)


@dataclass
class Product:
    name: str
    layer: Any
    inputs: Tensor
    outputs: Tensor
    has_bias: bool
    geometry: dict[str, Any]
    """A convolution's stride, padding, dilation and groups, as far as they were given."""

    @property
    def axis(self) -> int:
        """That of the channels, in the outputs."""
        return self.outputs.ndim + 1 - self.layer.weight.ndim

    @property
    def multiplications(self) -> int:
        return self.outputs.numel() * self.layer.weight.numel() // sizes_of(self.layer)[0]


def weighted_layers(module: nn.Module) -> list[str]:
    """All linear layers and convolutions, grouped ones too."""
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
    layers = module.named_modules()
    return [name for name, layer in layers if isinstance(layer, kinds) or is_transposed(layer)]


def trainable_layers(module: nn.Module) -> list[str]:
    """Those whose tensors are parameters, and are tied to no other layer's."""
    owners = Counter(p for part in module.modules() for p in part.parameters(recurse=False))
    found = []
    for name in weighted_layers(module):
        own = dict(module.get_submodule(name).named_parameters(recurse=False))
        if "weight" in own and all(owners[parameter] == 1 for parameter in own.values()):
            found.append(name)
    return found


def tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    """Its weight, and its bias if it has one."""
    own = layer.named_parameters(recurse=False)
    return {name: tensor for name, tensor in own if name in ("weight", "bias")}


@contextmanager
def catching(
    module: nn.Module, layers: Iterable[str], replace: Callable[[Product], Tensor]
) -> Iterator[None]:
    """Within it, what `replace` returns takes the place of each product of these layers."""
    with ExitStack() as hooks:
        for name in layers:
            layer = module.get_submodule(name)
            catcher = _Catcher(name, layer, replace)
            hooks.enter_context(layer.register_forward_pre_hook(catcher.start, prepend=True))
            hooks.enter_context(layer.register_forward_hook(catcher.stop, always_call=True))
        yield


class _Catcher(TorchFunctionMode):
    def __init__(self, name: str, layer: nn.Module, replace: Callable[[Product], Tensor]) -> None:
        super().__init__()
        self._name, self._layer, self._replace = name, layer, replace

    def start(self, *_hook_arguments: Any) -> None:
        self.__enter__()

    def stop(self, *_hook_arguments: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        given = dict(zip(_ARGUMENTS.get(func, ()), args, strict=False)) | (kwargs or {})
        if func not in _ARGUMENTS or given.pop("weight", None) is not self._layer.weight:
            return outputs
        inputs, bias = given.pop("input"), given.pop("bias", None)
        has_bias = bias is not None and bias is self._layer.bias
        return self._replace(Product(self._name, self._layer, inputs, outputs, has_bias, given))
