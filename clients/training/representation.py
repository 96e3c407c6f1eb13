"""What a model's last linear layer takes in, for strategies whose loss concerns it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedlab.base.errors import InputError
from fedlab.base.tensors import Tensors
from fedlab.core.data.rows import dense
from fedlab.core.models.model import Network


class Representation:
    last: Tensor
    """From the latest forward pass."""

    def __init__(self, network: Network) -> None:
        self._network = network
        layers = [part for part in network.module.modules() if isinstance(part, nn.Linear)]
        if not layers or len(network.trained) <= len([*layers[-1].parameters()]):
            raise InputError(
                "[strategy] and [model] cannot work together: the strategy compares what a last "
                "linear layer takes in, but the model has no trained layer before one."
            )
        for layer in layers:
            layer.register_forward_pre_hook(self._record)

    @torch.no_grad()
    def under(self, weights: Tensors, inputs: Any) -> Tensor:
        module, own = self._network.module, self.last
        training = [part for part in module.modules() if part.training]
        module.eval()
        inputs = dense(inputs)
        inputs = inputs.to(self._network.device) if hasattr(inputs, "to") else inputs
        functional_call(module, dict(weights), (inputs,))
        for part in training:
            part.training = True
        found, self.last = self.last, own
        return found

    def _record(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.last = inputs[0]
