"""The client half of the supervised workload."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.base.tensors import Tensors
from fedlab.core.data.rows import Pool, Rows
from fedlab.core.data.schema import Schema
from fedlab.core.data.source import ClientData
from fedlab.core.learning import SupervisedExperiment
from fedlab.core.metrics.scorer import Scorer, has_few
from fedlab.core.scoring import WITHHELD
from fedlab.core.updates import Dropped, Stack, Update
from fedlab.core.workload import Client, Node, Request, shard_step, step

from .demand import shares_scores
from .tally import class_sums, penalty_sums, per_row
from .training.evaluation import Scored, evaluate, mean_loss
from .training.half import LearningClients
from .training.learner import Learner
from .training.orders import asks_for_validation


class SupervisedClients(LearningClients[SupervisedExperiment]):
    def __init__(
        self, experiment: SupervisedExperiment, node: Node, data: ClientData | None = None
    ) -> None:
        super().__init__(experiment, node)
        self._data = data or experiment.data.open(experiment.clients, experiment.seed, node)
        self._test_rows = self._data.test

    def describe(self, shard: range) -> Tree:
        clients = np.arange(shard.start, shard.stop, shard.step)
        timed = self.experiment.clock and self.node.simulated
        return {
            "census": self._data.census(shard),
            "weight": float(self._weights(clients).sum()),
            "testers": self._scorers(self._data.testers(shard)),
            "validators": self._scorers(self._data.validators(shard)),
        } | ({"sizes": self._data.sizes(clients)} if timed else {})

    def prepare(self, agreed: Tree) -> None:
        schema = Schema.from_tree(agreed["schema"])
        self._data.prepare(schema)
        self._build(schema)

    def _build(self, schema: Schema) -> None:
        self._task = self.experiment.task_for(schema)
        self._scorer = Scorer(self._task, self.experiment.metrics, schema)
        penalty = self.experiment.penalty
        self._penalty = penalty.fitted(schema, self._task) if penalty else None
        self._classes = len(schema.outputs)
        self._learner = Learner(self.experiment, schema, self._task, self.node)
        self._learner.inspect = self._local_losses

    @shard_step
    def train(self, request: Request) -> Iterator[Stack | Dropped]:
        sizes = self._data.sizes(np.array(request.clients))
        return self._train(request, sizes, self._data.train)

    @step
    def tally(self, client: Client) -> Update:
        """Means over the training rows: a penalty's statistics, or else the inputs by class."""
        network = self._learner.network
        has_prototypes = hasattr(network.module, "start_at")
        if not (self.experiment.may_tally and (self._penalty or has_prototypes)):
            raise InputError("this experiment releases no sums over training rows.")
        if not self._data.sizes(np.array([client.id]))[0]:
            return Update(weight=0)
        pool = self._data.train([client.id])
        if self._penalty and "model" in client.payload:
            own = (client.state or {}).get("model", {})
            sums = penalty_sums(pool, self._penalty, network, client.payload["model"] | own)
        elif has_prototypes:
            sums = class_sums(pool, self._classes)
        else:
            raise InputError("this model does not start at the class means.")
        if any(has_few(table, self.node.config.get("min-count", 1)) for table in sums.values()):
            return Update(weight=0)
        return Update(per_row(sums, pool), float(pool.sizes[0]))

    @shard_step
    def evaluate(self, request: Request) -> Iterator[Stack | Dropped]:
        """The payload may name the `split`, and ask for `statistics`: "summed" or "apart"."""
        self._require_scoring()
        split, wanted = request.payload.get("split", "test"), request.payload.get("statistics")
        load = self._data.test if split == "test" else self._data.validation
        statistics, apart = self._scorer.statistics if wanted else None, wanted == "apart"
        asked = split, statistics, apart, self._data.train
        for found in evaluate(self._learner, request, load, self._score, *asked):
            if isinstance(found, Scored) and wanted:
                self._share(found, apart)
            yield found

    def _weights(self, clients: np.ndarray) -> np.ndarray:
        sizes = self._data.sizes(clients)
        return sizes > 0 if self.experiment.strategy.weighting == "uniform" else sizes

    def _train(
        self, request: Request, sizes: np.ndarray, load: Callable[[list[int]], Pool]
    ) -> Iterator[Stack | Dropped]:
        learner, penalty = self._learner, self._penalty
        if penalty is None or not penalty.acts_in(request.round):
            return learner.train(request, sizes, load)

        def train(clients: list[int]) -> Stack:
            pool, offsets = load(clients), request.payload.get("cohort_means", {})
            if offsets:
                weights = learner.own_weights(request, clients[0])
                own = penalty_sums(pool, penalty, learner.network, weights)
                offsets = offsets - per_row(own, pool)
            learner.penalize(partial(penalty.weighted, offsets=offsets))
            try:
                return learner.train_chunk(request, clients, pool)
            finally:
                learner.penalize(None)

        return learner.in_chunks(request, np.array(request.clients), sizes, train)

    def _local_losses(
        self, request: Request, clients: list[int], trained: Tensors
    ) -> dict[str, Tensor]:
        """`local_loss/CLIENT`: a name for each, so that the losses stay apart in a node's sum."""
        network, losses = self._learner.network, {}
        for place, client in enumerate(clients):
            if not asks_for_validation(request, client):
                continue
            if not self.experiment.may_tally:
                raise InputError("this experiment releases no score of one client's own model.")
            if (
                shares_scores(self.node.config)
                and (pool := self._data.validation([client])).sizes[0]
            ):
                network.load({name: stack[place] for name, stack in trained.items()})
                loss = mean_loss(network, client, pool, self._score)
                losses[f"local_loss/{client}"] = own = torch.zeros(
                    len(clients), dtype=torch.float64
                )
                own[place] = loss
        return losses

    def _score(self, outputs: Any, rows: Rows, _clients: np.ndarray) -> Mapping[str, Tensor]:
        metrics = self._task.metrics(outputs, rows.targets)
        return metrics | {"loss": self._task.loss(outputs, rows.targets)}

    def _share(self, scored: Scored, apart: bool) -> None:
        """Hold back counts that are too small. Apart, a client sends its metrics, not tables."""
        least, withheld = self.node.config.get("min-count", 1), set[str]()
        for prefix, tables in scored.statistics.items() if least > 1 else ():
            for name in self._scorer.coarsen(tables, least):
                tables[name] = torch.zeros_like(tables[name])
                withheld.add(f"{prefix}/{name}")
        if apart:
            numbers = self._scorer.pooled(scored.statistics.flat(), withheld)
            numbers = {f"client_mean_{name}": number for name, number in numbers.items()}
        else:
            numbers = {WITHHELD + name: 1.0 for name in sorted(withheld)}
        for name, number in numbers.items():
            scored.metrics[name] = torch.full_like(scored.weights, number)
