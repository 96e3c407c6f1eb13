"""The check that two contenders did the same work."""

import torch
from work import Weights, Work

TOLERANCE = 0.02
"""Rounding flips a few ReLUs, whose effect grows with the steps. Other work is further off."""


def distance(work: Work, ours: Weights, theirs: Weights) -> float:
    """How far apart two trained models are, as a share of how far the second has moved.

    The weights themselves would agree even if neither had trained. `work` has the initial ones.
    """
    start, buffers = work.weights(), dict(work.network.named_buffers())
    statistics = [name for own, name in work.names.items() if own in buffers]
    parameters = [name for own, name in work.names.items() if own not in buffers]
    # BatchNorm's statistics move far more than the parameters, and would hide a fault in them.
    shares = [
        _apart(ours, theirs, names) / _apart(start, theirs, names)
        for names in (parameters, statistics)
        if names
    ]
    return float(torch.stack(shares).max())


def agrees(distance: float) -> bool:
    return distance <= TOLERANCE  # false for NaN too


def _apart(first: Weights, second: Weights, names: list[str]) -> torch.Tensor:
    return torch.stack([(first[name] - second[name]).norm() for name in names]).norm()
