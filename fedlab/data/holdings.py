"""A table's rows once they are split and dealt: who holds which, and for what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError

from .census import take_census
from .labels import UnknownClass
from .rows import Pool, Rows
from .schema import Schema
from .sensitive import memberships
from .source import ClientData
from .splits import TEST, TRAIN, VALIDATION
from .table import Table


@dataclass
class TableData(ClientData):
    tables: list[Table]
    """The training, validation and test rows."""
    owners: list[np.ndarray]
    """The client of each of those rows."""
    count: int
    client_names: dict[int, str]
    overlapping: bool = False
    standardize: bool = True
    min_count: int = 1
    terms: dict[str, Any] = field(default_factory=dict)
    """What else the server needs to know to agree on a schema."""
    augment: Callable[[Any, np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        self._sizes = [np.bincount(own, minlength=self.count) for own in self.owners]

    def census(self, shard: range) -> Tree:
        own = np.flatnonzero(self.owners[TRAIN] % shard.step == shard.start)
        census = take_census(self.tables[TRAIN].take(own), self.standardize, self.min_count)
        names = {client: name for client, name in self.client_names.items() if client in shard}
        return census | self.terms | {"clients": names}

    def prepare(self, schema: Schema) -> None:
        self._pools = [
            Pool(
                self._encode(table, schema),
                np.argsort(owners, kind="stable"),
                np.cumsum(sizes) - sizes,
                sizes,
            )
            for table, owners, sizes in zip(self.tables, self.owners, self._sizes, strict=True)
        ]
        if schema.task == "classification" and len(schema.outputs) < 2:
            raise InputError(f"'{schema.labels[0]}' has one class only. Check data.label.")
        train = self._pools[TRAIN]
        train.rows.augment = self.augment
        if self.overlapping:
            train.starts = np.zeros_like(train.starts)
            train.sizes = self.sizes(np.arange(self.count))

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        if self.overlapping:
            return np.full(len(clients), len(self.tables[TRAIN]))
        return self._sizes[TRAIN][clients]

    def testers(self, shard: range) -> list[int]:
        return self._holders(TEST, shard)

    def validators(self, shard: range) -> list[int]:
        return self._holders(VALIDATION, shard)

    def train(self, clients: Sequence[int]) -> Pool:
        return self._pools[TRAIN].of(list(clients))

    def validation(self, clients: Sequence[int]) -> Pool:
        return self._reportable(VALIDATION).of(list(clients))

    def test(self, clients: Sequence[int]) -> Pool:
        return self._reportable(TEST).of(list(clients))

    def whole(self) -> tuple[Pool, Pool]:
        return self._pools[TRAIN], self._reportable(TEST)

    def _holders(self, part: int, shard: range) -> list[int]:
        enough = np.flatnonzero(self._sizes[part] >= self.min_count)
        return [client for client in enough.tolist() if client in shard]

    def _reportable(self, part: int) -> Pool:
        """A score over too few rows is a statistic too, so they are not there to be asked for."""
        pool = self._pools[part]
        sizes = pool.sizes * (pool.sizes >= self.min_count) if self.min_count > 1 else pool.sizes
        return Pool(pool.rows, pool.members, pool.starts, sizes)

    def _encode(self, table: Table, schema: Schema) -> Rows:
        try:
            groups = memberships(table, schema.sensitive)
            return Rows(schema.encode_inputs(table), schema.encode_targets(table), sensitive=groups)
        except UnknownClass:
            if self.min_count == 1:
                raise
            raise InputError(
                f"{table.source} holds a class that is too rare for any site to report. "
                "List all classes in data.class_names."
            ) from None
