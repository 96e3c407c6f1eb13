"""What agents act in."""

from typing import Any, ClassVar

import numpy as np

from fedlab.plugins.settings import Plugin


class Environment(Plugin):
    """The [environment] table: a source of contexts, and of the reward for a played arm.

    Draw only from the generators that are passed in, and keep no state: then runs repeat, resume
    and spread over workers.
    """

    kind: ClassVar[str] = "environment"
    defaults: ClassVar[dict[str, Any]] = {}
    """Settings that suit this environment, as tables of the experiment."""

    _unit_contexts: ClassVar[bool] = False
    """Whether contexts are known to have length 1. Others get the rates of scaled contexts."""

    name: str = "linear"
    features: int
    """The length of a context."""
    arms: int
    """The number of arms."""

    def contexts(self, agent: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """This agent's next contexts, of shape (count, features)."""
        raise NotImplementedError

    def rewards(
        self, agent: int, contexts: np.ndarray, arms: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """The reward of the one arm that was played in each context."""
        raise NotImplementedError

    def expected_rewards(self, agent: int, contexts: np.ndarray) -> np.ndarray | None:
        """The true means, of shape (count, arms), if known. They serve only to report regret."""
        return None
