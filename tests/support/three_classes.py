"""A small classification problem, and the parts of plain PyTorch loops that train on it."""

import torch
from kit import federation
from torch import nn

from fedlab.core import Model, seeded_torch

_INPUTS = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
_LABELS = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 1, 0])
CLIENTS = [*zip(_INPUTS.split([4, 8]), _LABELS.split([4, 8]), strict=True)]
"""Inputs and labels. The first client lacks a class."""
TRAIN = {"lr": 0.5, "steps": 3, "batch_size": 0}


class Layers(Model):
    norm: bool = False

    def build(self, shape, outputs):
        middle = nn.BatchNorm1d(4) if self.norm else nn.Identity()
        return nn.Sequential(nn.Linear(2, 4), middle, nn.Tanh(), nn.Linear(4, 3))


CLASSES = federation(
    *(torch.cat([x, y[:, None]], 1).tolist() for x, y in CLIENTS), model=Layers
) | {"rounds": 2, "train": TRAIN}
CLASSES["data"]["task"] = "classification"


def new_model(norm=False):
    with seeded_torch(0, "model"):
        return Layers(norm=norm).build((2,), 3)


def sgd_step(model, loss):
    """Of a model, or of one of its layers."""
    gradients = torch.autograd.grad(loss, [*model.parameters()])
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.data -= TRAIN["lr"] * gradient


def mean_of(models):
    first, second = (model.state_dict() for model in models)
    return {name: (4 * first[name] + 8 * second[name]) / 12 for name in first}


def assert_weights(found, model):
    """`found` may hold only some of the model's tensors."""
    expected = {name: model.state_dict()[name] for name in found}
    assert expected
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=1e-5)
