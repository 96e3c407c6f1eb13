"""`randomness.normal`, added in place by a compiled loop: several times faster than PyTorch's."""

import numpy as np

from .compiled import compiled


@compiled
def add_normal(
    rows: np.ndarray, streams: np.ndarray, scales: np.ndarray, quantiles: np.ndarray
) -> None:
    words = np.empty(-(-rows.shape[1] // 4), np.uint64)
    levels = words.view(np.uint16)
    for party in range(len(rows)):
        counter, row, scale = streams[party], rows[party], scales[party]
        for place in range(len(words)):
            counter += np.uint64(0x9E3779B97F4A7C15)
            z = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            words[place] = z ^ (z >> np.uint64(31))
        for place in range(len(row)):
            row[place] += scale * quantiles[levels[place]]
