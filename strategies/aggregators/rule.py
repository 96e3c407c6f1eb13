"""What the aggregators share."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedlab.core import Aggregator, Property, Tensors, Turn, Uploads

from ..vectors import as_matrix, as_tensors, delta_of


@dataclass
class Cohort:
    """The round's updates."""

    updates: Tensor
    """A row for each client. In float64, where no finite update's square overflows."""
    weights: Tensor
    uploads: Uploads


class RobustAggregator(Aggregator):
    """A rule for the model's change. The rest of an upload, such as buffers, gets its median."""

    def needs(self) -> dict[str, str]:
        return super().needs() | {
            Property.DELTA: f"{self.name} works on the model's change",
            Property.ROBUST_MEAN: f"{self.name} takes the place of the mean",
        }

    def rule(self, cohort: Cohort, turn: Turn) -> Tensor:
        """One update for all."""
        raise NotImplementedError

    def aggregate(self, uploads: Uploads, turn: Turn) -> Tensors:
        like, values = delta_of(turn.scene.like), uploads.values
        cohort = Cohort(as_matrix(values.only(like)).double(), uploads.weights, uploads)
        rest = {
            # Privacy's votes are noisy by design, and only their mean says anything.
            name: stack.mean(0) if name.startswith("privacy/") else median(stack)
            for name, stack in values.items()
            if name not in like
        }
        return Tensors(as_tensors(self.rule(cohort, turn), like) | rest)


class Filter(RobustAggregator):
    """A rule that first decides whom to leave out. `rejected` counts them."""

    def admits(self, cohort: Cohort, turn: Turn) -> Tensor:
        """A mask of clients."""
        raise NotImplementedError

    def merge(self, cohort: Cohort, admitted: Tensor, turn: Turn) -> Tensor:
        return weighted_mean(cohort.updates[admitted], cohort.weights[admitted])

    def rule(self, cohort: Cohort, turn: Turn) -> Tensor:
        admitted = self.admits(cohort, turn)
        turn.metrics["rejected"] = int((~admitted).sum())
        return self.merge(cohort, admitted, turn)


def weighted_mean(updates: Tensor, weights: Tensor) -> Tensor:
    """Zeros if nobody has weight."""
    total = weights.sum()
    return (weights / total if total > 0 else weights) @ updates


def trimmed_mean(stack: Tensor, cut: int) -> Tensor:
    ordered = torch.from_numpy(np.sort(stack.numpy(), axis=0))  # several times PyTorch's speed
    return ordered[cut : len(stack) - cut].mean(0)


def median(stack: Tensor) -> Tensor:
    """Of an even number, the mean of the middle two."""
    return trimmed_mean(stack, (len(stack) - 1) // 2)


def secret_generator(turn: Turn) -> np.random.Generator:
    """Real clients know the seed, and could allow for noise that followed from it."""
    return turn.generator("aggregator") if turn.simulated else np.random.default_rng()


def with_noise(update: Tensor, deviation: float, turn: Turn) -> Tensor:
    if not deviation:
        return update
    return update + torch.from_numpy(secret_generator(turn).normal(0, deviation, len(update)))
