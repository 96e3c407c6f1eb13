"""Which clients are faulty, and the two things that they can alter: updates and rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from fedlab.core import (
    Attack,
    InputError,
    LearningExperiment,
    Pool,
    Property,
    Rows,
    Scene,
    Settings,
    Tensors,
    Uploads,
)

from ..vectors import delta_of


class Faulty(Attack):
    """The same clients are faulty throughout. They report their true number of rows."""

    fraction: float = Field(0.2, ge=0, le=1)
    """The share of clients that are faulty: those with the lowest ids."""
    clients: list[Annotated[int, Field(ge=0)]] | None = None
    """In place of fraction: their ids."""
    start: int = Field(1, ge=1)
    """They are honest before this round."""

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if self.clients is not None and self.fraction != Faulty.model_fields["fraction"].default:
            raise ValueError("clients replaces fraction. Set only one of them.")
        return self

    def adjust(self, experiment: LearningExperiment) -> dict[str, Settings]:
        count = experiment.clients.count
        if self.clients and max(self.clients) >= count:
            raise InputError(
                f"attack.clients: there is no client {max(self.clients)}. Ids end at {count - 1}."
            )
        return {}

    def needs(self) -> dict[str, str]:
        return super().needs() | {Property.DELTA: f"{self.name} works on the model's change"}

    def faulty(self, clients: Sequence[int], round: int, scene: Scene) -> np.ndarray:
        """Whether each of these clients attacks in this round."""
        if self.clients is not None:
            return np.isin(clients, self.clients) & (round >= self.start)
        count = int(self.fraction * scene.experiment.clients.count + 0.5)
        return (np.asarray(clients) < max(count, self.fraction > 0)) & (round >= self.start)

    def among(self, uploads: Uploads) -> np.ndarray:
        return self.faulty(uploads.clients, uploads.round, uploads.scene)

    def multiply(self, uploads: Uploads, factor: float | np.ndarray) -> None:
        """Scale the faulty clients' changes to the model."""
        factors = torch.from_numpy(np.where(self.among(uploads), factor, 1.0))
        uploads.values = Tensors(uploads.values | delta_of(uploads.values) * factors)


def own_copy(pool: Pool, alter: Callable[[Any, np.ndarray], Any] | None = None) -> Pool:
    """One client's rows after the other's, with targets that may be overwritten.

    Clients may share rows, and an honest one must not see what a faulty one did to them.
    `alter` gets each batch of inputs, and their numbers in the copy.
    """
    rows, numbers = pool.rows, pool.row_numbers()
    observed = None if rows.observed is None else rows.observed[numbers]
    kind = _LazyCopy if rows.collated else Rows
    copy = kind(_Inputs(rows, numbers, alter), rows.targets[numbers], observed, rows.augment)
    copy.form = rows.form
    return Pool.consecutive(copy, pool.sizes)


@dataclass
class _Inputs:
    source: Rows
    numbers: np.ndarray
    alter: Callable[[Any, np.ndarray], Tensor] | None
    streams: Callable[[], np.ndarray] | None = None

    def __getitem__(self, index: np.ndarray) -> Any:
        numbers = torch.from_numpy(self.numbers[index])
        batch = (
            self.source.draw(numbers, self.streams) if self.streams else self.source.take(numbers)
        )
        return self.alter(batch.inputs, index) if self.alter else batch.inputs


class _LazyCopy(Rows):
    """A faulty client's random transforms are drawn at each read, as an honest one's are."""

    collated = True

    def draw(self, index: Tensor, streams: Callable[[], np.ndarray]) -> Rows:
        return replace(self, inputs=replace(self.inputs, streams=streams)).take(index)
