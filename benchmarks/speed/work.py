"""The work that fedlab's rivals repeat, and what each contender reports. It needs no fedlab."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Weights = dict[str, Tensor]


class Stored:
    """It passes between the benchmark's own processes as a file."""

    def save(self, path: str | Path) -> None:
        torch.save(self, path)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return torch.load(path, weights_only=False)


@dataclass
class Update:
    """One client's part in one round."""

    rows: slice
    """Its batches, one after the other, among the work's rows."""
    weight: int
    seed: int
    """For its dropout masks."""


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.ndim > 1:  # a class for each position
        outputs, targets = outputs.flatten(0, 1), targets.flatten()
    return F.cross_entropy(outputs, targets)


@dataclass
class Work(Stored):
    """FedAvg with the cohorts, batches and initial weights of one run of fedlab."""

    network: nn.Module
    names: dict[str, str]
    """fedlab's name for each tensor of the network that training changes."""
    inputs: Tensor
    targets: Tensor
    rounds: list[list[Update]]
    clients: int
    batch_size: int
    lr: float
    optimizer: type[torch.optim.Optimizer]
    device: str
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    clip: float | None = None
    noise_multiplier: float | None = None

    def move_to_device(self) -> None:
        self.network.to(self.device)
        self.inputs, self.targets = self.inputs.to(self.device), self.targets.to(self.device)

    def new_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer([p for p in self.network.parameters() if p.requires_grad], self.lr)

    def seed_dropout(self, update: Update) -> None:
        torch.default_generator.manual_seed(update.seed)
        if self.device == "cuda":
            torch.cuda.manual_seed(update.seed)

    def batches(self, update: Update) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, targets = self.inputs[update.rows], self.targets[update.rows]
        return zip(inputs.split(self.batch_size), targets.split(self.batch_size), strict=True)

    def weights(self) -> Weights:
        """A copy of what training changes, under fedlab's names."""
        state = self.network.state_dict()
        return {theirs: state[own].to("cpu", copy=True) for own, theirs in self.names.items()}


@dataclass
class Outcome(Stored):
    speeds: list[float]
    """Client updates per second in each timed round, or one figure for the whole run."""
    weights: Weights
    peak_mb: float | None = None

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    def ratio_to(self, other: Self) -> float:
        """Rounds that were taken in turn met the same load, so they are compared in pairs."""
        if len(self.speeds) != len(other.speeds):
            return self.speed / other.speed
        return statistics.median(a / b for a, b in zip(self.speeds, other.speeds, strict=True))
