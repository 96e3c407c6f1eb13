"""Rows in their bins, with the margins that the trees so far give them."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch

from fedlab.core import Pool, SiteRule, Tree
from fedlab.workloads.trees.bins import Bins
from fedlab.workloads.trees.forest import Forest
from fedlab.workloads.trees.objective import Objective


class Margins:
    """Of some clients' training, validation or test rows, one client after the other.

    A message holds only the newest tree. So each client keeps its margins as its state, where a
    process that has restarted finds them.
    """

    def __init__(self, pool: Pool, bins: Bins, objective: Objective) -> None:
        self.numbers, self.sizes, self._objective = pool.row_numbers(), pool.sizes, objective
        self.rows = pool.rows.take(torch.from_numpy(self.numbers))
        self.binned = bins.assign(self.rows.inputs.numpy())
        targets = self.rows.targets.numpy()
        self.targets = targets.astype(np.float32).reshape(len(targets), *targets.shape[1:] or (1,))
        ends = np.cumsum(self.sizes).tolist()
        self._spans = [*map(slice, [0, *ends], ends)]
        self._checksums = [zlib.crc32(self.binned[own].tobytes()) for own in self._spans]
        self._trees, self.margins = 0, objective.first_margins(len(self.binned))

    def advance(self, first: int, newest: Forest, states: Iterator[Tree]) -> None:
        """To the margins after `first` trees and then these. `states` has each client's."""
        if not first:
            self._trees, self.margins = 0, self._objective.first_margins(len(self.binned))
        elif not first <= self._trees <= first + len(newest):
            self._restore([*states])
        if not first <= self._trees <= first + len(newest):
            raise SiteRule("it has missed some of the trees.")
        if self._trees < first + len(newest):
            self.margins = self.margins.copy()  # states share the earlier ones
            newest[self._trees - first :].add_to(self.margins, self.binned)
            self._trees = first + len(newest)

    def states(self) -> list[Tree]:
        return [
            {"trees": self._trees, "checksum": checksum, "margins": self.margins[own]}
            for own, checksum in zip(self._spans, self._checksums, strict=True)
        ]

    def _restore(self, states: list[Tree]) -> None:
        if [state["checksum"] for state in states] != self._checksums:
            raise SiteRule("its rows, or their order, have changed since the run began.")
        (self._trees,) = {state["trees"] for state in states}
        self.margins = np.concatenate([state["margins"] for state in states])
