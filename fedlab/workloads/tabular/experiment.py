"""The settings of a workload that computes on its clients' tables as they are."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import model_validator

from fedlab.core import (
    DataSource,
    Experiment,
    InputError,
    Partitioner,
    TableSource,
    default_table,
    natural_clients,
)
from fedlab.core.transform import SecureAggregation
from fedlab.data.source import counted_clients
from fedlab.protocol.config import table


class TabularExperiment(Experiment):
    """Its halves build on `TabularClients` and `TabularServer`. Every client takes part.

    A subclass that overrides `defaults` adds to what `super().defaults(raw)` returns.
    """

    adjustable: ClassVar[tuple[str, ...]] = (*Experiment.adjustable, "data.path", "data.test_path")

    predicts: ClassVar[bool] = False
    """Whether the data needs a label, and holds out test rows by default. If not, all rows count
    unless the user holds some out, and a label is a column like any other."""
    takes_arrays: ClassVar[bool] = False
    """Whether a row may be an array, such as an image. Its client half then has no `table`."""

    data: DataSource = default_table()
    clients: Partitioner = default_table()
    secure_aggregation: SecureAggregation | None = None
    """Masks that let the server learn only sums over all clients."""

    @classmethod
    def defaults(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        if cls.predicts:
            return natural_clients(raw)
        with suppress(InputError):  # validation reports it, with the key
            if issubclass(DataSource.chosen_by(table(raw, "data"))[1], TableSource):
                found = counted_clients(raw, TableSource.with_optional_labels)
                if not (found or {"clients", "secure_aggregation"} & raw.keys()):
                    # Random shares of a file would be reported as sites, and be Cox's strata.
                    found = {"clients": {"count": 1}}
                return found | {"data": {"test_fraction": 0.0}}
        return {}

    @model_validator(mode="after")
    def _every_row_counts_once(self) -> Self:
        if not isinstance(self.data, TableSource):
            raise ValueError(f"{self.workload} needs a table, and '{self.data.name}' is none.")
        if self.clients.overlapping:
            raise ValueError(
                f"clients.partition: under '{self.clients.partition}' a row would count once for "
                "each client. Choose another partition."
            )
        if self.clients.per_round not in (None, self.clients.count):
            raise ValueError(f"{self.workload} needs every client. Remove clients.per_round.")
        if self.secure_aggregation and self.clients.count < 2:
            raise ValueError("[secure_aggregation] needs at least 2 clients.")
        return self

    @property
    def population(self) -> int:
        return self.clients.count

    @property
    def source(self) -> TableSource:
        assert isinstance(self.data, TableSource)
        return self.data if self.predicts else self.data.with_optional_labels()
