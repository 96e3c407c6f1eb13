"""Finds the linear layers and convolutions of any module, by watching one forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedlab.base.randomness import seeded_globals
from fedlab.core import Rows
from fedlab.core.network import Network

_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel),
}


@dataclass(frozen=True)
class Layer:
    """A call whose weight and bias serve nothing else, so that their gradients follow from it."""

    weight: str
    bias: str | None
    vectors: int | None
    """How many a linear layer takes in for each row. None for a convolution."""

    @property
    def names(self) -> list[str]:
        return [self.weight, self.bias] if self.bias else [self.weight]


def find_layers(network: Network, batch: Rows, shorter: Rows) -> list[Layer]:
    """Two batches of different sizes show whose inputs go by the row."""
    again = _layers_in(network, shorter)
    return [layer for layer in _layers_in(network, batch) if layer in again]


def _layers_in(network: Network, batch: Rows) -> list[Layer]:
    names = {id(tensor): name for name, tensor in network.live().only(network.parameters).items()}
    survey = _Survey(names, len(batch))
    network.module.train()
    try:
        with torch.no_grad(), seeded_globals(0, "probe"), survey:
            network(batch.inputs)
    except Exception:  # a user's module may raise anything, and the later probes report it
        return []
    finally:
        network.load({})
    return [one for one in survey.layers if all(survey.uses[name] == 1 for name in one.names)]


def weights_read(
    names: Mapping[int, str], func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[str]:
    """The names of the tensors among a call's arguments, which `names` has under their ids."""
    for argument in (*args, *kwargs.values()):
        for part in argument if isinstance(argument, list | tuple) else (argument,):
            if id(part) in names and func not in _READ_NO_VALUES:
                yield names[id(part)]


class _Survey(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str], rows: int) -> None:
        self._names, self._rows = names, rows
        self.uses = Counter[str]()
        self.layers: list[Layer] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.uses.update(weights_read(self._names, func, args, kwargs))
        if func in (F.linear, F.conv2d) and len(args) > 1:
            self._consider(func is F.linear, *args, **kwargs)
        return func(*args, **kwargs)

    def _consider(
        self,
        is_linear: bool,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        *_more: Any,
        **_named: Any,
    ) -> None:
        if id(weight) not in self._names or (bias is not None and id(bias) not in self._names):
            return
        if id(inputs) in self._names or id(inputs._base) in self._names:
            return  # a step would change this factor of the gradient before it is used
        names = self._names[id(weight)], self._names.get(id(bias))
        if is_linear and weight.ndim == 2:
            vectors, rest = divmod(inputs.shape[:-1].numel(), self._rows)
            if vectors and not rest:
                self.layers.append(Layer(*names, vectors))
        elif not is_linear and inputs.ndim == 4:
            is_lopsided = padding == "same" and any(side % 2 == 0 for side in weight.shape[2:])
            if not is_lopsided:
                self.layers.append(Layer(*names, None))
