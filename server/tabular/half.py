"""Agrees on the clients' columns, and adds up their sums, behind masks or in the open."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from fedlab.core import (
    Call,
    Federation,
    Overview,
    Reply,
    RunError,
    Schema,
    ServerHalf,
    Tensors,
    Tree,
    agree_on_schema,
    generator,
    overview_of,
)
from fedlab.plugins import registry
from fedlab.protocol.updates import Shapes
from fedlab.secure_aggregation.digits import DIGITS, for_digits, from_digits
from fedlab.workloads.tabular.columns import agreed_columns
from fedlab.workloads.tabular.experiment import TabularExperiment
from fedlab.workloads.validation.findings import ROWS, SITES

T = TypeVar("T", bound=TabularExperiment)
Arrays = dict[str, np.ndarray]


class TabularServer(ServerHalf[T]):
    """After `prepare`: `schema`, `columns`, `names` (of the clients, by id), and the clients that
    hold such rows as `testers` and `validators`. A subclass may add keys to what `agree` returns.
    """

    censuses: Sequence[Tree] = ()

    def agree(self, descriptions: list[Tree]) -> Tree:
        self.censuses = [node["census"] for node in descriptions]
        schema = agree_on_schema(self.censuses)
        names = schema.client_names or [*map(str, range(self.experiment.population))]
        return {"schema": schema.to_tree(), "names": names} | {
            key: sorted(client for node in descriptions for client in node[key])
            for key in ("testers", "validators")
        }

    def prepare(self, agreed: Tree) -> None:
        self.schema, self.names = Schema.from_tree(agreed["schema"]), list(agreed["names"])
        self.columns = agreed_columns(self.schema)
        self.testers, self.validators = agreed["testers"], agreed["validators"]

    def overview(self) -> Overview:
        overview = overview_of([*self.censuses], self.experiment.population)
        if not self.experiment.predicts:  # so nothing is encoded, and nothing trains
            facts = overview.facts
            facts["Clients"] = facts["Clients"].replace("training row", "row", 1)
            facts["Rows"] = facts["Rows"].replace(" train", " used", 1)
            facts["Columns"] = re.sub(r", encoded as [\d,]+", "", facts.pop("Inputs"), count=1)
        return overview

    def sum(
        self, federation: Federation, step: str, shapes: Shapes, payload: Tree = None
    ) -> Arrays:
        """The sum over all clients of what a `@summed` step returns: float64, in these shapes.

        It takes one exchange, or four under secure aggregation, which is exact to 2^−80. If any
        client fails or is absent the run stops, resumable: a sum never lacks a client's rows.
        """
        call = self._call(step, shapes, payload)
        if not (masking := self.experiment.secure_aggregation):
            return {name: own.numpy() for name, own in federation.call(call).total.items()}
        like = {
            name: torch.zeros(DIGITS, *own, dtype=torch.float64) for name, own in shapes.items()
        }
        exchange, turn = registry.load(masking.server_half), _Turn(federation, self.experiment.seed)
        reply = exchange(for_digits(masking), call, Tensors(like), turn, 1.0)
        if len(reply.accepted) < len(call.clients):
            raise RunError(f"Round {federation.round}: a masked sum needs every client.")
        return {name: from_digits(digits.numpy()) for name, digits in reply.total.items()}

    def each(
        self, federation: Federation, step: str, shapes: Shapes, payload: Tree = None
    ) -> list[Arrays]:
        """Like `sum`, but every client's own arrays, by id. Secure aggregation rules it out."""
        if self.experiment.secure_aggregation:
            raise RunError("secure aggregation shows the server only sums over all clients.")
        reply = federation.call(replace(self._call(step, shapes, payload), gather=True))
        return [{n: own.numpy() for n, own in one.values.items()} for one in reply.each.values()]

    def record_scored(self, total: Arrays, by_site: Mapping[str, Arrays]) -> None:
        """From the final validation sums, so that the run can say whose rows they rest on."""
        counted = self.testers
        if by_site:
            counted = [client for client, own in enumerate(by_site.values()) if own[ROWS]]
        if len(counted) == round(float(total[SITES])):  # a sum alone does not tell who held back
            self.final_reply = Reply([*counted], weight=float(total[ROWS]))

    def _call(self, step: str, shapes: Shapes, payload: Tree) -> Call:
        everyone = range(self.experiment.population)
        return Call(step, everyone, {"asked": payload}, shapes=shapes, quorum=len(everyone))


@dataclass
class _Turn:
    """What secure aggregation needs to know of a round."""

    federation: Federation
    seed: int

    @property
    def round(self) -> int:
        return self.federation.round

    def generator(self, purpose: str) -> np.random.Generator:
        return generator(self.seed, f"secure_aggregation/{purpose}", self.round)
