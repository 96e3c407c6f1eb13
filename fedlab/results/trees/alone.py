"""For `compare`: the trees that one client grows from its own rows, in this process."""

from functools import cached_property
from typing import Any

from fedlab.clients.trees.half import Group, TreesClients
from fedlab.core import Federation, Node, Schema, Tree
from fedlab.protocol.updates import Shapes
from fedlab.server.tabular.half import Arrays
from fedlab.server.trees.half import TreesServer
from fedlab.workloads.trees.experiment import TreesExperiment
from fedlab.workloads.trees.model import Boosted


class GrownAlone(TreesServer):
    """A server that asks one client, directly. Only the columns, the categories and the first
    margins are the federation's."""

    def __init__(self, experiment: TreesExperiment, schema: Schema) -> None:
        super().__init__(experiment)
        self._agreed = {"schema": schema.to_tree(), "names": [], "testers": [], "validators": []}
        self.prepare(self._agreed)

    def at(self, client: int) -> Boosted:
        self._client, self._state = client, None
        unused: Any = None
        model = self.without_trees(unused)
        for _ in range(self.experiment.rounds):
            model = self.with_tree(model, unused)[0]
        return model

    @cached_property
    def _clients(self) -> TreesClients:
        clients = TreesClients(self.experiment, Node({}, simulated=True))
        clients.prepare(self._agreed)
        return clients

    def _sum(self, federation: Federation, step: str, shapes: Shapes, payload: Tree) -> Arrays:
        group = Group((self._client,), payload, lambda _: self._state)
        sums = self._clients.sums(step, group)
        self._state = group.states[0] if group.states else self._state
        return sums
