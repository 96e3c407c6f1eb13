"""Trees as flat arrays, which travel, are stored and are walked as they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedlab.base.compiled import compiled

from .bins import Bins

LEAF = -1


@dataclass
class Forest:
    """The nodes of all trees in turn, each tree level by level. A leaf has a value for each of
    the model's outputs, so one tree serves all classes."""

    sizes: np.ndarray
    """The number of nodes of each tree."""
    column: np.ndarray
    """What a node splits on, or `LEAF`."""
    child: np.ndarray
    """The left child's place in its tree. The right child follows it."""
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
            np.zeros(nodes, np.int32),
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
        parts = self.column, self.child, self.goes_left, self.value
        return Forest(self.sizes[trees], *(part[nodes] for part in parts))

    def nodes_of(self, trees: slice) -> slice:
        first, end, _ = trees.indices(len(self))
        return slice(int(self.sizes[:first].sum()), int(self.sizes[:end].sum()))

    def check(self, bins: Bins, outputs: int) -> None:
        """Compiled loops trust these numbers, so those from a message or a file pass here first."""
        nodes = int(self.sizes.sum())
        shapes = (len(self),), (nodes,), (nodes,), (nodes, bins.mask_bytes), (nodes, outputs)
        expected = [*zip(shapes, (np.int32, np.int32, np.int32, np.uint8, np.float32), strict=True)]
        fits = [(part.shape, part.dtype) for part in vars(self).values()] == expected
        if not (fits and _are_trees(self.sizes, self.column, self.child, len(bins.sizes))):
            raise ValueError("the trees do not fit the columns and the outputs")

    def add_to(self, margins: np.ndarray, binned: np.ndarray) -> None:
        """Add the leaves of each row to its margins, tree by tree."""
        _add_leaves(
            self.sizes, self.column, self.child, self.goes_left, self.value, binned, margins
        )


@compiled
def _are_trees(sizes: np.ndarray, column: np.ndarray, child: np.ndarray, columns: int) -> bool:
    """Whether the splits of each tree have their children in order, each after its parent."""
    if len(sizes) and sizes.min() < 1:
        return False
    root = 0
    for size in sizes:
        placed = 1
        for node in range(size):
            if node >= placed or not LEAF <= column[root + node] < columns:
                return False
            if column[root + node] != LEAF:
                if child[root + node] != placed:
                    return False
                placed += 2
        if placed != size:
            return False
        root += size
    return True


@compiled
def _add_leaves(
    sizes: np.ndarray,
    column: np.ndarray,
    child: np.ndarray,
    goes_left: np.ndarray,
    value: np.ndarray,
    binned: np.ndarray,
    margins: np.ndarray,
) -> None:
    root = 0
    for size in sizes:
        for row in range(len(binned)):
            node = root
            while column[node] != LEAF:
                own = binned[row, column[node]]
                node = root + child[node] + 1 - (goes_left[node, own >> 3] >> (own & 7) & 1)
            for output in range(value.shape[1]):
                margins[row, output] += value[node, output]
        root += size
