"""The [train] table."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch.optim import Optimizer, lr_scheduler

from fedlab.base.errors import InputError, suggest

from . import registry
from .settings import Settings, plugin_name


class Train(Settings):
    """How a client trains in one round."""

    lr: float = Field(0.1, gt=0)
    """The local learning rate."""
    batch_size: int = Field(32, ge=0)
    """Rows per step; 0 takes all of a client's rows."""
    epochs: int = Field(1, ge=1)
    """Shuffled passes over the client's rows."""
    steps: int | None = Field(None, ge=1)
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
    def _exists(cls, name: Any, field: Any) -> Any:
        if isinstance(name := plugin_name(name), str):
            (_optimizer_class if field.field_name == "optimizer" else _schedule_class)(name)
        return name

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
        return not self.options and _optimizer_class(self.optimizer) is torch.optim.SGD

    def rules_out(self) -> dict[str, str]:
        carried = "train.keep_optimizer carries the optimizer's state over"
        found = dict.fromkeys(("sgd", "descents"), carried) if self.keep_optimizer else {}
        options = " with options" if self.options else ""
        return (
            found if self.is_sgd else found | {"sgd": f"the optimizer is {self.optimizer}{options}"}
        )

    def build_optimizer(self, parameters: Any) -> Optimizer:
        chosen = _optimizer_class(self.optimizer)
        arguments: dict[str, Any] = {"momentum": self.momentum} if self.momentum else {}
        if self.weight_decay or "weight_decay" in inspect.signature(chosen).parameters:
            arguments["weight_decay"] = self.weight_decay
        return chosen(parameters, lr=self.lr, **arguments, **self.options or {})

    def rate_factors(self) -> Iterator[float]:
        """What the schedule multiplies the rate by, in round 1, 2, ..."""
        optimizer = self.build_optimizer([torch.zeros(2, 2, requires_grad=True)])
        options = self.schedule_options or {}
        schedule = _schedule_class(self.schedule)(optimizer, **options) if self.schedule else None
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


def _subclasses(module: Any, base: type) -> dict[str, type]:
    found = {name: item for name, item in vars(module).items() if isinstance(item, type)}
    concrete = {name: item for name, item in found.items() if base in item.__mro__[1:]}
    return {name.lower(): item for name, item in concrete.items() if not name.startswith("_")}


_OPTIMIZERS = _subclasses(torch.optim, Optimizer)
_SCHEDULES = _subclasses(lr_scheduler, lr_scheduler.LRScheduler)


def _optimizer_class(name: str) -> Any:
    known = {*_OPTIMIZERS, *registry.names("optimizer")}
    if ":" not in name and name not in known and name.lower() not in known:
        raise InputError(f"there is no optimizer named '{name}'. {suggest(name, known)}")
    return _OPTIMIZERS.get(name.lower()) or registry.find("optimizer", name)


def _schedule_class(name: str) -> Any:
    if ":" in name:
        return registry.load(name)
    if found := _SCHEDULES.get(name.lower()) or _SCHEDULES.get(f"{name.lower()}lr"):
        return found
    raise InputError(f"there is no schedule named '{name}'. {suggest(name, _SCHEDULES)}")
