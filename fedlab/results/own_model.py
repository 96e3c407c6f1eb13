"""A finished run's model that is no PyTorch module. Its workload names the class that reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from fedlab.core import DataSource, Experiment, InputError, Metrics, Node, Schema, Task, suggest
from fedlab.data.source import ClientData
from fedlab.plugins import registry
from fedlab.protocol.config import load_experiment
from fedlab.protocol.run_folder import RunFolder


class StoredModel(ABC):
    schema: Schema

    def __init__(self, run: RunFolder, experiment: Any) -> None:
        if run.read_summary().get("status") != "finished":
            raise InputError(f"the run in {run.path} is not finished. Run `fedlab resume` first.")
        self.run, self.experiment = run, experiment
        self.source: DataSource = experiment.data

    def client_named(self, name: str | int | None) -> int | None:
        return client_named(name, self.schema.client_names, self.experiment.population)


class TableModel(StoredModel):
    """For `predict` and `evaluate`: a model that reads a table's columns as they are."""

    @abstractmethod
    def predictions(
        self, rows: Any, client: int | None, warn: Callable[[str], None]
    ) -> dict[str, np.ndarray]:
        """The columns that `fedlab predict` writes, for a file or a data frame."""

    @abstractmethod
    def scores(
        self, file: str | PathLike[str], client: int | None, warn: Callable[[str], None]
    ) -> tuple[Metrics, int]:
        """The test metrics on a file, and the number of its rows that count."""


class OwnModel(StoredModel):
    """What `predict`, `evaluate`, `export` and `compare` need. All clients share the one model.

    The workload must give the model of the pooled rows, however they are dealt.
    """

    task: Task

    @abstractmethod
    def outputs(self, inputs: Any, client: int | None = None, rows: Tensor | None = None) -> Tensor:
        """What the task takes, for all of the schema's encoded `inputs` or for these rows."""

    @abstractmethod
    def alone(self) -> Self:
        """Its `outputs` for a client are those of a model of that client's rows alone."""

    @abstractmethod
    def export(self, folder: Path) -> Any:
        """Write its files, and return their `Description`."""

    def open_data(self, node: Node) -> ClientData:
        return self.source.open(self.experiment.clients, self.experiment.seed, node)


def own_model(
    folder: str | PathLike[str],
    prune_blocks: float | None = None,
    site: str | PathLike[str] | None = None,
) -> OwnModel | None:
    """None if the run's workload has no such model."""
    return _opened(lambda experiment: experiment.own_model, folder, prune_blocks, site)


def table_model(
    folder: str | PathLike[str], prune_blocks: float | None, site: str | PathLike[str] | None
) -> TableModel | None:
    """None if the run's workload has no such model."""
    return _opened(lambda experiment: experiment.table_model, folder, prune_blocks, site)


def _opened(
    hook: Callable[[Experiment], str | None],
    folder: str | PathLike[str],
    prune_blocks: float | None,
    site: str | PathLike[str] | None,
) -> Any:
    run = RunFolder.open(folder)
    experiment = load_experiment(run.config)
    if (name := hook(experiment)) is None:
        return None
    if prune_blocks is not None:
        raise InputError(f"--prune-blocks: a model of {experiment.workload} has no blocks.")
    own = registry.load(name)(run, experiment)
    if site is not None:
        own.source = own.source._for_site(str(site))
    return own


def client_named(name: str | int | None, names: list[str], population: int) -> int | None:
    """A client by its name or its number. None stands for the global model."""
    if isinstance(name, str) and name in names:
        return names.index(name)
    if name is None or (str(name).isdecimal() and int(name) < population):
        return None if name is None else int(name)
    hint = suggest(str(name), names) if names else f"They go from 0 to {population - 1}."
    raise InputError(f"there is no client '{name}'. {hint}")
