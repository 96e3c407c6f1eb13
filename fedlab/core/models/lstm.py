"""The character LSTM of the federated Shakespeare benchmarks, and its task."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from fedlab.base.errors import InputError

from ..tasks import Task
from .dense import Width
from .model import Model


class CharacterLSTM(Model):
    """An embedding, stacked LSTMs and a linear layer, which predict each next character."""

    batchable = False

    embedding: Width = 8
    """The numbers that stand for a character."""
    width: Width = 256
    """The units of each layer."""
    layers: int = Field(2, ge=1, le=64)
    """How many LSTMs are stacked."""

    def build(self, shape: Sequence[int], outputs: int) -> nn.Module:
        return Recurrent(outputs, self.embedding, self.width, self.layers)


class Recurrent(nn.Module):
    def __init__(self, symbols: int, embedding: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, embedding)
        self.lstm = nn.LSTM(embedding, width, layers, batch_first=True)
        self.head = nn.Linear(width, symbols)

    def forward(self, symbols: Tensor) -> Tensor:
        if symbols.is_floating_point():
            raise InputError("model.name: lstm needs text, such as data.name=shakespeare.")
        return self.head(self.lstm(self.embedding(symbols.long()))[0])


class NextCharacter(Task):
    """Cross-entropy, averaged over a sequence. Shorter targets concern its last positions."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores = outputs[:, -targets.shape[1] :].flatten(0, 1)
        losses = F.cross_entropy(scores, targets.flatten().long(), reduction="none")
        return losses.view_as(targets).mean(1)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {
            "accuracy": (outputs[:, -targets.shape[1] :].argmax(-1) == targets).float().mean(1),
            "bits_per_character": self.loss(outputs, targets) / math.log(2),
        }
