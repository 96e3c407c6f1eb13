"""Reads an app's messages: their round, their metrics, their arrays and their failures."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from torch import Tensor

_WEIGHTS = ("num-examples", "num_examples")
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")
_LEGACY_STATUSES = ("fitres.status", "evaluateres.status")


def category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


def stated_round(message: Message) -> str | None:
    """Flower's strategies state it in the config, and its legacy server as the group."""
    for record in message.content.values():
        if isinstance(record, ConfigRecord) and "server-round" in record:
            return str(record["server-round"])
    return message.metadata.group_id if message.metadata.group_id.isdecimal() else None


def failure(reply: Message) -> str | None:
    if reply.has_error():
        return reply.error.reason or f"error {reply.error.code}"
    for name in _LEGACY_STATUSES:
        status: Any = reply.content.get(name)
        if status and status.get("code"):
            return str(status.get("message"))
    return None


def weighted_metrics(reply: Message) -> tuple[dict[str, float], float]:
    """A reply's numbers, named for the kind of message, and the weight of each."""
    found: list[tuple[str, str, Any]] = [
        (name, key, value)
        for name, record in reply.content.items()
        if isinstance(record, MetricRecord) or name in _LEGACY_METRICS
        for key, value in record.items()
        if isinstance(value, int | float)
    ]
    weight = next((value for _, key, value in found if key in _WEIGHTS), 1)
    uses = Counter(key for _, key, _ in found)
    metrics = {
        key if uses[key] == 1 else f"{name}_{key}": value
        for name, key, value in found
        if key not in _WEIGHTS
    }
    kind, _, action = reply.metadata.message_type.partition(".")
    words = ["eval" if kind == "evaluate" else kind, *([action] if action else [])]
    return prefixed("_".join(words), metrics), weight


def prefixed(prefix: str, metrics: Mapping[str, Any]) -> dict[str, float]:
    """`loss` and `train_loss` are both `train_loss`, unless the two stand side by side."""
    named = {}
    for key, value in metrics.items():
        if isinstance(value, int | float):
            rest = key.removeprefix(f"{prefix}_")
            named[f"{prefix}_{key if rest in metrics else rest}"] = float(value)
    return named


def array_bytes(message: Message) -> int:
    return sum(len(array.data) for record in _arrays(message) for array in record.values())


def shared_arrays(messages: list[Message]) -> ArrayRecord | None:
    """The one record of arrays that all these messages hold, if there is such a one."""
    first, *others = (_arrays(message) for message in messages)
    if len(first) != 1 or any(_bytes(own) != _bytes(first) for own in others):
        return None
    return ArrayRecord(dict(first[0]))  # a copy: the app may go on to change its own


def as_tensors(arrays: ArrayRecord) -> dict[str, Tensor]:
    """Empty unless all are arrays of numbers. An app may send trees or text in them."""
    try:
        return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
    except (TypeError, ValueError, EOFError):
        return {}


def _arrays(message: Message) -> list[ArrayRecord]:
    records = message.content.values() if message.has_content() else ()
    return [record for record in records if isinstance(record, ArrayRecord)]


def _bytes(records: list[ArrayRecord]) -> list[tuple[str, bytes]]:
    return [(name, array.data) for record in records for name, array in record.items()]
