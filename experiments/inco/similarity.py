"""Linear centred kernel alignment (CKA) between clients, from one sum over them.

    CKA(X, Y) = ‖YᵀX‖² / (‖XᵀX‖ ‖YᵀY‖) = ⟨K, L⟩,   K = XXᵀ / ‖XXᵀ‖,  L = YYᵀ / ‖YYᵀ‖

So the mean over the pairs of m clients is (‖ΣK‖² − m) / (m (m − 1)), whatever their widths.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def unit_gram(activations: Tensor) -> Tensor:
    """K, for activations with a row for each input. It is not finite if they are constant."""
    x = activations.flatten(1).double()
    x = x - x.mean(0)
    gram = x @ x.T
    return gram / gram.norm()


def mean_alignment(total: Tensor, clients: int) -> float:
    return (float(total.square().sum()) - clients) / (clients * (clients - 1))


@torch.no_grad()
def stage_grams(module: nn.Module, inputs: Any) -> dict[str, Tensor]:
    """K after each stage of the module, and for its outputs.

    The stages are its children that are sequences; without any, the children that have weights.
    """
    children = dict(module.named_children())
    stages = {name: part for name, part in children.items() if isinstance(part, nn.Sequential)}
    weighted = [(name, part) for name, part in children.items() if [*part.parameters()]]
    grams = {}

    def record(name: str, _part: nn.Module, _inputs: Any, outputs: Any) -> None:
        if isinstance(outputs, Tensor):
            grams[name] = unit_gram(outputs).cpu()

    watched = {**(stages or dict[str, nn.Module](weighted[:-1])), "outputs": module}
    with ExitStack() as hooks:
        for name, part in watched.items():
            hooks.enter_context(part.register_forward_hook(partial(record, name)))
        module(inputs)
    return grams
