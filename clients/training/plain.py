"""The plain trainer: one client at a time, with autograd and any PyTorch optimizer."""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.base.randomness import seeded_torch
from fedlab.base.tensors import Tensors
from fedlab.core.data.rows import Rows
from fedlab.core.learning import LearningExperiment
from fedlab.core.local_run import OFFSET, Descent, LocalRun
from fedlab.core.models.model import Network
from fedlab.core.tasks import Task
from fedlab.core.train import Train

from .device import precision
from .representation import Representation
from .schedule import Schedule, rate_factors

BatchLoss = Callable[[Any, Rows], Tensor]


class PlainTrainer:
    memory: Tree = None
    """The optimizer's state: set it before `run` to go on from there, and read it after."""
    penalty: BatchLoss | None = None
    """What the next `run` adds to each batch's loss."""

    def __init__(self, experiment: LearningExperiment, network: Network, task: Task) -> None:
        self._experiment, self._network, self._task = experiment, network, task
        self._norms = [part for part in network.module.modules() if isinstance(part, _BatchNorm)]
        self._dropouts = {
            part: part.p for part in network.module.modules() if isinstance(part, _DropoutNd)
        }
        self._rate_factors = rate_factors(experiment, network)
        penalized = experiment.strategy.has("extra_loss")
        self._representation = Representation(network) if penalized else None
        try:  # The first one also takes a second to import; that is set-up, not a round.
            self._optimizer(experiment.train, ())
        except ValueError as error:
            raise InputError(f"train.optimizer does not fit this model: {error}") from error

    def chunk_size(self, batch_rows: int) -> int:
        return 1

    def set_dropout(self, rate: float | None) -> bool:
        """For all of the model's dropout layers, if it has any. None gives each its own again."""
        for layer, own in self._dropouts.items():
            layer.p = own if rate is None else rate
        return bool(self._dropouts)

    def run(
        self, local: LocalRun, descent: Descent, buffers: Tensors, rows: Rows, schedule: Schedule
    ) -> Tensor:
        """Train a stack of one client in place, and return its mean loss."""
        network, frozen = self._network, local.y.keys() - descent.moved
        stack, live = local.y | buffers, network.live()
        network.load({name: tensor[0] for name, tensor in stack.items()})
        network.module.train()
        parameters, optimizer = live.only(network.trained), self._optimizer(local.train, frozen)
        if local.train.keep_optimizer and self.memory:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": deepcopy(self.memory)})
        view = replace(local, y=live.only(local.y).map(lambda tensor: tensor.detach()[None]))
        directed = descent.correction or descent.averaged or OFFSET in local.scratch
        losses: dict[int, Tensor] = {}

        def gradient_at(step: int, count: int) -> Tensor:
            with torch.enable_grad(), precision(local.train, network.device):
                loss = self._loss(schedule.batch(rows, step, 1, count), view)
            found = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
            g = Tensors(zip(parameters, found, strict=True))
            if directed:
                # A copy: autograd may hand out one tensor twice, and a strategy may overwrite it.
                g |= descent.direction(g.only(local.y).stacked(1), view).map(lambda t: t[0])
            for name, gradient in g.items():
                parameters[name].grad = gradient
            losses.setdefault(step, loss.detach())
            return loss

        with seeded_torch(self._experiment.seed, "train", local.clients[0], schedule.round):
            for step, count in enumerate(schedule.counts[:, 0].tolist()):
                optimizer.step(partial(gradient_at, step, count))  # type: ignore[arg-type]
        self.memory = optimizer.state_dict()["state"] if local.train.keep_optimizer else None
        for name, tensor in stack.items():
            tensor[0] = live[name].detach()
        return torch.stack([*losses.values()]).float().mean()[None]

    def _loss(self, batch: Rows, local: LocalRun) -> Tensor:
        # One row has no variance, so BatchNorm uses its running statistics for that step.
        resting = [norm for norm in self._norms if norm.training] if len(batch) == 1 else []
        for norm in resting:
            norm.eval()
        outputs = self._network(batch.inputs)
        for norm in resting:
            norm.train()
        loss = self._task.loss(batch.pick(outputs), batch.targets).mean()
        if representation := self._representation:
            under = partial(representation.under, inputs=batch.inputs)
            loss = loss + self._experiment.strategy.extra_loss(representation.last, under, local)
        return loss + self.penalty(outputs, batch) if self.penalty else loss

    def _optimizer(self, train: Train, frozen: Collection[str]) -> torch.optim.Optimizer:
        by_rate: dict[float, list[Tensor]] = {}
        for name, tensor in self._network.live().only(self._network.trained).items():
            if name not in frozen:
                by_rate.setdefault(self._rate_factors[name] * train.lr, []).append(tensor)
        groups = [{"params": tensors, "lr": rate} for rate, tensors in by_rate.items()]
        return train.build_optimizer(groups)
