"""The best split of each node, from its summed histogram.

A histogram has a line for each bin: the number of rows, then the sum of gradients G for each
output, then the sum of Hessians H for each. As in Chen and Guestrin 2016, "XGBoost: A Scalable Tree
Boosting System",

    gain = Σ_outputs G_L² / (H_L + λ) + G_R² / (H_R + λ) − G² / (H + λ)

The compiled functions use plain loops, which Numba compiles several times faster than slices.
"""

from dataclasses import dataclass

import numpy as np

from fedlab.base.compiled import compiled
from fedlab.workloads.trees.bins import MISSING, Bins
from fedlab.workloads.trees.experiment import Trees
from fedlab.workloads.trees.forest import LEAF

FEWEST_OF_CATEGORY = 10
"""A category with fewer rows in a node goes with the missing values: its mean is mostly noise."""


@dataclass
class Splits:
    """One for each node."""

    column: np.ndarray
    """`LEAF` where no split is allowed."""
    gain: np.ndarray
    goes_left: np.ndarray
    """By bin of that column."""
    total: np.ndarray
    """The sum of the node's lines of one column."""
    left: np.ndarray
    """The part of it that goes left."""


def best_splits(histograms: np.ndarray, bins: Bins, settings: Trees) -> Splits:
    """Of equal splits the first wins."""
    nodes, total = len(histograms), np.einsum("nbs->ns", histograms[:, : bins.starts[1]])
    gradients, hessians = total[:, 1:].reshape(nodes, 2, -1).swapaxes(0, 1)
    unsplit = (gradients**2 / (hessians + settings.l2)).sum(axis=1)
    columns, merits = np.full(nodes, LEAF, np.int32), unsplit + settings.min_gain
    goes_left, left = np.zeros((nodes, 8 * bins.mask_bytes), bool), np.zeros_like(total)
    layout, limits = (bins.starts, bins.categorical), (settings.l2, settings.min_leaf_rows)
    _search(histograms, total, *layout, *limits, columns, merits, goes_left, left)
    return Splits(columns, (merits - unsplit) * (columns != LEAF), goes_left, total, left)


@compiled
def _search(
    histograms: np.ndarray,
    totals: np.ndarray,
    starts: np.ndarray,
    categorical: np.ndarray,
    l2: float,
    min_rows: int,
    columns: np.ndarray,
    merits: np.ndarray,
    goes_left: np.ndarray,
    lefts: np.ndarray,
) -> None:
    """Replace the last four, for each node that has a split of a higher merit."""
    width, order = totals.shape[1], np.empty(goes_left.shape[1], np.int64)
    rest, left = np.empty(width), np.empty(width)
    for node in range(len(totals)):
        total = totals[node]
        for column in range(len(categorical)):
            lines = histograms[node, starts[column] : starts[column + 1]]
            unordered = categorical[column]
            listed = order[: _list_bins(lines, FEWEST_OF_CATEGORY if unordered else 1, order, rest)]
            # The best split of categories follows their leaf values (Fisher 1958). With several
            # outputs that is only a good guess, so the order of each output is tried.
            for output in range(width // 2 if unordered else 1):
                if unordered:
                    _sort_by_value(lines, listed, output, l2)
                for rest_left in range(2 if rest[0] else 1):
                    for place in range(width):
                        left[place] = rest[place] * rest_left
                    merit, taken = _scan(lines, listed, left, total, l2, min_rows)
                    if merit <= merits[node]:
                        continue
                    merits[node], columns[node] = merit, column
                    for place in range(width):
                        lefts[node, place] = rest[place] * rest_left
                        for own in listed[:taken]:
                            lefts[node, place] += lines[own, place]
                    # If no row is missing here, later ones go the way of most rows.
                    with_left = rest_left == 1 if rest[0] else 2 * lefts[node, 0] > total[0]
                    _mark(goes_left[node], listed, taken, unordered, with_left)


@compiled
def _list_bins(lines: np.ndarray, fewest: int, order: np.ndarray, rest: np.ndarray) -> int:
    """List the bins with enough rows in `order`. Add up the missing and the others in `rest`."""
    count = 0
    for place in range(len(rest)):
        rest[place] = lines[MISSING, place]
    for own in range(1, len(lines)):
        order[count] = own
        count += lines[own, 0] >= fewest
        if fewest > 1 and lines[own, 0] < fewest:
            for place in range(len(rest)):
                rest[place] += lines[own, place]
    return count


@compiled
def _sort_by_value(lines: np.ndarray, order: np.ndarray, output: int, l2: float) -> None:
    """Shell sort, as `np.argsort` takes seconds to compile."""
    g, h, gap = 1 + output, 1 + lines.shape[1] // 2 + output, len(order)
    while gap > 1:
        gap = max(gap // 3, 1)
        for place in range(gap, len(order)):
            own, at = order[place], place
            value = lines[own, g] / (lines[own, h] + l2)
            while at >= gap:
                before = order[at - gap]
                if lines[before, g] / (lines[before, h] + l2) <= value:
                    break
                order[at] = before
                at -= gap
            order[at] = own


@compiled
def _scan(
    lines: np.ndarray, order: np.ndarray, left: np.ndarray, total: np.ndarray, l2: float, least: int
) -> tuple[float, int]:
    """Move bins to `left` in turn. The best merit of the two sides, and the bins moved by then."""
    outputs, best, taken = len(total) // 2, -np.inf, 0
    for place in range(len(order)):
        own, merit = order[place], 0.0
        left[0] += lines[own, 0]
        if total[0] - left[0] < least:
            break
        for g in range(1, 1 + outputs):
            h = g + outputs
            left[g] += lines[own, g]
            left[h] += lines[own, h]
            merit += left[g] ** 2 / (left[h] + l2)
            merit += (total[g] - left[g]) ** 2 / (total[h] - left[h] + l2)
        if merit > best and left[0] >= least:
            best, taken = merit, place + 1
    return best, taken


@compiled
def _mark(
    goes_left: np.ndarray, order: np.ndarray, taken: int, categorical: bool, rest_left: bool
) -> None:
    # A threshold lies in the middle of the bins that the node leaves empty.
    end = (order[taken - 1] + order[taken] + 1) // 2 if taken < len(order) else len(goes_left)
    for own in range(len(goes_left)):
        goes_left[own] = rest_left if categorical or own == MISSING else own < end
    for place in range(len(order)):
        goes_left[order[place]] = place < taken
