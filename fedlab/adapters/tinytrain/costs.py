"""The memory and the operations of a training step. They are measured, so any model will do."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from fedlab.core import Train

from .products import Product, catching, weighted_layers

MB = 1_000_000


def bytes_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def bytes_to_train(shape: torch.Size, train: Train) -> int:
    """Those of such a tensor, of its gradient and of the optimizer's state for it."""
    tensor = torch.zeros(shape, requires_grad=True)
    tensor.grad = torch.ones(shape)
    optimizer = train.build_optimizer([tensor])
    optimizer.step()
    gradients = 2 if train.accumulate > 1 else 1  # a batch's, and the sum
    return tensor.nbytes * (1 + gradients) + bytes_of([*optimizer.state.values()])


@torch.enable_grad()
def cost_of_batch(
    module: nn.Module, loss: Callable[[], Tensor], trained: Sequence[Tensor]
) -> tuple[int, int]:
    """The bytes that autograd saves beside the model's own, and the backward pass's operations."""
    with _saved_storages() as saved:
        found = loss()
    for own in _storages([*module.parameters(), *module.buffers()]):
        saved.pop(own.data_ptr(), None)
    with counter() as backward:
        if found.requires_grad:
            torch.autograd.grad(found, trained, allow_unused=True)
    return sum(storage.nbytes() for storage in saved.values()), backward.get_total_flops()


def least_compute(
    module: nn.Module, shares: Mapping[str, float], run: Callable[[], Any]
) -> dict[str, float]:
    """For each layer that `run` calls, the compute that training this share of it takes at least.

    That is its own gradient, and the way back through every layer that depends on it.
    """
    layer_at: dict[Any, str] = {}
    calls: list[tuple[str, Any, int]] = []

    def marked(product: Product) -> Tensor:
        calls.append((product.name, product.inputs.grad_fn, 2 * product.multiplications))
        outputs = product.outputs + product.outputs.new_zeros((), requires_grad=True)
        layer_at[outputs.grad_fn] = product.name
        return outputs

    with torch.enable_grad(), catching(module.eval(), weighted_layers(module), marked):
        run()
    with torch.no_grad(), counter() as forward:
        run()
    least = {name: 0.0 for name, _, _ in calls if name in shares}
    for name, source, operations in calls:
        if name in least:
            least[name] += operations * shares[name]
        for earlier in {layer_at.get(node, "") for node in _nodes_behind(source)} & least.keys():
            least[earlier] += operations
    return {name: share_of_full(own, forward.get_total_flops()) for name, own in least.items()}


def share_of_full(backward: float, forward: int) -> float:
    """In full fine-tuning, the backward pass takes about twice the forward pass's operations."""
    return backward / max(2 * forward, 1)


def counter() -> FlopCounterMode:
    """PyTorch's own misses attention on a CPU, and overrates a grouped convolution's gradient."""
    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: _convolution_backward,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _convolution_backward(slope: Any, inputs: Any, weight: Any, *more: Any, **_: Any) -> int:
    is_transposed, wanted = more[4], more[7]
    forward = 2 * math.prod(inputs if is_transposed else slope) * math.prod(weight[1:])
    return forward * sum(wanted[:2])


def _attention(query: Any, key: Any, value: Any, *_more: Any, **_: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])


def _attention_backward(_slope: Any, *shapes: Any, **_: Any) -> int:
    """Four products for the gradients, and the scores once more."""
    return 5 * _attention(*shapes) // 2


def _nodes_behind(last: Any) -> set[Any]:
    seen, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return seen


@contextmanager
def _saved_storages() -> Iterator[dict[int, torch.UntypedStorage]]:
    saved: dict[int, torch.UntypedStorage] = {}

    def record(tensor: Tensor) -> Tensor:
        saved.update({storage.data_ptr(): storage for storage in _storages([tensor])})
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        yield saved


def _storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        if tensor.layout == torch.strided:
            yield tensor.untyped_storage()
        else:
            entries = tensor.detach().to_sparse_coo()
            yield from _storages([entries._indices(), entries._values()])
