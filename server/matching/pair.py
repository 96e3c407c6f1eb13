"""All that the server knows of one pair of graphs, and how each stage changes it."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from fedlab.core import Tree
from fedlab.workloads.matching.search import Candidates, Score, search

from .assignment import NO_PAIRS, Matches, assign
from .metric import pseudo_pairs, scatter, whitener

KEPT_SKETCHES, KEPT_COLUMNS = 4, 512
"""The running mean of U Vᵀ is kept as its factors; older ones would weigh 1/16 in all.

More narrow ones are kept, or the audit would credit them with a leak that is only spread out.
"""
FEATURE_WEIGHT = 0.1
FIRST_ANCHOR_SHARE, ANCHOR_GROWTH = 0.1, 1.5
ANCHOR_MARGIN = -0.02
"""A match that clearly loses to another is no anchor: it often joins nodes with no counterpart."""


@dataclass(frozen=True)
class Pair:
    whitener: np.ndarray
    metric: np.ndarray
    found: Candidates
    matches: Matches
    sketches: list[list[np.ndarray]] = field(default_factory=list)
    """The latest (U, V), newest first."""
    refinements: int = 0
    known: np.ndarray = field(default_factory=NO_PAIRS.copy)

    @classmethod
    def begin(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        k: int,
        rng: np.random.Generator,
        known: np.ndarray = NO_PAIRS,
    ) -> "Pair":
        white = whitener(x, y)
        found = search(Score(*_mapped(x, y, white)), k, rng)
        return cls(white, np.eye(len(white)), found, assign(found, known), known=known)

    @classmethod
    def from_tree(cls, tree: Tree) -> "Pair":
        parts = {"found": Candidates(**tree["found"]), "matches": Matches(**tree["matches"])}
        return cls(**tree | parts)

    def to_tree(self) -> Tree:
        return vars(self) | {"found": self.found._asdict(), "matches": self.matches._asdict()}

    def scatter(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, int]:
        """C, and the number of pseudo pairs and known pairs behind it."""
        rows, columns = pseudo_pairs(self.found)
        free = ~np.isin(rows, self.known[:, 0]) & ~np.isin(columns, self.known[:, 1])
        rows, columns = map(np.append, (rows[free], columns[free]), self.known.T)
        return scatter((x[rows] - y[columns]) @ self.whitener), len(rows)

    def with_metric(
        self, metric: np.ndarray, x: np.ndarray, y: np.ndarray, rng: np.random.Generator
    ) -> "Pair":
        return replace(self, metric=metric)._rescored(x, y, rng)

    def with_sketches(
        self, newest: list[np.ndarray], x: np.ndarray, y: np.ndarray, rng: np.random.Generator
    ) -> "Pair":
        kept = max(KEPT_SKETCHES, KEPT_COLUMNS // newest[0].shape[1])
        sketches = [newest, *self.sketches][:kept]
        refined = replace(self, sketches=sketches, refinements=self.refinements + 1)
        return refined._rescored(x, y, rng)

    def anchors(self, least: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Known pairs and the surest matches, more each round; None if there are not `least`."""
        rows, columns, margins, _ = self.matches
        if len(rows) < least:
            return None
        nodes = min(len(self.found.columns), len(self.found.column_rows)) - len(self.known)
        share = FIRST_ANCHOR_SHARE * ANCHOR_GROWTH ** min(self.refinements, 10)
        wanted = min(
            len(self.known) + math.ceil(share * nodes), int((margins > ANCHOR_MARGIN).sum())
        )
        # In order of row, so that an anchor's id says nothing of its margin.
        chosen = np.sort(np.argsort(-margins, kind="stable")[: max(wanted, least)])
        return rows[chosen], columns[chosen]

    def confidence(self) -> np.ndarray:
        """The margin on a scale from 0 to 1, where ½ is a tie. It is not a probability."""
        return expit(self.matches.margins.astype(float) / (0.15 if self.sketches else 0.5))

    def _rescored(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> "Pair":
        # Sw ← ½ Sw + ½ U Vᵀ, unrolled: the oldest sketch takes the weight that is left.
        last = len(self.sketches) - 1
        parts = [(u * 0.5 ** min(age + 1, last), v) for age, (u, v) in enumerate(self.sketches)]
        points = _mapped(x, y, self.whitener @ self.metric)
        score = Score(*points, FEATURE_WEIGHT if parts else 1.0, parts)
        found = search(score, self.found.columns.shape[1], rng, self.found.columns)
        return replace(self, found=found, matches=assign(found, self.known))


def _mapped(x: np.ndarray, y: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = x.mean(0)  # it changes no distance, and saves precision
    return (x - centre) @ matrix, (y - centre) @ matrix
