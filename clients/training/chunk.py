"""A stack of clients with their rows, on which a strategy runs its descents."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedlab.base.tensors import Tensors
from fedlab.core.data.rows import Rows
from fedlab.core.local_run import Descent, LocalRun
from fedlab.core.models.model import Network

from .batched import BatchedTrainer
from .plain import PlainTrainer
from .schedule import Schedule


class Chunk:
    losses: Tensor
    """Each client's mean loss in the last descent."""

    def __init__(
        self,
        trainer: BatchedTrainer | PlainTrainer,
        network: Network,
        start: Tensors,
        stack: Tensors,
        rows: Rows,
        plan: Callable[[int, int], Schedule],
    ) -> None:
        """`plan` takes the number of a descent, and how many times the usual work it is."""
        self._trainer, self._network, self._rows, self._plan = trainer, network, rows, plan
        self._start, self.stack, self._descents = start, stack, 0
        self._first = plan(0, 1)
        self.steps = self._steps_of(self._first)
        self.losses = torch.zeros_like(self.steps)
        self._sent_buffers = stack.only(network.buffers)

    def descend(self, local: LocalRun, descent: Descent) -> None:
        if not descent.moved:
            return
        usual = (self._descents, descent.times) == (0, 1)
        schedule = self._first if usual else self._plan(self._descents, descent.times)
        schedule.rows = schedule.rows.to(self._network.device)
        self._descents += 1
        buffers = self.stack.only(self._network.buffers)
        if descent.y is not local.y:  # a copy of the global model, with statistics of its own
            buffers = self._sent_buffers = self._start.only(buffers).stacked(len(local.clients))
        view = replace(local, y=descent.y, steps=self.steps if usual else self._steps_of(schedule))
        self.losses = self._trainer.run(view, descent, buffers, self._rows, schedule)

    def buffer_changes(self) -> Tensors:
        """In float64, which holds counters exactly. A constant stays exact too, even −∞."""
        changes = Tensors()
        for name in self._network.shared_buffers:
            now, start = self._sent_buffers[name], self._start[name]
            changes[name] = torch.where(now == start, 0.0, now.double() - start.double())
        return changes

    def _steps_of(self, schedule: Schedule) -> Tensor:
        return torch.from_numpy(schedule.steps).to(self._network.device, torch.float32)
