"""Adam and AdamW on a stack of clients. Both work on each weight alone, so a stack is exact."""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch.optim.adam import adam

from fedlab.core import LocalRun, Tensors, Train
from fedlab.core.local_run import Descent
from fedlab.core.stacked import Gradient

from .batched import BatchedTrainer

_MEAN, _SQUARE = "trainer.mean", "trainer.square"
_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


def is_adam(train: Train) -> bool:
    """Whether `AdamTrainer` knows all of these settings."""
    known = (train.options or {}).keys() <= _DEFAULTS.keys() and not train.keep_optimizer
    return known and train.optimizer in ("adam", "adamw")


class AdamTrainer(BatchedTrainer):
    _copies = 4  # the weights, the gradient and two moments

    def _fuses(self, local: LocalRun, descent: Descent) -> bool:
        return False

    def _start(self, local: LocalRun) -> None:
        local.scratch[_MEAN], local.scratch[_SQUARE] = local.y.zeros_like(), local.y.zeros_like()
        self._taken = 0  # the same for all clients that still train

    def _step(self, gradients: Mapping[str, Gradient], local: LocalRun, descent: Descent) -> None:
        g, train = self._direction(gradients, local, descent), local.train
        options: dict = _DEFAULTS | (train.options or {})
        g = Tensors({name: g[name].expand_as(local.y[name]).contiguous() for name in descent.moved})
        for factor, names in groupby(descent.moved, self._rate_factors.__getitem__):
            own = g.only(names)
            stacks = local.y, own, local.scratch[_MEAN], local.scratch[_SQUARE]
            weights, slopes, means, squares = ([stack[name] for name in own] for stack in stacks)
            adam(
                weights,
                slopes,
                means,
                squares,
                [],
                [*torch.full_like(local.steps[0], self._taken).repeat(len(own))],
                fused=True,
                decoupled_weight_decay=train.optimizer == "adamw",
                amsgrad=False,
                beta1=options["betas"][0],
                beta2=options["betas"][1],
                lr=factor * train.lr,
                weight_decay=train.weight_decay,
                eps=options["eps"],
                maximize=False,
            )
        self._taken += 1
