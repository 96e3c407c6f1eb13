"""Counts and sums over each group of a client's rows. Every answer has an axis of groups."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedlab.core import Client, Node, Table, Tree
from fedlab.data.splits import TRAIN
from fedlab.data.table import DATES, find_names
from fedlab.protocol.disclosure import headcount
from fedlab.workloads.describe.experiment import (
    FEW_VALUES,
    MAX_GROUPS,
    Chosen,
    DescribeExperiment,
    slots,
)
from fedlab.workloads.tabular.columns import OTHER

from ..tabular.half import TabularClients, summed
from .coarsening import Numbers, coarse_numbers, level_counts, pool_rare


@dataclass
class Group:
    rows: int
    levels: list[tuple[np.ndarray, np.ndarray]]
    """For each categorical column, what `level_counts` returns."""
    numbers: list[Numbers]


class DescribeClients(TabularClients[DescribeExperiment]):
    def __init__(self, experiment: DescribeExperiment, node: Node) -> None:
        super().__init__(experiment, node)
        self._rules = node.disclosure

    def describe(self, shard: range) -> Tree:
        found = super().describe(shard)
        if not self.node.simulated:
            _keep_only_names(found["census"])
        own = np.flatnonzero(self.data.owners[TRAIN] % shard.step == shard.start)
        few = self._few_values(self.data.tables[TRAIN].take(own))
        return found | {"few_values": few, "min_count": self._rules.min_count}

    def prepare(self, agreed: Tree) -> None:
        super().prepare(agreed)
        self._chosen = Chosen.of(self.experiment.describe, self.columns)
        self._kept: dict[int, tuple[list[Group], bool]] = {}

    @summed
    def counts(self, client: Client) -> Tree:
        groups, left_out = self._groups(client)
        found = {
            "rows": [group.rows for group in groups],
            "left_out": left_out,
            "present": [[len(own.values) for own in group.numbers] for group in groups],
            "sums": [[own.values.sum() for own in group.numbers] for group in groups],
            "changed": [[own.changed for own in group.numbers] for group in groups],
        }
        for place, at in enumerate(self._chosen.categorical):
            found[f"levels/{at}"] = [group.levels[place] for group in groups]
        return found

    @summed
    def squares(self, client: Client) -> Tree:
        """The sum of squared distances from each point."""
        return self._at_points(client, lambda own, at: np.square(own.values - at[:, None]).sum(1))

    @summed
    def below(self, client: Client) -> Tree:
        """How many values lie below each point."""
        return self._at_points(client, lambda own, at: np.searchsorted(own.ranked, at))

    def _at_points(self, client: Client, of: Callable[[Numbers, np.ndarray], np.ndarray]) -> Tree:
        """By group and column: at the group's points in the payload, and then at the site's."""
        groups, asked = self._groups(client)[0], client.payload
        own = asked["by_site"][asked["site_of"][client.id]]
        points = np.concatenate([asked["by_group"], np.stack([own] * len(groups))], axis=2)
        pairs = zip(groups, points, strict=True)
        return {"at_points": [[*map(of, group.numbers, row)] for group, row in pairs]}

    def _groups(self, client: Client) -> tuple[list[Group], bool]:
        """One for each slot of `by`, and whether rows were left out for being in too rare a one."""
        if client.id not in self._kept:
            table, chosen = self.table(client.id), self._chosen
            people = np.arange(len(table)) if table.people is None else table.people
            group, left_out = np.zeros(len(table), np.int64), np.zeros(len(table), bool)
            if chosen.by is not None:
                found = _slots(table, chosen.by)
                group, left_out = pool_rare(found, chosen.groups, people, self._rules)
            rows = [np.flatnonzero((group == slot) & ~left_out) for slot in range(chosen.groups)]
            groups = [self._group(table.take(own), people[own]) for own in rows]
            self._kept[client.id] = groups, bool(left_out.any())
        return self._kept[client.id]

    def _group(self, table: Table, people: np.ndarray) -> Group:
        rules, chosen = self._rules, self._chosen
        levels = [
            level_counts(_slots(table, at), slots(table.columns[at]), people, rules)
            for at in chosen.categorical
        ]
        numbers = [coarse_numbers(table.values[:, at], people, rules) for at in chosen.numeric]
        return Group(len(table), levels, numbers)

    def _few_values(self, table: Table) -> dict[str, list[float]]:
        """For each column of numbers that could be levels, the values that enough people share."""
        by, found = find_names([self.experiment.describe.by or ""], table.names)[0], {}
        for at, column in enumerate(table.columns):
            if column.categories or column.notation in DATES:
                continue
            values = table.values_at(at)
            distinct = np.unique(values[~np.isnan(values)])
            if len(distinct) <= (MAX_GROUPS if at == by else FEW_VALUES):
                place = np.where(np.isnan(values), -1, np.searchsorted(distinct, values))
                people = headcount(place, len(distinct), table.people)
                found[column.name] = distinct[people >= self._rules.min_count].tolist()
        return found


def _slots(table: Table, at: int) -> np.ndarray:
    codes, size = table.values[:, at], slots(table.columns[at])
    return np.select([np.isnan(codes), codes == OTHER], [size - 1, size - 2], codes).astype(
        np.int64
    )


def _keep_only_names(census: Tree) -> None:
    """A census count less the groups' counts could be a small one. It would also pass the masks."""
    inputs, census["rows"] = census["inputs"], 0
    inputs["moments"] = np.stack([inputs["moments"][0] > 0, *np.zeros_like(inputs["moments"][1:])])
    inputs.pop("sparse_sums", None)
    for told in inputs["text"].values():
        told["counts"] = dict.fromkeys(sorted(told["counts"]), 1)
