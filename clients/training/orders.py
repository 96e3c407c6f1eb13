"""What a training call may set for all its clients, in its payload, or for one, in `each`."""

from dataclasses import dataclass
from typing import Any

from fedlab.base.errors import InputError
from fedlab.core.workload import Request

_TRAIN_KEYS = {"lr", "momentum", "weight_decay", "epochs", "batch_size", "steps"}


@dataclass(frozen=True)
class Orders:
    """Clients with equal orders can share a stack."""

    train: tuple[tuple[str, Any], ...] = ()
    """Keys of [train] with other values."""
    dropout: float | None = None

    @classmethod
    def of(cls, request: Request, client: int) -> "Orders":
        shared, own = request.payload, _own(request, client)
        train = shared.get("train", {}) | own.get("train", {})
        if unknown := train.keys() - _TRAIN_KEYS:
            raise InputError(f"a call cannot change train.{min(unknown)}.")
        return cls(tuple(sorted(train.items())), own.get("dropout", shared.get("dropout")))


def work_of(request: Request, client: int) -> float:
    """The share of its steps that the client takes."""
    return min(_own(request, client).get("work", 1.0), 1.0)


def asks_for_validation(request: Request, client: int) -> bool:
    """Whether the client is to score the model that it has just trained."""
    return bool(_own(request, client).get("validate"))


def _own(request: Request, client: int) -> dict[str, Any]:
    own = request.each.get(client)
    return own if isinstance(own, dict) else {}
