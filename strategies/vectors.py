"""The model's change in an upload, as one vector."""

import torch
from torch import Tensor

from fedlab.core import Tensors

DELTA = "delta/"


def delta_of(values: Tensors) -> Tensors:
    return values.only(name for name in values if name.startswith(DELTA))


def as_matrix(stack: Tensors) -> Tensor:
    """A row for each client."""
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in stack.values()], 1)


def as_vector(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors.values()])


def as_tensors(vector: Tensor, like: Tensors) -> Tensors:
    parts = zip(like.items(), vector.split([t.numel() for t in like.values()]), strict=True)
    return Tensors({name: part.view(t.shape).to(t.dtype) for (name, t), part in parts})


def directions(vectors: Tensor) -> Tensor:
    """Scaled to length 1. Zeros stay zeros."""
    return torch.nn.functional.normalize(vectors, dim=-1, eps=1e-30)


def clipped(vectors: Tensor, bound: Tensor | float) -> Tensor:
    norms = vectors.norm(dim=-1, keepdim=True)
    return vectors * torch.where(norms > bound, bound / norms, 1.0)
