"""What clients answer, and the checks and sums that nodes and the server both apply to it."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedlab.base.codec import Tree, leaves
from fedlab.base.tensors import Tensors, is_finite

Metrics = dict[str, float]
Shapes = Mapping[str, Sequence[int]]


@dataclass
class Update:
    """One client's answer to a step."""

    values: Tree = field(default_factory=dict)
    """Named tensors if the call sums them; any tree if it gathers."""
    weight: float = 1.0
    metrics: Metrics = field(default_factory=dict)
    """Added up over clients, without the weight."""

    def fault(self, shapes: Shapes | None) -> str | None:
        """Why this update must not count, if there is a reason."""
        if not 0 <= self.weight <= sys.float_info.max:  # an integer can be larger, and yet finite
            return f"its weight is {self.weight}"
        for name, number in self.metrics.items():
            if not math.isfinite(number):
                return f"its {name} is {number}"
        if shapes is not None:
            if not isinstance(self.values, dict) or self.values.keys() != shapes.keys():
                return "its update does not have the expected tensors"
            for name, tensor in self.values.items():
                if not isinstance(tensor, Tensor):
                    return f"its {name} is not a tensor"
                if list(tensor.shape) != list(shapes[name]):
                    return f"its {name} has shape {list(tensor.shape)}, not {list(shapes[name])}"
        if not all(map(_is_finite, leaves(self.values))):
            return "its update is not finite"
        return None


@dataclass
class StackedUpdates:
    """The answers of several clients, along the first axis of every tensor."""

    clients: list[int]
    values: Tensors
    weights: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    states: Sequence[Tree] | None = None
    """What each client is to remember, if the server accepts its update."""
    by_client: dict[int, Metrics] = field(default_factory=dict)
    """Metrics that reach the server apart, even if the call sums."""

    def outline(self) -> Tensors:
        """Tensors with the shapes and types of the values, which may be costly to form."""
        return self.values

    def terms(self) -> "StackedUpdates":
        """The values in the form in which they are summed."""
        return self

    def total(self) -> Update:
        """The weighted sum."""
        sums = self.values.map(
            lambda t: (self.weights.to(t) @ t.reshape(len(self.clients), -1)).view(t.shape[1:])
        )
        metrics = {name: float(numbers.sum()) for name, numbers in self.metrics.items()}
        return Update(sums, float(self.weights.sum()), metrics)

    def updates(self) -> Iterator[Update]:
        for row in range(len(self.clients)):
            values = Tensors({name: tensor[row] for name, tensor in self.values.items()})
            metrics = {name: float(numbers[row]) for name, numbers in self.metrics.items()}
            yield Update(values, float(self.weights[row]), metrics)


@dataclass
class Dropped:
    """A client whose step failed."""

    client: int
    reason: str


@dataclass
class Reply:
    """What a call brought back."""

    accepted: list[int] = field(default_factory=list)
    dropped: dict[int, str] = field(default_factory=dict)
    """Each client that does not count, with the reason."""
    total: Tensors = field(default_factory=Tensors)
    """The weighted sum of the accepted values, if the call sums."""
    each: dict[int, Update] = field(default_factory=dict)
    """The accepted updates in order of client, if the call gathers."""
    weight: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    parts: list["Reply"] = field(default_factory=list)
    """For a call that divides. `total` then adds them up only if the call states no shapes."""
    by_client: dict[int, Metrics] = field(default_factory=dict)
    """Metrics of single clients, which were not added up."""

    @classmethod
    def joined(cls, parts: list["Reply"], add: bool) -> "Reply":
        whole = cls(parts=parts)
        for part in parts:
            values = part.total if add else Tensors()
            whole.add_sum(part.accepted, Update(values, part.weight, part.metrics))
            whole.dropped |= part.dropped
            whole.each |= part.each
            whole.by_client |= part.by_client
        return whole

    @property
    def mean(self) -> Tensors:
        return self.total / self.weight

    def add_sum(self, clients: Sequence[int], total: Update, in_place: bool = False) -> None:
        """Count values that already carry their weights. `in_place` overwrites the sum so far."""
        if total.weight > 0 and in_place:
            self.total += total.values
        elif total.weight > 0:
            self.total = self.total + total.values if self.total else Tensors(total.values)
        self._count(clients, total)

    def add_one(self, client: int, update: Update) -> None:
        self.each[client] = update
        self._count([client], update)

    def _count(self, clients: Sequence[int], update: Update) -> None:
        self.accepted += clients
        self.weight += update.weight
        for name, number in update.metrics.items():
            self.metrics[name] = self.metrics.get(name, 0.0) + number


def tells_divergence(reason: str) -> bool:
    """Whether a client was dropped for numbers that are not finite."""
    return re.search(r"not finite|\bis (nan|-?inf)\b|diverged", reason) is not None


def shapes_of(values: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in values.items()}


def _is_finite(leaf: object) -> bool:
    if isinstance(leaf, torch.Tensor):
        return is_finite(leaf)
    return bool(np.isfinite(leaf).all()) if isinstance(leaf, np.ndarray | float) else True
