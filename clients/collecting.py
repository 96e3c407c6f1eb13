"""Clients that make their own rows with the current model, then train on them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedlab.base.codec import Tree
from fedlab.base.randomness import seeded_torch
from fedlab.core.data.rows import Pool, Rows
from fedlab.core.data.schema import Schema
from fedlab.core.learning import LearningExperiment
from fedlab.core.tasks import Task
from fedlab.core.updates import Dropped, Metrics, Stack
from fedlab.core.workload import Client, ClientHalf, Request, shard_step

from .training.learner import Learner

L = TypeVar("L", bound=LearningExperiment)


@dataclass
class Collected:
    """The rows that one client has made in one round."""

    inputs: Any
    """A tensor, or anything else that an array of row numbers can index."""
    targets: Tensor
    metrics: Metrics = field(default_factory=dict)
    """The round reports their means over clients."""


class CollectingClients(ClientHalf[L]):
    """The client half for `CollectingServer`. A subclass says how rows come about.

    Every client has the same weight, however many rows it makes.
    """

    def schema(self) -> Schema:
        """What the model's `build` is told. It must be the same on every node."""
        raise NotImplementedError

    def task(self) -> Task:
        """The loss on collected rows."""
        raise NotImplementedError

    def collect(self, module: nn.Module, client: Client) -> Collected:
        """Use the module, which holds this client's model. `client.state` is free for own use."""
        raise NotImplementedError

    def describe(self, shard: range) -> Tree:
        census = {"schema": self.schema().to_tree()}
        return {"census": census, "weight": float(len(shard)), "testers": []}

    def prepare(self, agreed: Tree) -> None:
        schema = Schema.from_tree(agreed["schema"])
        self._learner = Learner(self.experiment, schema, self.task(), self.node)

    @shard_step
    def train(self, request: Request) -> Iterator[Stack | Dropped]:
        work = partial(self._collect_and_train, request)
        for client in request.clients:  # one by one: rows of any type cannot be joined
            yield from self._learner.in_chunks(request, np.array([client]), np.array([1]), work)

    def _collect_and_train(self, request: Request, clients: list[int]) -> Stack:
        (number,), network, seed = clients, self._learner.network, self.experiment.seed
        own = (request.state_of(number) or {}).get("collector")
        client = Client(number, request.round, request.payload, None, own, seed)
        network.load(self._learner.own_weights(request, number))
        with torch.no_grad(), seeded_torch(seed, "collect", number, request.round):
            found = self.collect(network.module.eval(), client)
        if not len(found.targets):
            raise ValueError("it collected no row")
        pool = Pool.consecutive(Rows(found.inputs, found.targets), np.array([len(found.targets)]))
        stack = self._learner.train_chunk(request, clients, pool, np.ones(1))
        for name, value in found.metrics.items():
            stack.metrics[name] = torch.tensor([value], dtype=torch.float64)
        if client.state is not None:
            stack.states = [(stack.states or [{}])[0] | {"collector": client.state}]
        return stack
