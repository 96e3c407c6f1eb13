"""What the players want to lower. All of it is measured on the server's rows."""

import math

import torch
from torch import Tensor

from fedlab.core import Scene, Tensors

from ..server_rows import outputs_of, task_of

CLEAN_SHARE = 0.5
"""The weight of the clean loss beside a backdoor's: λ and λ′."""
_WORST_LOSS = 1e4


def clean_loss(weights: Tensors, inputs: Tensor, targets: Tensor, scene: Scene) -> Tensor:
    """F."""
    return _finite(task_of(scene).loss(outputs_of(weights, inputs, scene), targets).mean())


def triggered_losses(weights: Tensors, patched: Tensor, scene: Scene) -> Tensor:
    """F_triggered(c) for each class c: the loss if all these rows were labelled c."""
    return _finite(-outputs_of(weights, patched, scene).log_softmax(1).mean(0))


def defender_loss(clean: Tensor, triggered: Tensor) -> Tensor:
    """λ′ F − (1 − λ′) min_c F_triggered(c), as the defender does not know the target."""
    # Past the loss of a blind guess, more would only reward a ruined model.
    least = triggered.amin(-1).clamp(max=math.log(triggered.shape[-1]))
    return CLEAN_SHARE * clean - (1 - CLEAN_SHARE) * least


def attacker_loss(clean: Tensor, triggered: Tensor, share: float) -> Tensor:
    """ρ F′ − (1 − ρ) F, where the share ρ of attackers want F′ = λ F + (1 − λ) F_triggered low."""
    return share * torch.lerp(triggered, clean, CLEAN_SHARE) - (1 - share) * clean


def _finite(loss: Tensor) -> Tensor:
    return loss.nan_to_num(_WORST_LOSS).clamp(max=_WORST_LOSS)
