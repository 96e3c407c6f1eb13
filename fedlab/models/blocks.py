"""Finds the repeated residual blocks of any module, by watching it run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


@dataclass
class _Call:
    args: tuple
    keywords: dict[str, Any]
    output: Any

    @property
    def taken(self) -> tuple:
        return (*self.args, *self.keywords.values())

    @property
    def given(self) -> tuple:
        return self.output if isinstance(self.output, tuple) else (self.output,)


@torch.no_grad()
def repeated_blocks(module: nn.Module, rows: Tensor) -> dict[nn.Module, int | None]:
    """The blocks that these rows pass once each, in that order, and that can be skipped.

    The module must be in evaluation mode. A block that returns a tuple comes with the
    number of further values in it.
    """
    stacks = [
        [*part]
        for part in module.modules()
        if isinstance(part, nn.ModuleList | nn.Sequential) and len({*map(type, part)}) == 1
    ]
    calls = _watch({member for stack in stacks for member in stack}, module, rows)
    # T5's blocks hand a position bias on to each other, which a skipped one would lose.
    taken = {id(one) for call in calls.values() for one in call.taken if isinstance(one, Tensor)}
    found = {
        block
        for block, call in calls.items()
        if taken.isdisjoint(map(id, call.given[1:])) and _is_residual(block, call)
    }
    # Among stages that change the shape, one may happen not to. Its own blocks count.
    for stack in stacks:
        if len(stack) == 1 or not found.issuperset(stack):
            found -= {stage for stage in stack if found & _parts(stage)}
    found -= {part for block in found for part in _parts(block)}
    return {
        block: len(call.output) - 1 if isinstance(call.output, tuple) else None
        for block, call in calls.items()
        if block in found
    }


def _watch(layers: set[nn.Module], module: nn.Module, rows: Tensor) -> dict[nn.Module, _Call]:
    calls = defaultdict(list)

    def record(layer: nn.Module, args: tuple, keywords: dict[str, Any], output: Any) -> None:
        calls[layer].append(_Call(args, keywords, output))

    hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in layers]
    try:
        module(rows)
    finally:
        for hook in hooks:
            hook.remove()
    return {layer: own[0] for layer, own in calls.items() if len(own) == 1}


def _is_residual(block: nn.Module, call: _Call) -> bool:
    """Whether it keeps its input's shape, and still lets the input through with zero weights."""
    x, y = (*call.taken, None)[0], (*call.given, None)[0]
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.is_floating_point()):
        return False
    matrices = {name: p for name, p in block.named_parameters() if p.ndim > 1}
    if x.shape != y.shape or not matrices:
        return False
    tensors = {name: p.new_zeros(()).expand_as(p) for name, p in matrices.items()}

    def on_noise() -> Tensor:
        taken = torch.randn_like(x), *call.taken[1:]
        keywords = dict(zip(call.keywords, taken[len(call.args) :], strict=True))
        output = functional_call(block, tensors, taken[: len(call.args)], keywords)
        return output[0] if isinstance(output, tuple) else output

    return bool((on_noise() - on_noise()).abs().max() > 0)


def _parts(layer: nn.Module) -> set[nn.Module]:
    return {*layer.modules()} - {layer}
