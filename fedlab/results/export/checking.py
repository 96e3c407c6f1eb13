"""Every export is loaded back, and must give the run's outputs on made-up rows."""

import torch
from torch import Tensor

from fedlab.core import Schema

TOLERANCE = 1e-3
"""Relative to the largest output. Merging an adapter rounds the weights differently."""


def agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    largest = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1)
    return torch.allclose(found.double(), expected.double(), 0, TOLERANCE * largest, equal_nan=True)


def standardized(targets: Tensor, schema: Schema) -> Tensor:
    """The inverse of `Schema.decode_targets`, as a large mean would hide a difference."""
    if not schema.target_scale:
        return targets
    values = targets.double()
    return (values - values.new_tensor(schema.target_mean)) / values.new_tensor(schema.target_scale)
