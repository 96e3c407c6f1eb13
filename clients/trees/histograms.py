"""The loops over a site's rows: summing them by bin, and sending them down a split."""

import numpy as np

from fedlab.base.compiled import compiled


@compiled
def add_rows(
    histogram: np.ndarray,
    binned: np.ndarray,
    starts: np.ndarray,
    derivatives: np.ndarray,
    rows: np.ndarray,
) -> None:
    """For each of the rows, add 1 and its derivatives to its bin of every column."""
    # Unsigned places spare each access the test for a negative one.
    cells, width, one = histogram.reshape(-1), np.uint64(histogram.shape[1]), np.uint64(1)
    firsts = starts.astype(np.uint64) * width
    if width == 3:  # two classes or one target, with the derivatives in registers
        for row in rows:
            gradient, hessian = derivatives[row, 0], derivatives[row, 1]
            for column in range(binned.shape[1]):
                cell = firsts[column] + np.uint64(3) * binned[row, column]
                cells[cell] += 1
                cells[cell + one] += gradient
                cells[cell + one + one] += hessian
        return
    for row in rows:
        for column in range(binned.shape[1]):
            cell = firsts[column] + width * binned[row, column]
            cells[cell] += 1
            for place in range(width - one):
                cells[cell + one + np.uint64(place)] += derivatives[row, place]


@compiled
def partition(rows: np.ndarray, bins: np.ndarray, goes_left: np.ndarray) -> int:
    """Put the rows that go left first, keeping their order, and return how many they are."""
    others, lefts, rights = np.empty_like(rows), np.uint64(0), np.uint64(0)
    for row in rows:  # without a branch, which the processor could not predict
        is_left = np.uint64(goes_left[bins[row]])
        rows[lefts], others[rights] = row, row
        lefts += is_left
        rights += np.uint64(1) - is_left
    for place in range(rights):
        rows[lefts + np.uint64(place)] = others[place]
    return np.int64(lefts)  # type: ignore[return-value]
