"""From each client's own tensors to a stack of them, and back."""

from collections.abc import Sequence

import torch

from fedlab.core import Tensors, Tree


def stacked(states: Sequence[Tree], key: str, first: Tensors) -> Tensors:
    """The clients' own values, with `first` for a client that has not trained yet."""
    on_host = first.to("cpu")
    own = [state.get(key, on_host) for state in states]
    stacks = {name: torch.stack([tensors[name] for tensors in own]) for name in first}
    return Tensors({name: stack.to(first[name].device) for name, stack in stacks.items()})


def unstacked(stack: Tensors, count: int) -> list[Tensors]:
    # Copies, since a view would keep the whole chunk in memory.
    rows = {name: torch.ops.aten.unbind_copy(tensor.cpu()) for name, tensor in stack.items()}
    return [Tensors({name: parts[row] for name, parts in rows.items()}) for row in range(count)]
