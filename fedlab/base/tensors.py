"""Named tensors with elementwise arithmetic."""

import cmath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self, Union

import torch
from torch import Tensor

Operand = Union["Tensors", Tensor, float]


class Tensors(dict[str, Tensor]):
    """A model's weights, gradients or the like, for one client or for a stack of clients.

    In a stack every tensor has a leading axis of clients. An operand is another `Tensors`
    (matched by name, and broadcast), a number, or a vector with one number per client.

    >>> (Tensors(w=torch.ones(2, 3)) / torch.tensor([1.0, 4.0]))["w"][:, 0]
    tensor([1.0000, 0.2500])
    """

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tensors":
        return Tensors({name: function(tensor) for name, tensor in self.items()})

    def only(self, names: Iterable[str]) -> "Tensors":
        return Tensors({name: self[name] for name in names})

    def zeros_like(self) -> "Tensors":
        return self.map(torch.zeros_like)

    def to(self, device: torch.device | str) -> "Tensors":
        return self.map(lambda tensor: tensor.to(device))

    def stacked(self, clients: int) -> "Tensors":
        """A copy for each client."""
        return self.map(lambda tensor: tensor.expand(clients, *tensor.shape).clone())

    def row(self, place: int) -> "Tensors":
        """Views of one client's tensors in a stack."""
        return self.map(lambda tensor: tensor[place])

    def norms(self) -> Tensor:
        """For each client of a stack, the Euclidean norm over all its tensors."""
        parts = [torch.linalg.vector_norm(t.reshape(len(t), -1), dim=1) for t in self.values()]
        return torch.linalg.vector_norm(torch.stack([part.double() for part in parts]), dim=0)

    def clipped(self, bound: Tensor | float) -> tuple["Tensors", Tensor]:
        """A stack with no norm above the bound, and the norms before. NaN and ∞ become 0."""
        norms = self.norms()
        stack = self if is_finite(norms) else self.map(lambda tensor: tensor.nan_to_num(0, 0, 0))
        factors = shrinkage(norms, bound)
        return stack if bool((factors == 1).all()) else stack * factors, norms

    def _pair(self, function: Callable[..., Tensor], other: Operand) -> "Tensors":
        if isinstance(other, dict):
            return Tensors({name: function(tensor, other[name]) for name, tensor in self.items()})
        if isinstance(other, Tensor) and other.ndim == 1:
            column = other
            return self.map(lambda t: function(t, column.to(t).view(-1, *[1] * (t.ndim - 1))))
        return self.map(lambda tensor: function(tensor, other))

    def __add__(self, other: Operand) -> "Tensors":
        return self._pair(torch.add, other)

    def __sub__(self, other: Operand) -> "Tensors":
        return self._pair(torch.sub, other)

    def __mul__(self, other: Operand) -> "Tensors":
        return self._pair(torch.mul, other)

    def __truediv__(self, other: Operand) -> "Tensors":
        return self._pair(torch.div, other)

    def __neg__(self) -> "Tensors":
        return self.map(torch.neg)

    __radd__ = __add__
    __rmul__ = __mul__

    def __iadd__(self, other: Operand) -> Self:
        self._pair(Tensor.add_, other)
        return self

    def __isub__(self, other: Operand) -> Self:
        self._pair(Tensor.sub_, other)
        return self

    def __imul__(self, other: Operand) -> Self:
        self._pair(Tensor.mul_, other)
        return self

    def __itruediv__(self, other: Operand) -> Self:
        self._pair(Tensor.div_, other)
        return self


class Groups(dict[str, Tensors]):
    """Several `Tensors` under their own names. A group that is absent reads as empty."""

    def __missing__(self, group: str) -> Tensors:
        return Tensors()

    def flat(self) -> Tensors:
        return Tensors({f"{g}/{name}": t for g, group in self.items() for name, t in group.items()})

    @classmethod
    def from_flat(cls, flat: Mapping[str, Tensor]) -> "Groups":
        groups = cls()
        for key, tensor in flat.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, Tensors())[name] = tensor
        return groups


def change_type(buffer: Tensor) -> torch.dtype:
    """The type in which a buffer's change travels. float64 holds a counter exactly."""
    is_float = buffer.is_floating_point()
    return torch.promote_types(buffer.dtype, torch.float32) if is_float else torch.float64


def is_finite(tensor: Tensor) -> bool:
    # A sum is several times faster than isfinite, and can only err by overflowing.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def corners(tensors: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Views of the leading corners, in these shapes, of the tensors of these names."""
    return Tensors({name: tensors[name][(*map(slice, shape),)] for name, shape in shapes.items()})


def shrinkage(norms: Tensor, bound: Tensor | float) -> Tensor:
    """The factors that clip vectors of these norms."""
    return torch.where(norms <= bound, 1.0, bound / norms).nan_to_num(0)
