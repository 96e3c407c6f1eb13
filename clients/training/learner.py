"""A strategy's client half, run for a node's clients in chunks of bounded memory."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.base.tensors import Groups, Tensors
from fedlab.core.data.rows import Pool
from fedlab.core.data.schema import Schema
from fedlab.core.learning import LearningExperiment, SupervisedExperiment
from fedlab.core.local_run import LocalRun
from fedlab.core.models.model import Network
from fedlab.core.privacy import ExamplePrivacy
from fedlab.core.tasks import Task
from fedlab.core.train import Train
from fedlab.core.transform import Scene, transforms_of
from fedlab.core.updates import Dropped, Stack
from fedlab.core.workload import Node, Request

from ..host import in_chunks
from .choice import choose_trainer
from .chunk import Chunk
from .device import choose_device
from .orders import Orders, work_of
from .plain import BatchLoss, PlainTrainer
from .private import PrivateTrainer
from .schedule import Schedule, batch_width, plan, step_counts
from .stacks import stacked, unstacked
from .uploads import Sender

MAX_CHUNK_ROWS = 1 << 17


class Learner:
    """A client's state is {"model": the tensors it keeps, "strategy": the strategy's variables}."""

    inspect: Callable[[Request, list[int], Tensors], dict[str, Tensor]] | None = None
    """More metrics for an update, from the stack of the models that its clients trained."""

    def __init__(
        self, experiment: LearningExperiment, schema: Schema, task: Task, node: Node
    ) -> None:
        self._experiment, self._strategy = experiment, experiment.strategy
        self.adapts = experiment.strategy.has("adapt")
        if self.adapts and not isinstance(experiment, SupervisedExperiment):
            raise InputError(
                f"[strategy] and the workload cannot work together: {experiment.strategy.name} "
                "adapts the model to each client's table of training rows, and here none has one."
            )
        self.network = Network(experiment.model, schema, experiment.strategy, experiment.seed)
        self._trainer = choose_trainer(experiment, self.network, task, schema, node)
        self.network.move_to(choose_device(experiment.device))
        self._rate_factor = experiment.train.factor_by_round()
        parameters = self.network.initial.only(self.network.parameters)
        variables = Groups(self._strategy.client_variables(parameters))
        if isinstance(experiment.privacy, ExamplePrivacy):
            variables |= experiment.privacy.trainer_variables(parameters)
        self._first_variables = variables.flat()
        self.sender = None
        if transforms_of(experiment):
            self.sender = Sender(Scene(experiment, schema, self.network), node)

    def train(
        self, request: Request, sizes: np.ndarray, load: Callable[[list[int]], Pool]
    ) -> Iterator[Stack | Dropped]:
        """Train `request.clients`, whose rows `load` fetches when their chunk is due."""
        clients = np.array(request.clients)
        return self.in_chunks(
            request, clients, sizes, lambda some: self.train_chunk(request, some, load(some))
        )

    def in_chunks(
        self,
        request: Request,
        clients: np.ndarray,
        sizes: np.ndarray,
        train: Callable[[list[int]], Stack],
    ) -> Iterator[Stack | Dropped]:
        """Call `train` on chunks of the clients that have rows. The others get the weight 0."""
        if empty := clients[sizes == 0].tolist():
            yield Stack(empty, Tensors(), torch.zeros(len(empty)))
        sender = self.sender
        work = (lambda some: sender.send(request, train(some))) if sender else train
        clients, sizes = clients[sizes > 0], sizes[sizes > 0]
        alike: dict[Orders, list[int]] = {}
        for place, client in enumerate(clients.tolist() if request.each else ()):
            alike.setdefault(Orders.of(request, client), []).append(place)
        for places in alike.values() or [np.arange(len(clients))] * bool(len(clients)):
            yield from in_chunks(work, self._chunks(request, clients[places], sizes[places]))

    def _chunks(
        self, request: Request, clients: np.ndarray, sizes: np.ndarray
    ) -> Iterator[list[int]]:
        """Longest first, so that those that still train are always a chunk's first."""
        train, start = self._train_for(request, clients[0]), 0
        work = _work(request, clients.tolist())
        order = np.lexsort((-sizes, -step_counts(train, sizes) * (1 if work is None else work)))
        largest_from = np.maximum.accumulate(sizes[order][::-1])[::-1]
        while start < len(order):
            largest = int(largest_from[start])
            width = batch_width(train, largest)
            rows = train.steps * width if train.steps else train.epochs * largest
            most = max(1, min(self._trainer.chunk_size(width), MAX_CHUNK_ROWS // rows))
            left = len(order) - start
            count = -(-left // -(-left // most))  # even chunks, and no tiny last one
            yield clients[order[start : start + count]].tolist()
            start += count

    def train_chunk(
        self, request: Request, clients: list[int], pool: Pool, weights: np.ndarray | None = None
    ) -> Stack:
        network, remembering = self.network, self._experiment.train.keep_optimizer
        if self.sender:
            pool = self.sender.rows(request, clients, pool)
        stateful = bool(network.kept or self._first_variables or remembering)
        states = [request.state_of(client) or {} for client in clients] if stateful else []
        if remembering and isinstance(self._trainer, PlainTrainer):
            self._trainer.memory = states[0].get("optimizer")
        chunk, local = self._open(request, clients, pool, states)
        self._strategy.begin(local)
        self._strategy.train(local)
        remembered = unstacked(chunk.stack.only(network.kept), len(clients)) if stateful else []
        values = Groups(self._strategy.upload(local))
        values["buffers"] = chunk.buffer_changes()
        if self._strategy.weighting == "uniform":
            weights = np.ones(len(clients))
        counts = torch.from_numpy(pool.sizes if weights is None else weights).double()
        update = Stack(clients, values.flat(), counts, {"train_loss": chunk.losses.cpu() * counts})
        if self.inspect and request.each:
            update.metrics |= self.inspect(request, clients, chunk.stack)
        if stateful:
            variables = unstacked(local.state.flat(), len(clients))
            update.states = [
                {"model": m, "strategy": v} for m, v in zip(remembered, variables, strict=True)
            ]
            if remembering and isinstance(self._trainer, PlainTrainer):
                update.states[0]["optimizer"] = self._trainer.memory
        return update

    def adapted_weights(self, request: Request, client: int, pool: Pool) -> Mapping[str, Tensor]:
        """The model that this client predicts with, after the strategy's work on these rows."""
        if not pool.sizes[0]:
            return self.own_weights(request, client)
        chunk, local = self._open(request, [client], pool, [request.state_of(client) or {}])
        self._strategy.adapt(local)
        return chunk.stack.map(lambda tensor: tensor[0])

    def _open(
        self, request: Request, clients: list[int], pool: Pool, states: list[Tree]
    ) -> tuple[Chunk, LocalRun]:
        network, device, trainer = self.network, self.network.device, self._trainer
        orders, work = Orders.of(request, clients[0]), _work(request, clients)
        train, seed = self._train_for(request, clients[0]), self._experiment.seed
        drops = isinstance(trainer, PlainTrainer) and trainer.set_dropout(orders.dropout)
        if orders.dropout is not None and not drops:
            raise InputError("the model has no dropout layer to set. Add model.dropout=0.1.")

        def schedule(descent: int, times: int) -> Schedule:
            if not isinstance(trainer, PrivateTrainer):
                longer = {
                    "steps": train.steps and train.steps * times,
                    "epochs": train.epochs * times,
                }
                chosen = train if times == 1 else train.model_copy(update=longer)
                return plan(pool, clients, chosen, seed, request.round, work, descent)
            if descent or times > 1 or work is not None or orders != Orders():
                raise InputError(
                    "[privacy] has counted the steps of [train], and allows no others."
                )
            return trainer.plan(pool, clients, request.round)

        model = request.payload["model"].to(device)
        start = Tensors({name: model.get(name, network.initial[name]) for name in network.names})
        stack = start.only(name for name in start if name not in network.kept).stacked(len(clients))
        stack |= stacked(states, "model", start.only(network.kept))
        chunk = Chunk(trainer, network, start, stack, pool.rows.on(device), schedule)
        return chunk, LocalRun(
            clients,
            x=start.only(network.shared_parameters),
            server=Groups.from_flat(request.payload.get("server", Tensors()).to(device)),
            y=stack.only(network.parameters),
            state=Groups.from_flat(stacked(states, "strategy", self._first_variables)),
            steps=chunk.steps,
            train=train,
            _trainer=chunk.descend,
        )

    def penalize(self, penalty: BatchLoss | None) -> None:
        """Add this to the loss from now on. It needs the plain trainer, whose chunk is a client."""
        assert isinstance(self._trainer, PlainTrainer)
        self._trainer.penalty = penalty

    def own_weights(self, request: Request, client: int) -> Mapping[str, Tensor]:
        """The model that this client predicts with."""
        state = request.state_of(client) if self.network.kept else None
        return request.payload["model"] | (state or {}).get("model", {})

    def _train_for(self, request: Request, client: int) -> Train:
        train, round = self._experiment.train, request.round
        changes = dict(Orders.of(request, client).train)
        if train.schedule:
            changes["lr"] = changes.get("lr", train.lr) * self._rate_factor(round)
        return train.model_copy(update=changes) if changes else train


def _work(request: Request, clients: list[int]) -> np.ndarray | None:
    """Each client's share of its steps, or None if all take them all."""
    shares = [work_of(request, client) for client in clients] if request.each else [1.0]
    return np.array(shares) if min(shares) < 1 else None
