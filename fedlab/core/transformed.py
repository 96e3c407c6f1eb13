"""The tables of an experiment that hold transforms."""

from typing import Any, ClassVar, Self, cast

from pydantic import model_validator

from fedlab.base.errors import InputError

from .transform import (
    Aggregator,
    Attack,
    Compression,
    Privacy,
    Sampler,
    SecureAggregation,
    transforms_of,
)
from .workload import Experiment


class TransformedExperiment(Experiment):
    """An experiment whose uploads may be attacked, made private, compressed and masked."""

    transformable: ClassVar[tuple[str, ...]] = (
        "fedlab.clients.supervised:SupervisedClients",
        "fedlab.clients.bandit.agents:Agents",
        "fedlab.clients.bandit.replay:Replay",
    )
    """Client halves whose every upload goes through the transforms."""

    sampler: Sampler | None = None
    """How a cohort is drawn. By default, clients.per_round of them, uniformly."""
    attack: Attack | None = None
    """Simulated faulty clients."""
    privacy: Privacy | None = None
    """Differential privacy."""
    compression: Compression | None = None
    """A smaller wire form for uploads."""
    secure_aggregation: SecureAggregation | None = None
    """Masks that let the server learn only the sum of the uploads."""
    aggregator: Aggregator | None = None
    """A robust rule in place of the mean."""

    @model_validator(mode="after")
    def _adjusted(self) -> Self:
        for key, transform in transforms_of(self).items():
            if self.client_half not in self.transformable:
                raise InputError(f"[{key}] does not reach what this workload's clients send.")
            vars(self).update(transform.adjust(cast(Any, self)))
        return self
