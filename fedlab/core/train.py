"""The [train] table."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch.optim import Optimizer

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError
from fedlab.plugins import registry
from fedlab.plugins.compatibility import Property
from fedlab.plugins.settings import Settings, plugin_name
from fedlab.protocol.workload import Request

MAX_STEPS = 1 << 20
MAX_ROW_VISITS = 1 << 28
"""By one client in one round, whose batches are all drawn before its first step."""
MAX_TRIED_ROUNDS = 100_000


class Train(Settings):
    """How a client trains in one round."""

    lr: float = Field(0.1, gt=0)
    """The local learning rate."""
    batch_size: int = Field(32, ge=0)
    """Rows per step; 0 takes all of a client's rows."""
    epochs: int = Field(1, ge=1, le=MAX_STEPS)
    """Shuffled passes over the client's rows."""
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    """In place of epochs: this many steps, on batches drawn with replacement."""
    optimizer: str = "sgd"
    """Any class of torch.optim, or a plug-in."""
    keep_optimizer: bool = False
    """Each client keeps its optimizer's state between rounds. Otherwise it starts afresh."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """The momentum, for an optimizer that has one."""
    weight_decay: float = Field(0.0, ge=0)
    """The optimizer's weight decay."""
    options: dict[str, Any] | None = None
    """Other arguments of the optimizer, such as {betas = [0.9, 0.95]}."""
    schedule: str | None = None
    """Any class of torch.optim.lr_scheduler, such as StepLR. It steps once a round."""
    schedule_options: dict[str, Any] | None = None
    """The arguments of the schedule, such as {step_size = 10}."""
    precision: Literal["float32", "bf16"] = "float32"
    """bf16 multiplies matrices in bfloat16. Weights stay in float32."""
    trainer: Literal["auto", "plain"] = "auto"
    """`auto` trains many clients at once wherever that is exact."""

    @field_validator("optimizer", "schedule", mode="before")
    @classmethod
    def _short_name(cls, name: Any, info: Any) -> Any:
        """PyTorch's names are found in any letter case, and a schedule's without its LR."""
        if not isinstance(name := plugin_name(name), str):
            return name
        kind = info.field_name
        known = {known.lower(): known for known in registry.names(kind)}
        name = known.get(name.lower()) or known.get(f"{name.lower()}lr", name)
        registry.find(kind, name)
        return registry.short_name(kind, name)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs > 1:
            raise ValueError("steps replaces epochs. Set only one of them.")
        if self.schedule_options and not self.schedule:
            raise ValueError("schedule_options needs a schedule.")
        if repeated := {"lr", "momentum", "weight_decay"} & {*(self.options or ())}:
            raise ValueError(f"set train.{min(repeated)} itself, not in options.")
        if not self.is_sgd or self.schedule:  # PyTorch takes a second to build its first optimizer
            try:
                factors = self.rate_factors()
                next(factors), next(factors)
            except Exception as error:  # a user's class may raise anything
                raise ValueError(f"the optimizer or schedule does not work: {error}") from error
        return self

    @property
    def is_sgd(self) -> bool:
        """Whether this is SGD with nothing but momentum and weight decay."""
        return not self.options and self.optimizer == "sgd"

    def rules_out(self) -> dict[str, str]:
        found: dict[str, str] = {}
        if self.keep_optimizer:
            carried = "train.keep_optimizer carries the optimizer's state over"
            lost = (
                Property.SGD,
                Property.DESCENTS,
                Property.ROW_GRADIENTS,
                Property.STATELESS_CLIENTS,
            )
            found = dict.fromkeys(lost, carried)
        if not self.is_sgd:
            options = " with options" if self.options else ""
            found[Property.SGD] = f"the optimizer is {self.optimizer}{options}"
            closure = inspect.signature(self._trial_optimizer().step).parameters.get("closure")
            if closure and closure.default is closure.empty:
                found[Property.ROW_GRADIENTS] = "the optimizer reads the loss, as LBFGS does"
        return found

    def check_rounds(self, rounds: int) -> list[str]:
        if not self.schedule:
            return []
        factors: list[float] = []
        try:
            for factor in islice(self.rate_factors(), min(rounds, MAX_TRIED_ROUNDS)):
                if not 0 <= factor < math.inf:
                    raise ValueError(f"the rate becomes {factor * self.lr}")
                factors.append(factor)
        except Exception as error:  # a user's class may raise anything
            raise InputError(
                f"train.schedule: {self.schedule} lasts for {len(factors)} of the {rounds} rounds "
                f"({error}). Lengthen it in train.schedule_options of a new run, or lower rounds."
            ) from error
        useful = max((round for round, factor in enumerate(factors, 1) if factor), default=0)
        if useful + 1 >= len(factors):
            return []
        return [
            f"train.schedule: {self.schedule} keeps the rate at 0 after round {useful}, "
            "so clients learn nothing more. Lengthen it in train.schedule_options."
        ]

    def check_rows(self, rows: int) -> None:
        """Refuse more work in a round than a client with this many rows could plan."""
        batch = min(self.batch_size or rows, rows)
        key, visits = (
            ("steps", self.steps * batch) if self.steps else ("epochs", self.epochs * rows)
        )
        if visits > max(MAX_ROW_VISITS, rows):
            raise InputError(
                f"train.{key}: a client would visit {visits:,} rows in a round, and the limit is "
                f"{MAX_ROW_VISITS:,}. Lower it, and raise rounds."
            )

    def build_optimizer(self, parameters: Any) -> Optimizer:
        chosen = registry.find("optimizer", self.optimizer)
        arguments: dict[str, Any] = {"momentum": self.momentum} if self.momentum else {}
        if self.weight_decay or "weight_decay" in inspect.signature(chosen).parameters:
            arguments["weight_decay"] = self.weight_decay
        return chosen(parameters, lr=self.lr, **arguments, **self.options or {})

    def rate_factors(self) -> Iterator[float]:
        """What the schedule multiplies the rate by, in round 1, 2, ..."""
        optimizer = self._trial_optimizer()
        options = self.schedule_options or {}
        schedule = (
            registry.find("schedule", self.schedule)(optimizer, **options)
            if self.schedule
            else None
        )
        while True:
            yield optimizer.param_groups[0]["lr"] / self.lr
            with warnings.catch_warnings(action="ignore"):  # that the optimizer never stepped
                if schedule:
                    schedule.step()

    def factor_by_round(self) -> Callable[[int], float]:
        """The same for any one round. A schedule can only be stepped, so it remembers."""
        known, coming = list[float](), self.rate_factors()

        def factor(round: int) -> float:
            known.extend(islice(coming, max(round - len(known), 0)))
            return known[round - 1]

        return factor

    def by_round(self) -> Callable[..., "Train"]:
        """A function from a round, and keys to change, to these settings at the scheduled rate."""
        factor = self.factor_by_round()

        def settings(round: int, /, **changes: Any) -> Train:
            if self.schedule:
                changes["lr"] = changes.get("lr", self.lr) * factor(round)
            return self.model_copy(update=changes) if changes else self

        return settings

    def _trial_optimizer(self) -> Optimizer:
        return self.build_optimizer([torch.zeros(2, 2, requires_grad=True)])


