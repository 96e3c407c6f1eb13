"""The client half. Only a bottom network's outputs, and the gradients by them, leave a party."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from fedlab.clients import PrivateJoin
from fedlab.core import Client, ClientHalf, InputError, Node, Tree, Update, find, seeded_torch, step

from .experiment import Vertical
from .holdings import TRAIN, Holding, Holdings
from .network import PART_FILE, party_network

_BLOCK_ROWS = 4096


class Party:
    """One party's rows in the agreed order, and its part of the network."""

    def __init__(
        self,
        experiment: Vertical,
        number: int,
        holding: Holding,
        rows: np.ndarray,
        agreed: Tree,
        node: Node,
    ) -> None:
        self._rows, source = rows, holding.source.with_optional_labels()
        self.schema = schema = source.schema_for(
            holding.tables[0], self._rows[agreed["parts"] == TRAIN], node
        )
        self._inputs = torch.empty(len(holding.keys), 0)
        if schema.columns:
            blocks: list[Any] = [schema.encode_inputs(table) for table in holding.tables]
            dense = [b if isinstance(b, Tensor) else torch.from_numpy(b.toarray()) for b in blocks]
            self._inputs = torch.cat(dense)
        elif number != agreed["holder"]:
            raise InputError(f"{holding.name} has no column to contribute.")
        with seeded_torch(experiment.seed, "party", number):
            self.network = party_network(experiment, schema, number == agreed["holder"])
        if number == agreed["holder"]:
            self.task = find("task", schema.task)(name=schema.task).fitted(schema)
            self._targets = _targets(schema, holding, self._rows)
        self.first_weights = deepcopy(self.network.state_dict())

    def embedding(self, rows: np.ndarray) -> Tensor:
        inputs = self._inputs[self._rows[rows]]
        if "bottom" not in self.network:
            return inputs
        return torch.cat([self.network["bottom"](block) for block in inputs.split(_BLOCK_ROWS)])

    def outputs(self, number: int, rows: np.ndarray, others: Mapping[int, Tensor]) -> Tensor:
        embeddings = {**others, number: self.embedding(rows)}
        return self.network["top"](torch.cat([embeddings[k] for k in sorted(embeddings)], 1))

    def targets(self, rows: np.ndarray) -> Tensor:
        return self._targets[rows]


def _targets(schema: Any, holding: Holding, rows: np.ndarray) -> Tensor:
    """Of the joined rows alone: the others may have classes that no training row has."""
    first = holding.tables[0]
    tables = [first.take(rows[rows < len(first)]), *holding.tables[1:]]
    targets = torch.cat([schema.encode_targets(table) for table in tables])
    return targets.float() if targets.dtype == torch.bool else targets


class Parties(ClientHalf[Vertical]):
    """A party's state is its weights and its optimizer's state."""

    def __init__(self, experiment: Vertical, node: Node) -> None:
        super().__init__(experiment, node)
        self._holdings = Holdings(experiment, node)
        self._train_in = experiment.train.by_round()
        self._parties: dict[int, Party] = {}
        self._joins: dict[int, PrivateJoin] = {}
        self._shard = range(0)
        # The rows of one table need no join, and a run of release 1 has been joined by its keys.
        self._joins_privately = self._holdings.are_files and not node.resumes_release_1

    def describe(self, shard: range) -> Tree:
        self._shard = shard
        found = self._holdings.describe(shard)
        if self._joins_privately:
            for number, own in found["parties"].items():
                keys = own.pop("keys")
                join = self._join(number, keys)
                own |= {"rows": len(keys), "public_key": join.public_key}
                if own["parts"] is not None:
                    own["parts"] = own["parts"][join.order]
        return found

    def prepare(self, agreed: Tree) -> None:
        self._agreed = agreed
        for number in self._shard:  # so that bad input fails before round 1
            self._party(number)

    @step
    def join(self, client: Client) -> Update:
        return Update(self._join(client.id).answer(client.payload, client.own))

    @step
    def embed(self, client: Client) -> Update:
        """Finish the last batch with its gradient, if there is one, and start the next."""
        party, given = self._loaded(client), client.payload
        if client.own is not None:
            with self._stepping(client, party):
                party.embedding(given["last"]).backward(client.own)
        with torch.no_grad():
            return Update({"embedding": party.embedding(given["rows"])})

    @step
    def learn(self, client: Client) -> Update:
        party, rows = self._loaded(client), client.payload["rows"]
        others = {k: own.clone().requires_grad_() for k, own in client.payload["others"].items()}
        with self._stepping(client, party):
            losses = party.task.loss(party.outputs(client.id, rows, others), party.targets(rows))
            losses.mean().backward()
        gradients = {number: embedding.grad for number, embedding in others.items()}
        return Update(gradients, metrics={"loss": float(losses.detach().sum())})

    @step
    def score(self, client: Client) -> Update:
        party, rows = self._loaded(client), client.payload["rows"]
        shares = self.node.config.get("share-scores", True) is True
        if len(rows) < self.node.disclosure.min_count or not shares:
            return Update()
        with torch.no_grad():
            outputs = party.outputs(client.id, rows, client.payload["others"])
        task, targets = party.task, party.targets(rows)
        values = task.metrics(outputs, targets) | {"loss": task.loss(outputs, targets)}
        scores = {name: float(own.double().mean()) for name, own in values.items()}
        scores |= task.pooled(task.statistics(outputs, targets))
        return Update(metrics={name: value for name, value in scores.items() if np.isfinite(value)})

    @step
    def hand_in(self, client: Client) -> Update:
        """A real party keeps its part. A simulated one gives it to the run folder."""
        party = self._loaded(client)
        weights = deepcopy(dict(party.network.state_dict()))
        if self.node.simulated:
            return Update({"weights": weights, "schema": party.schema.to_tree()})
        if folder := self.node.folder:
            save_file(weights, folder / PART_FILE)
            party.schema.save(folder)
        return Update()

    def _join(self, number: int, keys: np.ndarray | None = None) -> PrivateJoin:
        if number not in self._joins:
            keys = self._holdings.of(number, None).keys if keys is None else keys
            ids = keys.view("V8").tolist()
            self._joins[number] = PrivateJoin(ids, number, self.experiment, self.node)
        return self._joins[number]

    def _party(self, number: int) -> Party:
        if number not in self._parties:
            agreed = self._agreed
            holding = self._holdings.of(number, agreed["columns"])
            if self._joins_privately:
                rows = self._join(number).order[agreed["places"][number]]
            else:
                rows = holding.rows(agreed["keys"])
            self._parties[number] = Party(self.experiment, number, holding, rows, agreed, self.node)
        return self._parties[number]

    def _loaded(self, client: Client) -> Party:
        party = self._party(client.id)
        party.network.load_state_dict((client.state or {}).get("weights", party.first_weights))
        return party

    @contextmanager
    def _stepping(self, client: Client, party: Party) -> Iterator[None]:
        """One step of the optimizer, by the gradient that the block leaves."""
        optimizer = self._train_in(client.round).build_optimizer(party.network.parameters())
        if client.state:
            stored = deepcopy(client.state["optimizer"])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": stored})
        optimizer.zero_grad()
        yield
        optimizer.step()
        weights = deepcopy(dict(party.network.state_dict()))
        client.state = {"weights": weights, "optimizer": optimizer.state_dict()["state"]}
