"""The settings of `fedlab deploy evaluate`. It is a run like any other, to a site's rules."""

import hashlib
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from fedlab.base.codec import pack
from fedlab.core import (
    Experiment,
    FilePath,
    Partitioner,
    Settings,
    TableSource,
    Tree,
    default_table,
)


class ExternalValidation(Experiment):
    """Real sites score a finished run's model. `fedlab deploy evaluate` writes these settings."""

    server_half: ClassVar[Any] = "fedlab.server.validation.half:ValidationServer"
    client_half: ClassVar[Any] = "fedlab.clients.validation.half:ValidationClients"
    headline: ClassVar[tuple[str, ...]] = ("test_auroc", "test_accuracy", "test_rmse")

    rounds: Literal[1] = 1
    """Nothing trains."""
    run: FilePath
    """The finished run's folder, which is only read."""
    model_hash: str
    """The SHA-256 of the model that is sent, so that a site approves this model and no other."""
    trained: Experiment
    """The settings of that run."""
    clients: Partitioner = default_table()

    @model_validator(mode="after")
    def _has_a_model_of_tables(self) -> Self:
        trained = self.trained
        if not (trained.predictor and isinstance(trained.parts().get("data"), TableSource)):
            raise ValueError(f"this {trained.workload} run leaves no model for a site's own file.")
        return self

    @property
    def population(self) -> int:
        return self.clients.count

    def parts(self) -> dict[str, Settings]:
        """With the data source, by which a site judges whether the run can keep its rules."""
        return super().parts() | {"data": self.trained.parts()["data"]}


def hash_of(model: Tree) -> str:
    return hashlib.sha256(pack(model)).hexdigest()