@dataclass(frozen=True)
class LocalOptions:
    """What a training call may set for one client. Its entry in `Call.each` is `to_tree()`."""

    train: Mapping[str, float] = field(default_factory=dict)
    """Other values for lr, momentum, weight_decay, epochs, batch_size or steps."""
    dropout: float | None = None
    """Another rate for all of the model's dropout layers."""
    work: float = 1.0
    """The share of its steps that the client takes."""
    validate: bool = False
    """Whether it scores the model that it has trained: `validation_loss` in `Reply.by_client`."""

    def __post_init__(self) -> None:
        changeable = {"lr", "momentum", "weight_decay", "epochs", "batch_size", "steps"}
        if unknown := self.train.keys() - changeable:
            raise InputError(f"a call cannot change train.{min(unknown)}.")

    def to_tree(self) -> Tree:
        return {"train": self.train, "dropout": self.dropout, "validate": self.validate} | (
            {"work": self.work} if self.work < 1 else {}
        )

    @classmethod
    def of(cls, request: Request, client: int) -> Self:
        """The payload may set `train` and `dropout` for all clients of the call."""
        shared, own = request.payload, request.each.get(client)
        own = own if isinstance(own, dict) else {}
        return cls(
            shared.get("train", {}) | own.get("train", {}),
            own.get("dropout", shared.get("dropout")),
            min(own.get("work", 1.0), 1.0),
            bool(own.get("validate")),
        )
