"""Adam and AdamW on a stack of clients. Both work on each weight alone, so a stack is exact."""

from collections.abc import Mapping
from itertools import groupby

import torch

from fedlab.core import LocalRun, Train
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
    _copies = 2  # it is four, but a step's many small calls cost more than leaving the cache

    def _fuses(self, local: LocalRun, descent: Descent) -> bool:
        return False

    def _start(self, local: LocalRun) -> None:
        local.scratch[_MEAN], local.scratch[_SQUARE] = local.y.zeros_like(), local.y.zeros_like()
        self._taken = torch.zeros_like(local.steps[0])  # the same for all clients that still train

    def _step(self, gradients: Mapping[str, Gradient], local: LocalRun, descent: Descent) -> None:
        g, train = self._direction(gradients, local, descent), local.train
        options: dict = _DEFAULTS | (train.options or {})
        # torch.optim's wrapper around these kernels takes as long as a small model's step.
        update = torch._fused_adamw_ if train.optimizer == "adamw" else torch._fused_adam_
        self._taken += 1
        for factor, group in groupby(descent.moved, self._rate_factors.__getitem__):
            names = [*group]
            update(
                [local.y[name] for name in names],
                [g[name].expand_as(local.y[name]).contiguous() for name in names],
                [local.scratch[_MEAN][name] for name in names],
                [local.scratch[_SQUARE][name] for name in names],
                [],
                [self._taken] * len(names),
                lr=factor * train.lr,
                beta1=options["betas"][0],
                beta2=options["betas"][1],
                weight_decay=train.weight_decay,
                eps=options["eps"],
                amsgrad=False,
                maximize=False,
            )
