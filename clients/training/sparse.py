"""The sparse trainer: each client trains the head, and the channels that it once chose."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedlab.adapters.tinytrain import channels, costs
from fedlab.adapters.tinytrain.adapter import TinyTrain
from fedlab.adapters.tinytrain.channels import Choice, Part
from fedlab.adapters.tinytrain.fisher import importances
from fedlab.base.randomness import seeded_globals
from fedlab.core import (
    InputError,
    LearningExperiment,
    LocalRun,
    Node,
    Rows,
    Task,
    Tensors,
    Tree,
    generator,
)
from fedlab.core.local_run import Descent
from fedlab.core.network import Network

from .device import precision
from .plain import PlainTrainer
from .schedule import Schedule
from .trainer import Chunk


class Cost(NamedTuple):
    """That of one step, in the units of the budgets."""

    memory: float
    compute: float


class SparseTrainer(PlainTrainer):
    """Autograd and the optimizer see only the chosen channels. A strategy sees whole tensors.

    A client remembers {"choice": its channels, "metrics": what a step with them costs}.
    """

    keeps_loop_state = True

    def __init__(
        self, experiment: LearningExperiment, network: Network, task: Task, node: Node
    ) -> None:
        self._adapter, self._node = cast(TinyTrain, experiment.adapter), node
        self._layers = cast(list[str], network.module.layers_in_reach)
        self._parts: dict[str, Part] = {}
        self._head = network.trained  # so that the optimizer is tried on all that may train
        super().__init__(experiment, network, task)
        with channels.frozen(network.module, self._layers):
            self._head = [name for name, tensor in network.live().items() if tensor.requires_grad]
        self._bytes_to_train = cache(partial(costs.bytes_to_train, train=experiment.train))
        self._check_head()

    def _check_head(self) -> None:
        """What can be told before round 1, without a client's rows."""
        adapter, experiment = self._adapter, self._experiment
        if adapter.head_rounds and not self._head:
            raise InputError("adapter.head_rounds: this model has no head that trains. Remove it.")
        if adapter.head_rounds >= experiment.rounds:
            self._node.note("Warning: only the head trains. Lower adapter.head_rounds.")
        needed = self._held_bytes() / costs.MB
        if adapter.memory and needed > (least := min(adapter.memory[: experiment.population])):
            raise InputError(
                f"adapter.memory: the head alone needs over {needed:.3g} MB, and a budget is "
                f"{least:g}. Raise it."
            )

    def run(
        self, chunk: Chunk, local: LocalRun, descent: Descent, buffers: Tensors, schedule: Schedule
    ) -> dict[str, Tensor]:
        self._network.load(Tensors(local.y | buffers).row(0))
        with channels.frozen(self._network.module, self._layers):
            state, metrics = chunk.loop_state or self._first_state(chunk, local), chunk.metrics
            with self._training(state["choice"]):
                if any(name in descent.moved for name in self._parameters()):
                    metrics = super().run(chunk, local, descent, buffers, schedule)
        return metrics | {name: torch.tensor([value]) for name, value in state["metrics"].items()}

    # The steps

    @contextmanager
    def _training(self, choice: Choice) -> Iterator[None]:
        with channels.training(self._network.module, choice) as self._parts:
            yield
        self._parts = {}

    def _parameters(self) -> Tensors:
        parts = {name: part.values for name, part in self._parts.items()}
        return Tensors(parts | self._network.live().only(self._head))

    def _take_steps(
        self,
        chunk: Chunk,
        local: LocalRun,
        descent: Descent,
        schedule: Schedule,
        optimizer: Optimizer,
    ) -> dict[str, Tensor]:
        parameters = self._parameters()

        def after_step(*_hook_arguments: object) -> None:
            for part in self._parts.values():
                part.write_back()
            for tensor in parameters.values():  # or the next step would hold two gradients
                tensor.grad = None

        optimizer.register_step_post_hook(after_step)
        return super()._take_steps(chunk, local, descent, schedule, optimizer)

    def _direction(self, g: Tensors, local: LocalRun, descent: Descent) -> Tensors:
        whole = Tensors(local.y.row(0).zeros_like() | g)
        whole |= {name: part.among_zeros(g[name]) for name, part in self._parts.items()}
        whole = super()._direction(whole, local, descent)
        whole |= {name: part.cut(whole[name]) for name, part in self._parts.items()}
        return whole.only(name for name in g if name in whole)

    # The choice

    def _first_state(self, chunk: Chunk, local: LocalRun) -> Tree:
        adapter, seed, client = self._adapter, self._experiment.seed, chunk.clients[0]
        if 0 < chunk.round <= adapter.head_rounds:
            return {"choice": {}, "metrics": {}}
        network, (memory, compute) = self._network, adapter.budgets_of(client)
        rows = chunk.pool.rows.on(network.device)
        numbers = torch.from_numpy(chunk.pool.row_numbers())
        size = min(chunk.train.batch_size or len(numbers), len(numbers))
        with seeded_globals(seed, "choice", client):
            network.module.eval()
            layers = importances(
                network.module,
                self._layers,
                lambda some: self._loss(rows.take(some), local, None),
                numbers,
                size,
            )
            network.module.train()
            batches = [(b, self._forward(b, local)) for b in _widest_batches(rows, numbers, size)]

            def fits(choice: Choice) -> bool:
                cost = self._cost(choice, batches, local)
                return cost.memory <= memory and cost.compute <= compute

            choice = adapter.choose(layers, fits, generator(seed, "channels", client))
            cost = self._cost(choice, batches, local)
        if not choice:
            self._tell_of_no_layer(Cost(memory, compute), cost)
        state = {"choice": choice, "metrics": cost._asdict() | {"layers": float(len(choice))}}
        if layers:  # under a head of zeros nothing matters yet, and the client tries again
            chunk.loop_state, chunk.optimizer_state = state, None
        return state

    def _forward(self, batch: Rows, local: LocalRun) -> int:
        """The operations of a forward pass."""
        with torch.no_grad(), costs.counter() as counter:
            self._loss(batch, local, None)
        return counter.get_total_flops()

    def _cost(self, choice: Choice, batches: list[tuple[Rows, int]], local: LocalRun) -> Cost:
        """The most that any of these batches takes. Each comes with its `_forward`."""
        network, saved, shares = self._network, [], []

        def loss(batch: Rows) -> Tensor:
            with precision(local.train, network.device):
                return self._loss(batch, local, None)

        with self._training(choice):
            trained = [*self._parameters().values()]
            for batch, forward in batches:
                held, backward = costs.cost_of_batch(network.module, partial(loss, batch), trained)
                saved.append(held)
                shares.append(costs.share_of_full(backward, forward))
            return Cost((self._held_bytes() + max(saved)) / costs.MB, max(shares))

    def _held_bytes(self) -> int:
        return sum(self._bytes_to_train(tensor.shape) for tensor in self._parameters().values())

    def _tell_of_no_layer(self, budget: Cost, of_head: Cost) -> None:
        for key, allowed, needed in zip(Cost._fields, budget, of_head, strict=True):
            if needed > allowed:
                raise InputError(
                    f"adapter.{key}: the head alone needs {needed:.3g}, and the budget is "
                    f"{allowed:g}. Raise it{', or lower train.batch_size' * (key == 'memory')}."
                )
        problem = (
            f"no layer that the loss depends on fits in adapter.memory={budget.memory:g} and "
            f"adapter.compute={budget.compute:g}"
        )
        fix = "Raise them, or lower adapter.channels or train.batch_size."
        if not self._head:
            raise InputError(f"adapter: {problem}. {fix}")
        self._node.note(f"Warning: some clients train only the head, as {problem}. {fix}")


def _widest_batches(rows: Rows, numbers: Tensor, size: int) -> list[Rows]:
    """Where rows differ in size: the largest, and the same with a small one that needs a mask."""
    if not rows.collated:
        return [rows.take(numbers[:size])]
    sizes = torch.tensor([costs.bytes_of(rows.take(one).inputs) for one in numbers.split(1)])
    order = numbers[sizes.argsort(descending=True, stable=True)]
    batches = [order[:size]]
    if sizes.min() < sizes.max() and 1 < size < len(order):
        batches.append(torch.cat([order[: size - 1], order[-1:]]))
    return [rows.take(batch) for batch in batches]
