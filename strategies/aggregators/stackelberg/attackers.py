"""The simulated attackers. Updates are by (episode, client, weight)."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from ...vectors import directions

Attacker = Literal[
    "none",
    "boost",
    "sign-flip",
    "ipm",
    "lmp",
    "backdoor",
    "distributed-backdoor",
    "projected-backdoor",
    "learned",
    "learned-backdoor",
    "learned-mixed",
]
ATTACK_ACTIONS = 6
"""Of a learned attacker: three against the model, and three for a backdoor."""

_POISONED, _BOOST = 0.5, 2.0  # of the fixed backdoors


class Poisoning(Protocol):
    def __call__(self, share: Tensor, split: bool = False, radius: Tensor | None = None) -> Tensor:
        """The updates of clients for which triggered rows make up this share of the loss.

        With `split` each has only a piece of the trigger. With a `radius`, each step is projected.
        """


def learns(kind: Attacker) -> bool:
    return kind.startswith("learned")


def backdoor_share(kind: Attacker) -> float:
    """ρ: the share of the faulty clients that plant a backdoor."""
    return 0.5 if kind == "learned-mixed" else float(kind.endswith("backdoor"))


@dataclass
class Attack:
    """One round's attack, by clients that see the honest updates."""

    kind: Attacker
    honest: Tensor
    actions: Tensor
    """By (episode, action). Only a learned attacker reads them."""
    rng: np.random.Generator

    def untargeted(self, own: Tensor) -> Tensor:
        """What clients send in place of their `own` updates, to ruin the model."""
        if factor := {"none": 1, "boost": 10, "sign-flip": -4}.get(self.kind):
            return factor * own
        mean, deviation = self._moments()
        if self.kind == "ipm":
            return -5 * mean
        if self.kind == "lmp":  # Fang et al. 2020: each coordinate just beyond the honest ones
            return mean - torch.linspace(3, 4, own.shape[1])[:, None] * deviation * mean.sign()
        # Against the honest mean, against its signs, and with noise so as not to look alike.
        reverse, shift, disguise = self.actions.T[:3, :, None, None]
        disguised = disguise * self._noise(own) - shift * mean.sign()
        return -10 * reverse * mean + 4 * deviation * disguised

    def backdoor(self, poison: Poisoning) -> Tensor:
        length = self.honest.norm(dim=2).median(1).values[:, None, None]
        half = torch.full((len(length),), _POISONED)
        if self.kind == "projected-backdoor":
            return poison(half, radius=length)
        if not learns(self.kind):
            return _BOOST * poison(half, split=self.kind == "distributed-backdoor")
        # How much to poison, how long an update to send, and how much noise to hide it in.
        own, (stretch, disguise) = poison(self.actions[:, 3]), self.actions.T[4:, :, None, None]
        noise = self._moments()[1] * self._noise(own)
        return 4 * (stretch * length * directions(own) + disguise * noise)

    def _moments(self) -> tuple[Tensor, Tensor]:
        mean = self.honest.mean(1, keepdim=True)
        return mean, (self.honest - mean).square().mean(1, keepdim=True).sqrt()

    def _noise(self, like: Tensor) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(like.shape[1:], np.float32))
