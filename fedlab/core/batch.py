"""Some rows of one client together with its model, as a strategy sees them."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from fedlab.base.tensors import Tensors
from fedlab.data.rows import Rows


class Batch(ABC):
    """Some of one client's rows, and its model. No tensor here has an axis of clients."""

    model: nn.Module
    rows: Rows
    share: float
    """In `LocalRun.batches`, the part of the client's rows that these are."""
    representation: Tensor
    """What the last linear layer took in, in the latest call of `outputs`."""

    @abstractmethod
    def outputs(self, weights: Tensors | None = None) -> Any:
        """The model's outputs. With other `weights`, it runs in evaluation mode."""

    @abstractmethod
    def loss(self, outputs: Any) -> Tensor:
        """The task's loss of these outputs, as a mean over the rows."""

    @abstractmethod
    def gradient(self, weights: Tensors) -> Tensors:
        """The gradient of the task's loss at these weights, in evaluation mode."""
