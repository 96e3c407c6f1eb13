"""The settings that every workload with gradient training shares."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from fedlab.base.errors import InputError

from . import registry
from .clock import Clock
from .config import merge, table
from .data.partition import Partitioner
from .data.schema import Schema
from .data.source import DataSource, natural_clients
from .metrics.metric import MetricList, Penalty
from .models.model import Model
from .scoring import EarlyStopping, Evaluation
from .strategy import ServerOptimizer, Strategy
from .tasks import Task
from .train import Train
from .transformed import TransformedExperiment
from .workload import Experiment


def default_table() -> Any:
    return Field(default_factory=dict, validate_default=True)


class LearningExperiment(TransformedExperiment):
    """An experiment in which a strategy trains a model."""

    adjustable: ClassVar[tuple[str, ...]] = (
        *Experiment.adjustable,
        "data.path",
        "data.test_path",
        "clock.max_seconds",
    )

    clients: Partitioner = default_table()
    model: Model = default_table()
    train: Train = default_table()
    strategy: Strategy = default_table()
    server_optimizer: ServerOptimizer = default_table()
    clock: Clock | None = None
    """Simulated time, with slow and absent clients."""

    @model_validator(mode="after")
    def _clock_fits(self) -> Self:
        if self.clock:
            halves = SupervisedExperiment.server_half, SupervisedExperiment.client_half
            if (self.server_half, self.client_half) != halves:
                raise InputError(
                    "[clock] times supervised training, but this workload's rounds hold other "
                    "work, whose duration it does not know."
                )
            self.clock.check(self)
        return self

    @classmethod
    def defaults(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        return {"server_optimizer": server_optimizer_defaults(raw)} | natural_clients(raw)

    @property
    def population(self) -> int:
        return self.clients.count


def server_optimizer_defaults(raw: Mapping[str, Any]) -> dict[str, Any]:
    """What the strategy proposes, unless the user names another optimizer."""
    try:
        proposed = Strategy.chosen_by(table(raw, "strategy"))[1].server_optimizer
    except InputError:
        proposed = Strategy.server_optimizer  # validation reports it, with the key
    name = table(raw, "server_optimizer").get("name", proposed["name"])
    return merge(proposed, {}) if name == proposed["name"] else {"name": name}


class SupervisedExperiment(LearningExperiment):
    """Clients learn one task from labelled rows."""

    server_half: ClassVar[Any] = "fedlab.server.supervised:SupervisedServer"
    client_half: ClassVar[Any] = "fedlab.clients.supervised:SupervisedClients"
    headline: ClassVar[tuple[str, ...]] = ("test_accuracy", "test_loss", "epsilon")

    data: DataSource = default_table()
    task: Task | None = None
    """The loss and the metrics. By default they follow from the labels."""
    evaluation: Evaluation = default_table()
    early_stopping: EarlyStopping | None = None
    metrics: MetricList = []  # noqa: RUF012 (pydantic copies defaults)
    """More metrics, each a name or a table."""
    penalty: Penalty | None = None
    """A term to add to the training loss."""

    @classmethod
    def defaults(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        found = super().defaults(raw)
        with suppress(InputError):  # validation reports it, with the key
            if task := getattr(Model.chosen_by(table(raw, "model"))[1], "default_task", None):
                found["task"] = {"name": task}
        return found

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.metrics and self.evaluation.pooled == "never":
            raise ValueError("metrics are pooled, but evaluation.pooled is never. Remove one.")
        if self.penalty and self.privacy:
            raise ValueError(
                "[penalty] and [privacy] cannot work together: a penalty reads sums over rows "
                "that no noise covers."
            )
        if self.penalty and self.penalty.scope == "global" and self.secure_aggregation:
            raise ValueError(
                "[penalty] needs each client's sums, which [secure_aggregation] does not mask. "
                "Set penalty.scope=local."
            )
        return self

    @property
    def may_tally(self) -> bool:
        """Whether clients may send sums over their training rows, without noise or masks."""
        return not (self.privacy or self.secure_aggregation)

    def task_for(self, schema: Schema) -> Task:
        task = self.task or registry.find("task", schema.task)(name=schema.task)
        return task.fitted(schema)
