"""Scores models on the clients' held-out rows. Only sums leave the node."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlab.base.tensors import Groups, Tensors, is_finite
from fedlab.core.data.rows import Pool, Rows
from fedlab.core.models.model import Network
from fedlab.core.updates import Dropped, Stack, Update
from fedlab.core.workload import Request

from ..host import in_chunks
from .learner import Learner

BLOCK_ROWS = 1024

Scorer = Callable[[Any, Rows, np.ndarray], Mapping[str, Tensor]]
"""From outputs, their rows and each row's client, to metrics with one value per row."""
Statistics = Callable[[Any, Rows], Mapping[str, Tensor]]


@dataclass
class Scored(Stack):
    """Each client's sums, and the statistics of all of them: a table for each would be large."""

    statistics: Groups = field(default_factory=Groups)
    """Under the prefix of their metrics."""

    def total(self) -> Update:
        return replace(super().total(), values=self.statistics.flat())


def evaluate(
    learner: Learner,
    request: Request,
    load: Callable[[list[int]], Pool],
    score: Scorer,
    split: str = "test",
    statistics: Statistics | None = None,
    apart: bool = False,
    training_rows: Callable[[list[int]], Pool] | None = None,
) -> Iterator[Scored | Dropped]:
    """`test_*` is for the models that clients use; `global_test_*` if theirs are personal."""
    network = learner.network
    adapt_to = training_rows if learner.adapts else None
    personal = bool(network.kept or adapt_to)

    def work(clients: list[int]) -> Scored:
        pool = load(clients)
        if adapt_to:
            models = {f"{split}_": learner.adapted_weights(request, clients[0], adapt_to(clients))}
        else:
            models = {f"{split}_": learner.own_weights(request, clients[0])}
        if personal and network.shared == network.names:
            models[f"global_{split}_"] = request.payload["model"]
        sums, tables = Tensors(), Groups()
        for prefix, weights in models.items():
            network.load(weights)
            own, tables[prefix] = _sums(network, clients, pool, score, statistics)
            sums |= {prefix + name: total for name, total in own.items()}
        if statistics and not all(map(is_finite, [*sums.values(), *tables.flat().values()])):
            raise FloatingPointError("its scores are not finite")  # and would spoil the tables
        sizes = torch.from_numpy(pool.sizes).double()
        means = {f"client_mean_{name}": total / sizes for name, total in sums.items()}
        return Scored(clients, Tensors(), sizes, sums | means, statistics=tables)

    # With one model for all, one forward pass serves all.
    alone = apart or personal
    return in_chunks(work, ([c] for c in request.clients) if alone else iter([request.clients]))


def mean_loss(network: Network, client: int, pool: Pool, score: Scorer) -> float:
    """That of the network as it stands, on one client's rows."""
    return float(_sums(network, [client], pool, score, None)[0]["loss"] / pool.sizes[0])


@torch.no_grad()
def _sums(
    network: Network, clients: list[int], pool: Pool, score: Scorer, statistics: Statistics | None
) -> tuple[dict[str, Tensor], Tensors]:
    network.module.eval()
    numbers = torch.from_numpy(pool.row_numbers())
    places = np.repeat(np.arange(len(clients)), pool.sizes)
    sums: dict[str, Any] = {}
    tables = Tensors()
    for start in range(0, len(numbers), BLOCK_ROWS):
        rows = pool.rows.on(network.device).take(numbers[start : start + BLOCK_ROWS])
        place, outputs = places[start : start + BLOCK_ROWS], network(rows.inputs)
        for name, values in score(outputs, rows, np.array(clients)[place]).items():
            by_client = np.bincount(place, values.double().cpu().numpy(), len(clients))
            sums[name] = sums.get(name, 0) + by_client
        if statistics:
            on_host = outputs.cpu() if isinstance(outputs, Tensor) else outputs
            block = Tensors(statistics(on_host, rows.on(torch.device("cpu"))))
            block = block.map(lambda t: t.double() if t.is_floating_point() else t.long())
            tables = tables + block if tables else block
    return {name: torch.from_numpy(totals) for name, totals in sums.items()}, tables
