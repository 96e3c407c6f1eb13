import math

import torch
from pydantic import Field
from torch import Tensor

from fedlab.core import Classification


class GLVQ(Classification):
    """The loss of GMLVQ and LGMLVQ: sigmoid((d⁺ − d⁻) / (d⁺ + d⁻)), from outputs that are −log d.

    d⁺ is the distance to the nearest prototype of the right class, and d⁻ to that of a wrong one.
    """

    steepness: float = Field(1.0, gt=0)
    """A factor inside the sigmoid. The larger, the closer the loss is to counting errors."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_right = targets[:, None] == torch.arange(outputs.shape[1], device=outputs.device)
        right = outputs.gather(1, targets[:, None])[:, 0]
        wrong = outputs.masked_fill(is_right, -math.inf).amax(1)
        losses = (self.steepness * ((wrong - right) / 2).tanh()).sigmoid()
        if self.class_weights is None:
            return losses
        return losses * self._weights_beside(outputs)[targets]
