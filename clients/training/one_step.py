"""Where each client takes a single step, a chunk is one big batch.

A client's weights are then c₀ W₀ + c₁ g, and the coefficients stand in for them as in low rank.
The sum Σ c₁ g over the clients is the gradient of Σ c₁ · loss, so it takes one backward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedlab.core import LearningExperiment, Rows, Tensors
from fedlab.core.network import Network

from .device import precision
from .dropout import Masks
from .gradients import GradientsAndLosses, VmapGradients
from .layers import Layer
from .low_rank import LowRankTrainer
from .trainer import Chunk

_MODEL_COPIES = 4
"""The activations may take the room of the copies that one client alone would need."""
_ALL = slice(None)


class BigBatch:
    """Weighted sums of a chunk's gradients at W₀."""

    def __init__(self, start: Tensors) -> None:
        self.leaves = start.map(lambda tensor: tensor.detach().requires_grad_())
        self._unused: Tensor | None = None
        self._latest: tuple[slice, Tensor, Tensors] | None = None

    def begin(self, losses_at: Callable[[slice], Tensor]) -> Tensor:
        """Take the forward pass, and return each client's loss."""
        self._losses_at, self._unused = losses_at, losses_at(_ALL)
        return self._unused.detach()

    def sum(self, name: str, factors: Tensor, places: slice) -> Tensor:
        """The tensors of one update have the same factors, up to a scale, and share one pass."""
        scale = factors[factors.abs().argmax()]
        if not scale:
            return torch.zeros_like(self.leaves[name])
        factors, rounding = factors / scale, 8 * torch.finfo(factors.dtype).eps
        latest = self._latest
        if not (latest and latest[0] == places and factors.allclose(latest[1], rounding, 0)):
            latest = self._latest = places, factors, self._gradients(factors, places)
        return latest[2][name] * scale

    def _gradients(self, factors: Tensor, places: slice) -> Tensors:
        # A single client gets a pass of its own, which another's NaN cannot spoil.
        unused, self._unused = self._unused, None
        losses = unused if unused is not None and places == _ALL else self._losses_at(places)
        leaves = [*self.leaves.values()]
        found = torch.autograd.grad(losses, leaves, factors.to(losses), materialize_grads=True)
        return Tensors(zip(self.leaves, map(Tensor.to_dense, found), strict=True))


class StepBasis:
    """W₀ and the gradients of one tensor, with the methods of low rank's `Basis`."""

    def __init__(self, batch: BigBatch, name: str) -> None:
        self.batch, self._name, self._start = batch, name, batch.leaves[name].detach()
        self.origin, self.gradient = torch.eye(2).to(self._start)

    def sum(self, coefficients: Tensor, places: slice = _ALL) -> Tensor:
        total = self.batch.sum(self._name, coefficients[places, 1], places)
        if of_start := coefficients[places, 0].sum().item():
            total.add_(self._start, alpha=of_start)
        return total

    def formed(self, coefficients: Tensor) -> Tensor:
        places = range(len(coefficients))
        return torch.stack([self.sum(coefficients, slice(place, place + 1)) for place in places])

    def outline(self, clients: int) -> Tensor:
        return self._start.expand(clients, *self._start.shape)


class OneStepTrainer(LowRankTrainer):
    """For runs in which nothing reads single updates. Longer chunks train as in low rank."""

    def __init__(
        self,
        experiment: LearningExperiment,
        network: Network,
        gradients: VmapGradients,
        row_bytes: int,
        layers: Sequence[Layer],
    ) -> None:
        super().__init__(experiment, network, gradients, row_bytes, layers, is_transformed=False)
        self._losses = gradients.shared_losses

    def chunk_size(self, batch_rows: int, round_rows: int) -> int:
        if round_rows > batch_rows:
            return super().chunk_size(batch_rows, round_rows)
        room = self._budget + _MODEL_COPIES * self._weight_bytes
        return max(1, room // max(1, batch_rows * self._row_bytes))

    def coordinates(self, chunk: Chunk) -> Tensors:
        if not _is_big_batch(chunk):
            return super().coordinates(chunk)
        batch = BigBatch(chunk.start.only(self._network.parameters))
        chunk.bases = {name: StepBasis(batch, name) for name in batch.leaves}
        return Tensors(chunk.start | {name: basis.origin for name, basis in chunk.bases.items()})

    def _gradients_in(
        self, chunk: Chunk, y: Tensors, batch: Rows, shares: Tensor, masks: Masks
    ) -> GradientsAndLosses:
        if not (chunk.bases and _is_big_batch(chunk)):
            return super()._gradients_in(chunk, y, batch, shares, masks)
        big: BigBatch = next(iter(chunk.bases.values())).batch
        leaves, clients, round, train = big.leaves, chunk.clients, chunk.round, chunk.train
        numbers = torch.arange(len(batch)).view(shares.shape)

        def losses_at(places: slice) -> Tensor:
            rows = batch if places == _ALL else batch.take(numbers[places].flatten())
            with precision(train, shares.device):
                own = self._masks(clients[places], round)
                return self._losses(leaves, rows, shares[places], own)

        gradients = {name: one.gradient.repeat(len(shares), 1) for name, one in chunk.bases.items()}
        return gradients, big.begin(losses_at)


def _is_big_batch(chunk: Chunk) -> bool:
    return len(chunk.schedule.rows) == 1 and len(chunk.clients) > 1
