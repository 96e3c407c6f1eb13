"""Trees as flat arrays, which travel, are stored and are walked as they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedlab.base.compiled import compiled

from .bins import Bins

LEAF = -1
_BLOCK = 256


@dataclass
class Forest:
    """The nodes of all trees in turn, each tree level by level. So the children of a tree's k-th
    split, from 0, are its nodes 2k + 1 and 2k + 2.

    A leaf has a value for each of the model's outputs: one tree serves all classes.
    """

    sizes: np.ndarray
    """The number of nodes of each tree."""
    column: np.ndarray
    """What a node splits on, or `LEAF`."""
    goes_left: np.ndarray
    """A bit for each bin of the node's column, from the lowest bit of the first byte."""
    value: np.ndarray
    """What a row that ends here adds to its margins, with the learning rate."""

    @classmethod
    def of_leaves(cls, sizes: Sequence[int], bins: Bins, outputs: int) -> "Forest":
        nodes = sum(sizes)
        return cls(
            np.array(sizes, np.int32),
            np.full(nodes, LEAF, np.int32),
            np.zeros((nodes, bins.mask_bytes), np.uint8),
            np.zeros((nodes, outputs), np.float32),
        )

    def to_tree(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    def __len__(self) -> int:
        return len(self.sizes)

    def __add__(self, later: "Forest") -> "Forest":
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return Forest(*map(np.concatenate, pairs))

    def __getitem__(self, trees: slice) -> "Forest":
        nodes = self.nodes_of(trees)
        parts = self.column, self.goes_left, self.value
        return Forest(self.sizes[trees], *(part[nodes] for part in parts))

    def nodes_of(self, trees: slice) -> slice:
        first, end, _ = trees.indices(len(self))
        return slice(int(self.sizes[:first].sum()), int(self.sizes[:end].sum()))

    def check(self, bins: Bins, outputs: int) -> None:
        """Compiled loops trust these numbers, so those from a message or a file pass here first."""
        nodes = int(self.sizes.sum())
        shapes = (len(self),), (nodes,), (nodes, bins.mask_bytes), (nodes, outputs)
        expected = [*zip(shapes, (np.int32, np.int32, np.uint8, np.float32), strict=True)]
        fits = [(part.shape, part.dtype) for part in vars(self).values()] == expected
        if not (fits and _are_trees(self.sizes, self.column, len(bins.sizes))):
            raise ValueError("the trees do not fit the columns and the outputs")

    def add_to(self, margins: np.ndarray, binned: np.ndarray) -> None:
        """Add the leaves of each row to its margins, tree by tree."""
        _add_leaves(self.sizes, self.column, self.goes_left, self.value, binned, margins)


def left_children(column: np.ndarray) -> np.ndarray:
    """From the `column` of one tree's nodes. A leaf has −1."""
    return np.where(column == LEAF, -1, 2 * np.cumsum(column != LEAF) - 1)


@compiled
def _are_trees(sizes: np.ndarray, column: np.ndarray, columns: int) -> bool:
    """Whether each node but a root has a parent before it, and each split has two children."""
    root = 0
    for size in sizes:
        placed = 1
        if not 0 < size <= len(column) - root:
            return False
        for node in range(size):
            if node >= placed or not LEAF <= column[root + node] < columns:
                return False
            placed += 2 * (column[root + node] != LEAF)
        if placed != size:
            return False
        root += size
    return True


@compiled
def _add_leaves(
    sizes: np.ndarray,
    column: np.ndarray,
    goes_left: np.ndarray,
    value: np.ndarray,
    binned: np.ndarray,
    margins: np.ndarray,
) -> None:
    """A block of rows goes down a level at a time, and a leaf leads to itself. So there is no
    branch to mispredict, and no row waits for another. Unsigned places need no test for a sign."""
    first, at = 0, np.empty(_BLOCK, np.uint32)
    for size in sizes:
        read, right = np.zeros(size, np.uint32), np.empty(size, np.uint32)
        is_split, depths, placed = np.zeros(size, np.uint8), np.zeros(size, np.int64), 1
        for node in range(size):
            right[node] = node
            if column[first + node] != LEAF:
                read[node], right[node], is_split[node] = column[first + node], placed + 1, 1
                depths[placed] = depths[placed + 1] = depths[node] + 1
                placed += 2
        masks, leaves = goes_left[first : first + size], value[first : first + size]
        for start in range(0, len(binned), _BLOCK):
            rows, sums = binned[start : start + _BLOCK], margins[start : start + _BLOCK]
            for row in range(len(rows)):
                at[row] = 0
            for _ in range(depths[-1]):
                for row in range(len(rows)):
                    now = at[row]
                    own = rows[row, read[now]]
                    bit = masks[now, np.uint32(own >> 3)] >> (own & 7)
                    at[row] = right[now] - (bit & is_split[now])
            for row in range(len(rows)):
                for output in range(leaves.shape[1]):
                    sums[row, output] += leaves[at[row], output]
        first += size
