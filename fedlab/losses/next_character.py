import math

import torch.nn.functional as F
from torch import Tensor

from fedlab.core import Task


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
