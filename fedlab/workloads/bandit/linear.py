from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from fedlab.core import Environment, generator


class LinearEnvironment(Environment):
    """Rewards θ_a · x + b_(agent, a) plus Gaussian noise, with x and θ_a on the unit sphere."""

    defaults: ClassVar[dict[str, Any]] = {"bandit": {"loss": "squared"}}
    _unit_contexts: ClassVar[bool] = True

    features: int = Field(10, ge=0, le=100_000)
    """The length of a context."""
    arms: int = Field(10, ge=2, le=100_000)
    """The number of arms."""
    noise: float = Field(0.1, ge=0)
    """The standard deviation of a reward."""
    personal: float = Field(0.0, ge=0)
    """The standard deviation of each agent's own offsets b."""
    instance: int = Field(0, ge=0)
    """Picks θ and b. The experiment's seed picks only contexts, arms and noise."""

    @cached_property
    def theta(self) -> np.ndarray:
        return self._on_sphere(self.arms, generator(self.instance, "theta"))

    def contexts(self, agent: int, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._on_sphere(count, rng)

    def rewards(
        self, agent: int, contexts: np.ndarray, arms: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        means = self.expected_rewards(agent, contexts)[np.arange(len(arms)), arms]
        return means + self.noise * rng.standard_normal(len(arms))

    def expected_rewards(self, agent: int, contexts: np.ndarray) -> np.ndarray:
        offsets = generator(self.instance, "offsets", agent).standard_normal(self.arms)
        return contexts @ self.theta.T + self.personal * offsets

    def _on_sphere(self, count: int, rng: np.random.Generator) -> np.ndarray:
        points = rng.standard_normal((count, self.features))
        return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)
