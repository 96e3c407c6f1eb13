"""The batches that a strategy reads: in its own loss, and outside the local steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedlab.core import Batch, Rows, Task, Tensors, generator
from fedlab.core.network import Network

from .trainer import Chunk

BLOCK_ROWS = 256


class ClientBatch(Batch):
    def __init__(self, network: Network, task: Task, rows: Rows, share: float = 1.0) -> None:
        self.model, self.rows, self.share = network.module, rows, share
        self._network, self._task = network, task

    def outputs(self, weights: Tensors | None = None) -> Any:
        with self._recording():
            if weights is None:
                return self._network(self.rows.inputs)
            with _evaluating(self.model):
                named = {f"module.{name}": tensor for name, tensor in weights.items()}
                return functional_call(_Forward(self._network), named, (self.rows.inputs,))

    def loss(self, outputs: Any) -> Tensor:
        return self._task.batch_loss(self.rows.pick(outputs), self.rows.targets)

    @torch.enable_grad()
    def gradient(self, weights: Tensors) -> Tensors:
        leaves = weights.map(lambda tensor: tensor.detach().requires_grad_())
        # cuDNN's recurrent layers have no gradient in evaluation mode.
        with torch.backends.cudnn.flags(enabled=False):
            loss = self.loss(self.outputs(leaves))
            found = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        return Tensors(zip(leaves, found, strict=True)).map(Tensor.to_dense)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        def record(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self.representation = inputs[0]

        layers = (layer for layer in self.model.modules() if isinstance(layer, nn.Linear))
        hooks = [layer.register_forward_pre_hook(record) for layer in layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


def client_batches(
    network: Network, task: Task, seed: int, chunk: Chunk, place: int, size: int | None
) -> Iterator[Batch]:
    """What `LocalRun.batches` does."""
    network.load(chunk.weights.map(lambda stack: stack[place]))
    network.module.eval()
    numbers, rows = chunk.pool.of([place]).row_numbers(), chunk.pool.rows.on(network.device)
    if size:
        numbers = generator(seed, "rows", chunk.clients[place], chunk.round).permutation(numbers)
    for part in torch.from_numpy(numbers).split(size or min(BLOCK_ROWS, network.block_rows)):
        yield ClientBatch(network, task, rows.take(part), len(part) / len(numbers))


class _Forward(nn.Module):
    """A network as the module that `functional_call` needs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module, self._network = network.module, network

    def forward(self, inputs: Any) -> Any:
        return self._network(inputs)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
