"""The defences after training. They change the model that is used, not the one that trains on."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fedlab.core import Scene, Tensors

from ..server_rows import outputs_of

_RANGE = 2.0  # at the action ½, in root mean squares of a layer's weights


def repaired(weights: Tensors, actions: Tensor, inputs: Tensor, scene: Scene) -> Tensors:
    """One model after the actions (e, f), in their order. It works under `vmap`.

    neuron_clip  hold each weight within 2 (1 − e) / e times the root mean square of its layer
    prune        cut off the share f of the last linear layer's inputs that vary least on `inputs`
    """
    e, f = actions
    weights = Tensors(weights)
    for name in scene.network.shared_parameters:
        if (weight := weights[name]).ndim > 1:
            bound = _RANGE * weight.square().mean().sqrt() * (1 - e) / e
            weights[name] = weight.where(e == 0, weight.clamp(-bound, bound))
    if not (found := _last_layer(weights, inputs, scene)):
        return weights
    layer, units = found
    mean = units.mean(0)
    rank = (units - mean).square().mean(0).argsort(stable=True).argsort()
    lost = weights[f"{layer}weight"] * (rank < (f * len(rank)).floor())
    weights[f"{layer}weight"] = weights[f"{layer}weight"] - lost
    if f"{layer}bias" in weights:  # it takes over what those units give on average
        weights[f"{layer}bias"] = weights[f"{layer}bias"] + lost @ mean
    return weights


def _last_layer(weights: Tensors, inputs: Tensor, scene: Scene) -> tuple[str, Tensor] | None:
    """The prefix of the last trained linear layer that runs, and what it is fed, by (row, unit)."""
    seen: list[tuple[str, Tensor]] = []
    prefixes: dict[nn.Module, str] = {}

    def note(layer: nn.Linear, fed: tuple[Tensor, ...]) -> None:
        seen.append((prefixes[layer], fed[0].reshape(-1, layer.in_features)))

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in scene.network.module.named_modules():
            prefixes[layer] = f"{name}." if name else ""
            if isinstance(layer, nn.Linear) and f"{prefixes[layer]}weight" in weights:
                hooks.enter_context(layer.register_forward_pre_hook(note))
        outputs_of(weights, inputs, scene)
    return seen[-1] if seen else None
