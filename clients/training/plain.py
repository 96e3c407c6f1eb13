"""The plain trainer: one client at a time, with autograd and any PyTorch optimizer."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedlab.core import InputError, LearningExperiment, LocalRun, Task, Tensors, Train, seeded_torch
from fedlab.core.local_run import OFFSET, Descent
from fedlab.core.model import Network

from .device import on_host, precision
from .objective import Objective
from .schedule import Schedule
from .trainer import Chunk, Trainer


class PlainTrainer(Trainer):
    def __init__(self, experiment: LearningExperiment, network: Network, task: Task) -> None:
        super().__init__(experiment, network)
        self._loss = Objective(network, task, experiment.strategy)
        try:  # The first one also takes a second to import; that is set-up, not a round.
            self._optimizer(experiment.train, ())
        except ValueError as error:
            raise InputError(f"train.optimizer does not fit this model: {error}") from error

    def run(
        self, chunk: Chunk, local: LocalRun, descent: Descent, buffers: Tensors, schedule: Schedule
    ) -> Tensor:
        rows = chunk.pool.rows.on(self._network.device)
        network, frozen = self._network, local.y.keys() - descent.moved
        stack, live = local.y | buffers, network.live()
        network.load({name: tensor[0] for name, tensor in stack.items()})
        network.module.train()
        parameters, optimizer = live.only(network.trained), self._optimizer(local.train, frozen)
        if chunk.optimizer_state:
            stored = deepcopy(chunk.optimizer_state)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": stored})
        view = replace(local, y=live.only(local.y).map(lambda tensor: tensor.detach()[None]))
        directed = descent.correction or descent.averaged or OFFSET in local.scratch
        losses: dict[int, Tensor] = {}

        def gradient_at(step: int, count: int) -> Tensor:
            with torch.enable_grad(), precision(local.train, network.device):
                loss = self._loss(schedule.batch(rows, step, 1, count), view, chunk.penalty)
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
        if local.train.keep_optimizer:
            chunk.optimizer_state = on_host(optimizer.state_dict()["state"])
        for name, tensor in stack.items():
            tensor[0] = live[name].detach()
        return torch.stack([*losses.values()]).float().mean()[None]

    def _optimizer(self, train: Train, frozen: Collection[str]) -> torch.optim.Optimizer:
        by_rate: dict[float, list[Tensor]] = {}
        for name, tensor in self._network.live().only(self._network.trained).items():
            if name not in frozen:
                by_rate.setdefault(self._rate_factors[name] * train.lr, []).append(tensor)
        groups = [{"params": tensors, "lr": rate} for rate, tensors in by_rate.items()]
        return train.build_optimizer(groups)
