"""What the server finds, in row numbers. Only the parties can turn those into names."""

from typing import NamedTuple

import numpy as np

from .search import Candidates


class Outcome(NamedTuple):
    groups: np.ndarray
    """For each match, its row in each graph, or -1. The surest come first."""
    confidence: np.ndarray
    probability: np.ndarray | None = None
    """Only with `matching.repeats`."""

    def at_least(self, confidence: float) -> "Outcome":
        kept = self.confidence >= confidence
        probability = None if self.probability is None else self.probability[kept]
        return Outcome(self.groups[kept], self.confidence[kept], probability)

    def measures(self) -> dict[str, np.ndarray]:
        """The last columns of matches.csv."""
        both = {"confidence": self.confidence, "probability": self.probability}
        return {title: values for title, values in both.items() if values is not None}


def listed_candidates(found: Candidates, k: int) -> tuple[np.ndarray, ...]:
    """Each row's best k candidates, as flat lists of row, rank, column and score."""
    rows, places = np.nonzero(found.columns[:, :k] >= 0)
    return rows, places + 1, found.columns[rows, places], found.scores[rows, places]
