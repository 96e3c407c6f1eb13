"""A linear Gaussian policy, and its gradient by REINFORCE."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

SPREAD = 0.15
DISCOUNT = 0.8
STAKE = 0.03
"""Differences in loss well below this move a policy less."""


@dataclass
class Player:
    """action = clamp(θ · features + σ ε, 0, 1). It records what its gradient needs."""

    theta: Tensor
    """By (action, feature), or with a first axis of episodes."""
    explores: bool = True
    scores: list[Tensor] = field(default_factory=list)
    """For each round, ∇ log π of what it did, by (episode, action, feature)."""

    def mean(self, features: Tensor) -> Tensor:
        return (self.theta @ features[..., None])[..., 0]

    def act(self, features: Tensor, rng: np.random.Generator) -> Tensor:
        mean = self.mean(features)
        noise = torch.from_numpy(rng.standard_normal(mean.shape, np.float32)) * self.explores
        self.scores.append(noise[..., None] * features[:, None] / SPREAD)
        return (mean + SPREAD * noise).clamp(0, 1)

    def gradient(self, losses: Tensor) -> Tensor:
        """∇J for the reward −loss. `losses` is by (round, episode), from before the first round.

        The loss before a round is its baseline, which leaves the discounted falls in the loss.
        They are standardized across episodes, or across rounds if there is only one. Without
        `STAKE`, a trifle gained under one attacker would offset a disaster under another.
        """
        returns = losses[:-1] - losses[1:]
        for round in reversed(range(len(returns) - 1)):
            returns[round] += DISCOUNT * returns[round + 1]
        axis = int(returns.shape[1] > 1)
        returns = returns - returns.mean(axis, keepdim=True)
        advantages = returns / (returns.square().mean(axis, keepdim=True).sqrt() + STAKE)
        return (advantages[..., None, None] * torch.stack(self.scores)).mean((0, 1))
