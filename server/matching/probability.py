"""The chance that a match is right, from whether a second, independent run made it too."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedlab.core import Tree
from fedlab.workloads.matching.outcome import Outcome

from .assignment import join
from .relay import Ends

LEAST_AGREEMENT = 0.3
"""If the second run repeats a smaller share of the matches, none can be trusted."""


class Calibration(NamedTuple):
    """P(right) = sigmoid(repeated · a + share · s + offset).

    `a` is 1 if the second run made the match too, and `s` is the share of such matches.
    benchmarks/reproduce/match_probability.py fits these numbers.
    """

    repeated: float
    share: float
    offset: float

    def probability(self, repeated: np.ndarray, share: float) -> np.ndarray:
        return expit(self.repeated * repeated + self.share * share + self.offset)


CALIBRATIONS = {
    "secure": Calibration(2.76, 5.18, -4.32),
    "refined": Calibration(2.37, 6.06, -5.06),
}


class Found(NamedTuple):
    """The matches between two graphs. Known pairs have a confidence of 1."""

    rows: np.ndarray
    columns: np.ndarray
    confidence: np.ndarray
    repeated: np.ndarray | None = None
    """Whether the second run made each match too, if there was one."""

    def share(self) -> float:
        assert self.repeated is not None
        guessed = self.repeated[self.confidence < 1]
        return float(guessed.mean()) if len(guessed) else float(len(self.rows) > 0)


def result(found: Mapping[Ends, Found], graphs: int, mode: str) -> Tree:
    """The `outcome` of the server's state, and with repeats each pair of graphs' `agreement`."""
    groups, confidence = join({ends: own[:3] for ends, own in found.items()}, graphs)
    if found[0, 1].repeated is None:
        return {"outcome": Outcome(groups, confidence)._asdict()}
    probability = np.ones(len(groups))
    for (a, b), own in found.items():  # a group is as likely as the least likely of its matches
        assert own.repeated is not None
        chances = CALIBRATIONS[mode].probability(own.repeated, own.share())
        chances[own.confidence == 1] = 1
        _, group, match = np.intersect1d(groups[:, a], own.rows, return_indices=True)
        kept = groups[group, b] == own.columns[match]
        np.minimum.at(probability, group[kept], chances[match[kept]])
    outcome = Outcome(groups, confidence, probability)
    return {"outcome": outcome._asdict(), "agreement": [own.share() for own in found.values()]}
