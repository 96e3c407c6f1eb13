"""Training rows while a tree grows: their derivatives, and which of them each node holds."""

import numpy as np

from fedlab.workloads.trees.bins import Bins
from fedlab.workloads.trees.forest import LEAF

from .histograms import add_rows, partition
from .pooling import pooled_bins


class TrainingRows:
    """`people` and `least` are a site's. Then rows count, and go down a split, by pooled bins."""

    def __init__(
        self, binned: np.ndarray, bins: Bins, people: np.ndarray | None = None, least: int = 1
    ) -> None:
        self._binned, self._bins, self._least = binned, bins, least
        self._by_column = np.ascontiguousarray(binned.T)
        self._people = np.arange(len(binned)) if people is None else people.astype(np.int64)

    def start_tree(self, derivatives: np.ndarray) -> None:
        self._derivatives = derivatives
        # A child's rows are a part of its parent's array.
        self._nodes = [np.arange(len(derivatives), dtype=np.uint32)]

    def histograms(self, columns: list[int], goes_left: bytes, nodes: list[int]) -> np.ndarray:
        """By node and bin: the number of rows, the sums of gradients, and the sums of Hessians.

        `columns` and `goes_left` are those of the tree's earlier nodes, as in a `Forest`.
        """
        self._follow(columns, goes_left)
        starts, derivatives = self._bins.starts, self._derivatives
        found = np.zeros((len(nodes), starts[-1], 1 + derivatives.shape[1]))
        for histogram, node in zip(found, nodes, strict=True):
            rows = self._nodes[node]
            add_rows(histogram, self._binned, starts, derivatives, rows)
            if self._least > 1:
                for column, own in enumerate(np.split(histogram, starts[1:-1])):
                    true, own[:] = own.copy(), 0
                    np.add.at(own, self._pooled(column, rows), true)
        return found

    def _follow(self, columns: list[int], bits: bytes) -> None:
        """Carry out the splits that are new. After a restart, that is all of them."""
        splits = [node for node, column in enumerate(columns) if column != LEAF]
        packed = np.frombuffer(bits, np.uint8).reshape(len(columns), self._bins.mask_bytes)
        masks = np.unpackbits(packed, axis=1, bitorder="little")
        for node in splits[len(self._nodes) // 2 :]:
            rows, column, goes_left = self._nodes[node], columns[node], masks[node]
            if self._least > 1:
                # A pool stays whole, or the parent less a child would give a part of it away.
                goes_left = goes_left[self._pooled(column, rows)]
            lefts = partition(rows, self._by_column[column], goes_left)
            self._nodes += rows[:lefts], rows[lefts:]

    def _pooled(self, column: int, rows: np.ndarray) -> np.ndarray:
        size, categorical = self._bins.sizes[column], self._bins.categorical[column]
        bins, people = self._by_column[column][rows].astype(np.int64), self._people[rows]
        return pooled_bins(bins, people, size, categorical, self._least)
