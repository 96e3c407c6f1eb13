"""What the defender sees and does. The first axis of every tensor is for parallel episodes."""

import numpy as np
import torch
from torch import Tensor

from ...vectors import clipped, directions

ACTIONS = ("filter", "clip", "trim", "noise", "neuron_clip", "prune")
"""Each lies in [0, 1], and 0 does nothing. `defend` takes the first four, `repaired` the others."""
REPAIRS = slice(4, None)
FEATURES = 5
_MOST_NOISE = 0.5  # its length, in median lengths of an update


def observe(updates: Tensor, last_layer: Tensor) -> Tensor:
    """A constant, three statistics of the updates, and the size of the model's last layer."""
    norms, cosines = updates.norm(dim=2), _cosines(updates)
    features = (
        torch.ones_like(norms[:, 0]),
        (1 - 2 * norms.median(1).values / norms.amax(1)).clamp(min=0),  # an outsize update
        cosines.amax((1, 2)).clamp(min=0) ** 8,  # two that are nearly the same
        (-cosines.amin((1, 2))).clamp(min=0),  # two that oppose each other
        last_layer.square().mean(1).sqrt().tanh(),
    )
    return torch.stack(features, 1).nan_to_num().float()


def defend(updates: Tensor, actions: Tensor, rng: np.random.Generator) -> Tensor:
    """One update from many, by the actions (a, b, c, d) in their order.

    filter  drop those whose cosine with another exceeds 1 − a, as FoolsGold would
    clip    to (1 − b) / b times the median length
    trim    the share c / 2 at each end of each coordinate, but never the last value
    noise   add Gaussian noise of about d / 2 times the median length
    """
    a, b, c, d = actions.to(updates).T[:4, :, None]
    kept = _cosines(updates).amax(2) <= 1 - a
    kept |= ~kept.any(1, keepdim=True)
    length = updates.norm(dim=2).median(1, keepdim=True).values
    updates = clipped(updates, torch.where(b > 0, length * (1 - b) / b, torch.inf)[..., None])
    last = torch.finfo(updates.dtype).max  # the dropped ones sort to the end
    ordered = np.sort(updates.masked_fill_(~kept[..., None], last).numpy(), axis=1)
    count, rank = kept.sum(1, keepdim=True), torch.arange(updates.shape[1])
    cut = torch.minimum((c / 2 * count).long(), (count - 1) // 2)
    shares = ((rank >= cut) & (rank < count - cut)).to(updates) / (count - 2 * cut)
    mean = (shares[:, None] @ torch.from_numpy(ordered))[:, 0]
    noise = torch.from_numpy(rng.standard_normal(mean.shape[1], np.float32))
    return mean + d * _MOST_NOISE * length * noise / len(noise) ** 0.5


def _cosines(updates: Tensor) -> Tensor:
    """Between different clients; 0 on the diagonal."""
    units = directions(updates)
    return (units @ units.mT).clamp(-1, 1) * (1 - torch.eye(updates.shape[1]))
