"""A model under an adapter. A process holds its frozen weights once, however many use them."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedlab.base.errors import InputError, cause_of, suggest

from .adapter import Adapter

BASE = "base/"
"""Among the weights that a run starts from, this marks those of the model under the adapter."""
BASE_FILE = "base.safetensors"
OTHER_BASE = "the base model is not the one that this run started with"

_BLOCK_VALUES, _MOST_BLOCKS = 1 << 18, 12


@dataclass
class Adapted:
    module: nn.Module
    """As the adapter left it. Nobody trains this one."""
    head: list[str]
    checksums: list[float]

    def copy(self) -> nn.Module:
        """A module with trainable tensors of its own, and the same memory for the frozen ones."""
        frozen = (p for p in self.module.parameters() if not p.requires_grad)
        shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in frozen}
        try:
            return copy.deepcopy(self.module, shared)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"adapter: the model must allow copy.deepcopy, but {cause_of(error)}. In place of "
                "weight_norm, use that of torch.nn.utils.parametrizations."
            ) from error


_held: WeakValueDictionary[Hashable, Adapted] = WeakValueDictionary()


def held_once(key: Hashable, make: Callable[[], Adapted]) -> Adapted:
    if (found := _held.get(key)) is None:
        _held[key] = found = make()
    return found


def adapted(
    module: nn.Module, adapter: Adapter, head: list[str], run: Callable[[], object] | None = None
) -> Adapted:
    in_head = [part for name in head for part in module.get_submodule(name).modules()]
    trained = {p for part in in_head for p in part.parameters()}
    body = [name for name, part in module.named_modules() if part not in in_head]
    # Before the adapter takes anything out of them, which another machine may round otherwise.
    sums = {p: checksum(p) for p in module.parameters() if p not in trained}
    module.requires_grad_(False)
    adapter.attach(module, adapter.within_reach(module, body, run) if run else body)
    for parameter in trained:
        parameter.requires_grad_(True)
    sums |= {p: checksum(p) for p in module.parameters() if not (p.requires_grad or p in sums)}
    if not any(p.requires_grad for p in module.parameters()):
        raise InputError(f"adapter: {adapter.name} leaves nothing to train. Set adapter.head.")
    resting = [
        part
        for name, part in module.named_modules()
        if (isinstance(part, _NormBase) or not adapter.trains_through_base)
        and name in body
        and not any(p.requires_grad for p in part.parameters())
    ]
    module.train = partial(_train_except, module, resting)  # type: ignore[method-assign]
    return Adapted(module.train(), head, sorted(sums.values()))


def _train_except(module: nn.Module, resting: list[nn.Module], mode: bool = True) -> nn.Module:
    type(module).train(module, mode)
    for part in resting:
        part.training = False
    return module


def last_layer(module: nn.Module, run: Callable[[], object]) -> list[str]:
    """The layer with weights that is called last. If `run` fails, the one that is defined last."""
    names = {part: name for name, part in module.named_modules() if [*part.parameters(False)]}
    called = list[nn.Module]()
    hooks = [part.register_forward_pre_hook(lambda own, _: called.append(own)) for part in names]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module.eval()
            run()
    except Exception:  # a user's module may raise anything, and need not take a made-up row
        called.clear()
    for hook in hooks:
        hook.remove()
    return [names[part] for part in (called or [*names])[-1:]]


def layers_named(module: nn.Module, wanted: Sequence[str], key: str) -> list[str]:
    """The full names of the layers whose name is, or ends in, one of those wanted."""
    names = [name for name, _ in module.named_modules() if name]
    for one in wanted:
        if not any(f".{name}".endswith(f".{one}") for name in names):
            known = {name.rpartition(".")[2] for name in names}
            raise InputError(f"{key}: the model has no layer '{one}'. {suggest(one, known)}")
    return [name for name in names if f".{name}".endswith(tuple(f".{one}" for one in wanted))]


def checksum(tensor: Tensor) -> float:
    """A sum, and no hash, as machines may round a seeded draw differently."""
    blocks = tensor.detach().flatten().split(_BLOCK_VALUES)
    # Of a large one only a sample, or all of an embedding would be read from its file into memory.
    sample = blocks[:: len(blocks) // _MOST_BLOCKS + 1]
    return sum(float(block.sum(dtype=torch.float64)) for block in sample)


def are_same_weights(ones: Sequence[float], others: Sequence[float]) -> bool:
    return len(ones) == len(others) and np.allclose(ones, others, 1e-9, 1e-4, equal_nan=True)


def frozen_statistics(module: nn.Module) -> Iterable[Tensor]:
    """The buffers of normalization layers that stay in evaluation mode."""
    for part in module.train().modules():
        if isinstance(part, _NormBase) and not part.training:
            yield from part.buffers()


def base_of(start: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(BASE): t for name, t in start.items() if name.startswith(BASE)}
