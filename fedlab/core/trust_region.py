"""The interface of a trust region, which minimizes a loss that only the server can evaluate."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedlab.base.codec import Tree
from fedlab.plugins.settings import Plugin

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From a point to the value and the gradient. The value is infinite outside the domain."""


class TrustRegion(Plugin):
    """Both halves. One step is one exchange: `report`, then `propose`, then `judge`.

    A search is a dict with the current `point`, and `done` once more steps would not help.
    Losses, weights and proposals come in the order of the clients.
    """

    kind: ClassVar[str] = "trust_region"

    name: str = "separate"
    steps: int = Field(30, ge=0, le=100_000)
    """The most steps, each of which costs one exchange."""

    def begin(self, point: np.ndarray, losses: Sequence[Loss], weights: Sequence[float]) -> Tree:
        """Server: the search before its first step."""
        raise NotImplementedError

    def report(self, search: Tree, client: int) -> Tree:
        """Server: what one client is told."""
        raise NotImplementedError

    def propose(self, report: Tree, memory: Tree) -> tuple[Tree, Tree]:
        """Client: its proposal, and what it remembers. At first its memory is None."""
        raise NotImplementedError

    def judge(
        self,
        search: Tree,
        proposals: Sequence[Tree],
        losses: Sequence[Loss],
        weights: Sequence[float],
    ) -> Tree:
        """Server: the search after these proposals."""
        raise NotImplementedError
