"""Encoded rows, ready for a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor


@dataclass
class Rows:
    inputs: Any
    """A tensor, a SciPy CSR array, or anything else that an array of row numbers can index."""
    targets: Tensor
    observed: Tensor | None = None
    """If set, each row's target concerns this one output of the model alone."""

    augment: Callable[[Any, np.ndarray], Any] | None = None
    """Alters a training batch's inputs, given a random stream id for each of its rows."""
    sensitive: Tensor | None = None
    """Each row's membership of the groups of `data.sensitive`."""

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, index: Tensor) -> "Rows":
        index = index.to(self.targets.device)
        targets = self.targets.index_select(0, index)
        return Rows(
            select(self.inputs, index),
            targets.float() if targets.dtype == torch.bool else targets,
            None if self.observed is None else self.observed.index_select(0, index),
            sensitive=None if self.sensitive is None else self.sensitive.index_select(0, index),
        )

    def on(self, device: torch.device) -> "Rows":
        """These rows on a device. They are copied there once."""
        if self.targets.device == device:
            return self
        if "_moved" not in vars(self):
            tensors = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
            moved: dict[str, Any] = {name: part.to(device) for name, part in tensors.items()}
            self._moved = replace(self, **moved)
        return self._moved

    def pick(self, outputs: Any) -> Any:
        """The outputs that the targets concern."""
        return outputs if self.observed is None else outputs.gather(1, self.observed[:, None])


@dataclass
class Pool:
    """The rows of several clients. Client k holds `members[starts[k] : starts[k] + sizes[k]]`."""

    rows: Rows
    members: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def consecutive(cls, rows: Rows, sizes: np.ndarray) -> "Pool":
        return cls(rows, np.arange(len(rows)), np.cumsum(sizes) - sizes, sizes)

    def of(self, clients: Any) -> "Pool":
        return Pool(self.rows, self.members, self.starts[clients], self.sizes[clients])

    def row_numbers(self) -> np.ndarray:
        """Every client's rows, one client after the other."""
        return self.members[np.repeat(self.starts, self.sizes) + self.positions()]

    def positions(self) -> np.ndarray:
        """The place of each of those rows among its client's."""
        return positions_within(self.sizes)


def positions_within(sizes: np.ndarray) -> np.ndarray:
    """0 .. size − 1 for each size, joined."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def select(inputs: Any, index: Tensor) -> Any:
    if isinstance(inputs, Tensor):
        return inputs.index_select(0, index)
    return inputs[index.cpu().numpy()]


def dense(inputs: Any) -> Any:
    """Sparse inputs as a tensor. Others stay as they are."""
    return torch.from_numpy(inputs.toarray()) if isinstance(inputs, csr_array) else inputs


def on_device(inputs: Any, device: torch.device) -> Any:
    """Inputs of any type that has a method `to` are moved. Others stay where they are."""
    move = getattr(inputs, "to", None)
    return move(device) if move else inputs


def unit_rows(inputs: Tensor | csr_array) -> Tensor | csr_array:
    """Rows scaled to length 1. A row of zeros stays as it is."""
    if isinstance(inputs, Tensor):
        return torch.nn.functional.normalize(inputs.flatten(1), dim=1).view_as(inputs)
    lengths = np.sqrt(inputs.multiply(inputs).sum(axis=1)).clip(1e-12)
    scaled = inputs.data / np.repeat(lengths, np.diff(inputs.indptr))
    return csr_array((scaled, inputs.indices, inputs.indptr), shape=inputs.shape)
