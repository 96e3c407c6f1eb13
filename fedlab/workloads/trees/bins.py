"""The bins that all sites share. Trees see a row only through its bin in each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MISSING = 0
"""The bin of a missing value, or of an unknown category. Values have the bins from 1 on."""
MAX_BINS = (1 << 16) - 2


@dataclass
class Bins:
    """A value's bin is 1 plus the number of its column's edges that do not exceed it."""

    edges: np.ndarray
    """Those of all columns in turn, in float32. A category's value is its place, from 0."""
    sizes: np.ndarray
    """For each column, its number of bins, with the one for missing values."""
    categorical: np.ndarray

    @classmethod
    def of(cls, edges: Sequence[np.ndarray], categorical: Sequence[bool]) -> "Bins":
        sizes = np.array([len(own) + 2 for own in edges], np.int64)
        return cls(np.concatenate(edges, dtype=np.float32), sizes, np.array(categorical, bool))

    def to_tree(self) -> dict[str, np.ndarray]:
        return {"edges": self.edges, "sizes": self.sizes, "categorical": self.categorical}

    def equals(self, other: "Bins") -> bool:
        return all(map(np.array_equal, self.to_tree().values(), other.to_tree().values()))

    @cached_property
    def starts(self) -> np.ndarray:
        """A histogram holds the bins of all columns in turn. Where each column's start and end."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    @cached_property
    def mask_bytes(self) -> int:
        """The room for one bit for each bin of any column."""
        return (int(self.sizes.max()) + 7) // 8

    def edges_of(self, column: int) -> np.ndarray:
        first = self.starts[column] - 2 * column
        return self.edges[first : first + self.sizes[column] - 2]

    def check(self, columns: int, most: int = MAX_BINS) -> None:
        """Compiled loops trust these numbers, so those from a message or a file pass here first."""
        sizes = self.sizes
        fits = sizes.shape == self.categorical.shape == (columns,) and sizes.dtype == np.int64
        fits = fits and bool(((sizes >= 2) & (sizes <= most + 1)).all())
        if not (fits and self.edges.shape == ((sizes - 2).sum(),)):
            raise ValueError("the bins do not fit the columns")

    def assign(self, values: np.ndarray) -> np.ndarray:
        """From rows by columns of float32 values, to their bins."""
        binned = np.empty(values.shape, np.uint8 if self.sizes.max() <= 256 else np.uint16)
        for column, own in enumerate(values.T):
            binned[:, column] = self.assign_column(column, own)
        return binned

    def assign_column(self, column: int, values: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.edges_of(column), values, side="right") + 1
        return np.where(np.isnan(values), MISSING, places)
