"""Scores a finished run's model without training, and without writing anything."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch

from fedlab.clients import SupervisedClients
from fedlab.core import InputError, Metrics, Node, Pool, Reply, Rows, RunError, Schema, Tree
from fedlab.core.scoring import Scores
from fedlab.data.new_rows import read_labelled
from fedlab.data.source import ClientData
from fedlab.protocol.disclosure import Disclosure
from fedlab.protocol.origin import check_data, origin_of, stored_origin
from fedlab.protocol.updates import Dropped
from fedlab.protocol.workload import Request
from fedlab.workloads.supervised.scorer import Scorer
from fedlab.workloads.validation.predictor import Predictions
from fedlab.workloads.validation.sums import Validation

from .own_model import OwnModel, own_model, table_model
from .predictor import Trained


def evaluate(
    folder: str | PathLike[str],
    file: str | PathLike[str] | None,
    client: str | None,
    warn: Callable[[str], None],
    prune_blocks: float | None = None,
    site: str | None = None,
) -> tuple[Metrics, int]:
    """The metrics and the number of rows: those of a labelled file, or the run's test rows."""
    if site is not None and not file:
        raise InputError("--site says how a file is written. Name the file, or leave --site out.")
    if of_table := table_model(folder, prune_blocks, site):
        if not file:
            report = of_table.run.report
            raise InputError(f"name a file of labelled rows. Any test scores are in {report}.")
        return of_table.scores(file, of_table.client_named(client), warn)
    own, node = own_model(folder, prune_blocks, site), Node({}, simulated=True)
    trained: Any = own or Trained(folder, prune_blocks, site)
    experiment, schema = trained.experiment, trained.schema
    chosen = trained.client_named(client) if file or client is not None else None
    if file:
        data: ClientData = _OneFile(read_labelled(file, schema, trained.source, warn))
        clients = [chosen or 0]
    else:
        data = _own_data(trained, node, warn)
        clients = [c for c in data.testers(range(experiment.population)) if chosen in (None, c)]
    if not clients:
        whose = "this run" if client is None else f"the client '{client}'"
        raise InputError(f"{whose} has no test rows. Name a file of labelled rows.")
    if own:
        data.prepare(schema)
        return _own_scores(own, data.test(clients))
    is_global = bool(file) and chosen is None
    trained.load(None)
    half = SupervisedClients(experiment, node, data)
    half.prepare({"schema": schema.to_tree(), "start": trained.as_start()})
    payload = {"model": trained.network.read().only(trained.network.shared)}
    if experiment.strategy.has("adapt") and not file:
        payload["server"] = trained.server_variables()
    wanted = {} if experiment.evaluation.pooled == "never" else {"statistics": "summed"}
    state_of = (lambda _: None) if is_global else trained.state_of
    round, reply = trained.run.read_summary()["rounds"] + 1, Reply()
    for found in half.evaluate(Request(round, clients, payload | wanted, {}, state_of)):
        if isinstance(found, Dropped):
            reply.dropped[found.client] = found.reason
        else:
            reply.add_sum(found.clients, found.total())
    if not reply.weight:
        raise RunError(f"no row could be scored: {next(iter(reply.dropped.values()))}")
    for number, reason in reply.dropped.items():
        warn(f"Client {number} is left out: {reason}")
    metrics = {name: total / reply.weight for name, total in Scores.of(reply.metrics).sums.items()}
    if reply.total:
        metrics |= Scorer(trained.task, experiment.metrics, schema).pooled(reply.total, ())
    shown = {n: v for n, v in metrics.items() if not (is_global and n.startswith("global_"))}
    return shown, int(reply.weight)


def _own_scores(own: OwnModel, pool: Pool) -> tuple[Metrics, int]:
    rows = pool.rows.take(torch.from_numpy(pool.row_numbers()))
    validation = Validation(own.schema, own.task, own.experiment.metrics)
    found = Predictions.of(own.schema, own.outputs(rows.inputs), rows)
    return validation.metrics(validation.sums(found, Disclosure())), len(rows)


def _own_data(trained: Trained | OwnModel, node: Node, warn: Callable[[str], None]) -> ClientData:
    experiment, run = trained.experiment, trained.run
    if run.sites.exists():
        raise InputError("the rows of this run stay at its sites. Name a file of labelled rows.")
    # Other data would be split otherwise, and training rows would pass for held-out ones.
    if origin := stored_origin(run):
        try:
            check_data(origin, origin_of(experiment, run, simulated=True), experiment, warn)
        except InputError as error:
            raise InputError(f"{error} Or name a file of labelled rows.") from None
    return trained.open_data(node)


class _OneFile(ClientData):
    """The same test rows for whichever client is asked, and none to train on."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def census(self, shard: range) -> Tree:
        return None

    def prepare(self, schema: Schema) -> None:
        """They are encoded already."""

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        return np.zeros(len(clients), np.int64)

    def testers(self, shard: range) -> list[int]:
        return [*shard]

    def train(self, clients: Sequence[int]) -> Pool:
        return Pool.consecutive(self._rows, np.array([0]))

    def test(self, clients: Sequence[int]) -> Pool:
        return Pool.consecutive(self._rows, np.array([len(self._rows)]))
