"""Grows one tree, level by level, from histograms that the clients add up."""

from collections.abc import Callable

import numpy as np

from fedlab.workloads.trees.bins import Bins
from fedlab.workloads.trees.experiment import Trees
from fedlab.workloads.trees.forest import LEAF, Forest

from .splits import best_splits

Histograms = Callable[[list[int], bytes, list[int]], np.ndarray]
"""From the `column` and `goes_left` of the nodes so far, and some leaves among them, to the summed
histogram of each of those."""


def grow(
    ask: Histograms, bins: Bins, outputs: int, settings: Trees, subtract: bool
) -> tuple[Forest, dict[str, np.ndarray]]:
    """The tree, and each node's `gain`, `rows` and `hessian`, for the report and the export.

    With `subtract`, only the smaller of two children is asked for. The other's histogram is
    what remains of the parent's, unless sites pool each node's bins anew.
    """
    room = 2 ** (settings.depth + 1) - 1
    tree = Forest.of_leaves([room], bins, outputs)
    gains, sums = np.zeros(room), np.zeros((room, 1 + 2 * outputs))
    size, level = 1, np.zeros(1, np.int64)

    def summed(nodes: np.ndarray) -> np.ndarray:
        end = int(nodes[0])  # later nodes are all leaves
        return ask(tree.column[:end].tolist(), tree.goes_left[:end].tobytes(), nodes.tolist())

    histograms = summed(level)
    for depth in range(1, settings.depth + 1):
        found = best_splits(histograms, bins, settings)
        split = np.flatnonzero(found.column != LEAF)
        parents, children = level[split], size + np.arange(2 * len(split)).reshape(-1, 2)
        tree.column[parents] = found.column[split]
        tree.goes_left[parents] = np.packbits(found.goes_left[split], axis=1, bitorder="little")
        gains[level], sums[level] = found.gain, found.total
        sums[children[:, 0]] = found.left[split]
        sums[children[:, 1]] = sums[parents] - found.left[split]
        size += children.size
        rows = sums[children, 0]
        is_open = rows >= 2 * settings.min_leaf_rows
        if depth == settings.depth or not is_open.any():
            break
        if subtract:
            pairs = np.flatnonzero(is_open.any(axis=1))
            level, smaller = children[pairs].ravel(), rows[pairs].argmin(axis=1)
            asked = summed(children[pairs, smaller])
            histograms = _with_siblings(asked, smaller, histograms, split[pairs])
        else:
            level = children[is_open]
            histograms = summed(level)
    rows, gradients, hessians = np.split(sums[:size], [1, 1 + outputs], axis=1)
    tree.value[:size] = -settings.lr * gradients / (hessians + settings.l2)
    about = {"gain": gains[:size], "rows": rows[:, 0], "hessian": hessians.astype(np.float32)}
    parts = tree.column, tree.goes_left, tree.value
    return Forest(np.array([size], np.int32), *(part[:size] for part in parts)), about


def _with_siblings(
    asked: np.ndarray, sides: np.ndarray, above: np.ndarray, parents: np.ndarray
) -> np.ndarray:
    """Those of both children of each parent, the left one first."""
    both = np.empty((len(asked), 2, *asked.shape[1:]))
    for pair, own, side, parent in zip(both, asked, sides.tolist(), parents.tolist(), strict=True):
        pair[side] = own
        np.subtract(above[parent], own, out=pair[1 - side])
    return both.reshape(-1, *asked.shape[1:])
