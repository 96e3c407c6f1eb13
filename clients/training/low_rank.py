"""Trains large linear layers without ever giving a client its own copy of their weights.

With inputs A_s and output slopes G_s in step s, SGD keeps a client's weight in the form

    W = c₀ W₀ + Σ_s c_s G_sᵀ A_s

so the coefficients c can stand in for it. W₀ is (1, 0, 0, …), and a gradient is (0, …, 1, …).
The optimizer and a linear strategy work on them as they would on the weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from fedlab.core import LearningExperiment, Rows, Tensors, Update
from fedlab.core.network import Network
from fedlab.core.stacked import Implicit, Outer
from fedlab.protocol.updates import StackedUpdates

from .batched import BatchedTrainer
from .dropout import Masks
from .gradients import GradientsAndLosses, StackedGradients
from .layers import Layer
from .products import linear
from .trainer import Chunk

MARGIN = 0.75
"""The factors must take less than this share of the weight's room. Near 1 they gain nothing."""
_SHARED_COPIES = 2
"""A chunk may take so many times the room of W₀, whose reading its clients then share."""
_FORMED_BYTES = 32 << 20
"""For a chunk's updates, where transforms need them whole."""


class Basis:
    """W₀ of one layer, and the A_s and G_s of a stack of clients."""

    def __init__(self, start: Tensor, clients: int, steps: int, vectors: int) -> None:
        self._start, self._vectors, self._taken = start, vectors, 0
        self._inputs = start.new_empty(clients, steps * vectors, start.shape[1])
        self._slopes = start.new_empty(clients, steps * vectors, start.shape[0])
        self.origin = self._unit(1, 0)[0]

    def weights(self, coefficients: Tensor) -> Implicit:
        """Each client's. One product with W₀ serves them all."""
        past = slice(len(coefficients)), self._filled
        inputs, slopes = self._inputs[past], self._slopes[past]
        factors = self._by_vector(coefficients)
        is_decayed = bool((coefficients[:, 0] != 1).any())

        def product(start: Tensor, near: Tensor, far: Tensor, vectors: Tensor) -> Tensor:
            outputs = linear(vectors, start)
            if is_decayed:
                outputs = outputs * coefficients[:, :1, None]
            if not near.numel():
                return outputs
            overlaps = torch.bmm(vectors, near.mT) * factors.mT
            return torch.baddbmm(outputs, overlaps, far)

        return Implicit(
            partial(product, self._start, inputs, slopes),
            partial(product, self._start.T, slopes, inputs),
        )

    def add(self, gradient: Outer | None, clients: int) -> Tensor:
        """Take a step's gradient in, and return its coefficients."""
        own = slice(self._taken * self._vectors, (self._taken + 1) * self._vectors)
        if gradient:
            self._inputs[:clients, own], self._slopes[:clients, own] = gradient.right, gradient.left
        if (moved := clients if gradient else 0) < len(self._inputs):
            self._inputs[moved:, own], self._slopes[moved:, own] = 0, 0
        self._taken += 1
        return self._unit(clients, self._taken)

    def sum(self, coefficients: Tensor, places: slice = slice(None)) -> Tensor:
        """The sum of the weights of the clients at these places, in one product."""
        own, past = coefficients[places], (places, self._filled)
        slopes = self._slopes[past] * self._by_vector(own)
        total = linear(slopes.flatten(0, 1).T, self._inputs[past].flatten(0, 1).T)
        if of_start := own[:, 0].sum().item():
            total.add_(self._start, alpha=of_start)
        return total

    def formed(self, coefficients: Tensor) -> Tensor:
        """Each client's weight."""
        slopes = self._slopes[:, self._filled] * self._by_vector(coefficients)
        stack = torch.bmm(slopes.mT, self._inputs[:, self._filled])
        if coefficients[:, 0].any():
            stack.addcmul_(self._start, coefficients[:, :1, None])
        return stack

    def outline(self, clients: int) -> Tensor:
        return self._start.expand(clients, -1, -1)

    @property
    def _filled(self) -> slice:
        return slice(self._taken * self._vectors)

    def _by_vector(self, coefficients: Tensor) -> Tensor:
        by_step = coefficients[:, 1 : 1 + self._taken, None]
        return by_step.expand(-1, -1, self._vectors).flatten(1)[..., None]

    def _unit(self, clients: int, place: int) -> Tensor:
        unit = self._start.new_zeros(clients, 1 + self._inputs.shape[1] // self._vectors)
        unit[:, place] = 1
        return unit


class LowRankUpdates(StackedUpdates):
    """A sum never forms a client's update. Whatever reads `values` does."""

    def __init__(self, updates: StackedUpdates, bases: Mapping[str, Basis]) -> None:
        vars(self).update(vars(updates))
        self._coded: Tensors = vars(self).pop("values")
        # A number for each client may have been uploaded under a weight's name.
        names = {key: key.partition("/")[2] for key, one in self._coded.items() if one.ndim == 2}
        self._bases = {key: bases[name] for key, name in names.items() if name in bases}

    @cached_property
    def values(self) -> Tensors:  # type: ignore[override]
        formed = {key: basis.formed(self._coded[key]) for key, basis in self._bases.items()}
        return Tensors(self._coded | formed)

    def outline(self) -> Tensors:
        shaped = {key: basis.outline(len(self.clients)) for key, basis in self._bases.items()}
        return Tensors(self._coded | shaped)

    def total(self) -> Update:
        total = self._as_coded().total()
        for key, weighted in (self._coded.only(self._bases) * self.weights).items():
            total.values[key] = self._bases[key].sum(weighted)
        return total

    def updates(self) -> Iterator[Update]:
        for place, update in enumerate(self._as_coded().updates()):
            for key, basis in self._bases.items():
                update.values[key] = basis.sum(self._coded[key], slice(place, place + 1))
            yield update

    def _as_coded(self) -> StackedUpdates:
        return StackedUpdates(self.clients, self._coded, self.weights, self.metrics)


class LowRankTrainer(BatchedTrainer):
    """A chunk whose clients take too many rows for this trains as any other stack."""

    def __init__(
        self,
        experiment: LearningExperiment,
        network: Network,
        gradients: StackedGradients,
        row_bytes: int,
        layers: Sequence[Layer],
        is_transformed: bool,
    ) -> None:
        """`gradients` must take `Implicit` weights for the linear ones among `layers`."""
        super().__init__(experiment, network, gradients, row_bytes)
        self._is_transformed = is_transformed
        self._vectors = {
            layer.weight: layer.vectors
            for layer in layers
            if layer.vectors and layer.weight not in network.kept
        }

    def chunk_size(self, batch_rows: int, round_rows: int) -> int:
        if not (factor_bytes := self._factor_bytes(round_rows)):
            return super().chunk_size(batch_rows, round_rows)
        shared = sum(self._network.initial[name].nbytes for name in factor_bytes)
        own = self._weight_bytes - shared + sum(factor_bytes.values())
        most = (self._budget + _SHARED_COPIES * shared) // (own + batch_rows * self._row_bytes)
        if self._is_transformed:
            most = min(most, _FORMED_BYTES // self._weight_bytes)
        return max(1, most)

    def coordinates(self, chunk: Chunk) -> Tensors:
        steps, clients, width = chunk.schedule.rows.shape
        chunk.bases = {
            name: Basis(chunk.start[name], clients, steps, width * self._vectors[name])
            for name in self._factor_bytes(steps * width)
        }
        return Tensors(chunk.start | {name: basis.origin for name, basis in chunk.bases.items()})

    def weights_of(self, chunk: Chunk, place: int) -> Tensors:
        own = slice(place, place + 1)
        formed = {name: basis.sum(chunk.weights[name], own) for name, basis in chunk.bases.items()}
        return Tensors(chunk.weights.row(place) | formed)

    def as_sent(self, chunk: Chunk, updates: StackedUpdates) -> StackedUpdates:
        return LowRankUpdates(updates, chunk.bases) if chunk.bases else updates

    def _gradients_in(
        self, chunk: Chunk, y: Tensors, batch: Rows, shares: Tensor, masks: Masks
    ) -> GradientsAndLosses:
        implicit = {name: basis.weights(y[name]) for name, basis in chunk.bases.items()}
        found, losses = self._gradients(Tensors(y | implicit), batch, shares, masks)
        coded = {name: one.add(found.get(name), len(shares)) for name, one in chunk.bases.items()}
        return {**found, **coded}, losses

    def _factor_bytes(self, round_rows: int) -> dict[str, int]:
        """For the layers that gain, what a client's factors take. Empty if those are a small part
        of the model."""
        weights, found = self._network.initial, {}
        for name, vectors in self._vectors.items():
            size = round_rows * vectors * sum(weights[name].shape) * weights[name].itemsize
            if size < MARGIN * weights[name].nbytes:
                found[name] = size
        return found if 2 * sum(weights[n].nbytes for n in found) >= self._weight_bytes else {}
