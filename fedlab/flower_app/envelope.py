"""One message of an engine carries the records of many of the app's messages.

Each record is copied on its way in, so no two parties ever hold the same one.
"""

from collections import defaultdict
from typing import Any

from flwr.app import Array, Message, RecordDict


def enclose(envelope: Message, label: str, records: RecordDict) -> None:
    content = envelope.content
    for name, record in records.items():
        content[f"{label}/{name}"] = _copy(record)


def enclosed(envelope: Message) -> dict[str, RecordDict]:
    """By label. One under which nothing was enclosed has an empty `RecordDict`."""
    found: dict[str, RecordDict] = defaultdict(RecordDict)
    for key, record in envelope.content.items():
        label, slash, name = key.partition("/")
        if slash:
            found[label][name] = record
    return found


def _copy(record: Any) -> Any:
    copy = record.copy()
    for name, value in record.items():
        if type(value) is list:
            copy[name] = list(value)
        elif isinstance(value, Array):
            copy[name] = _same_array(value)
    return copy


def _same_array(array: Array) -> Array:
    """Bytes cannot change, so copies share them. The constructor's checks would take longer."""
    copy = Array.__new__(Array)
    vars(copy).update(dtype=array.dtype, shape=array.shape, stype=array.stype, data=array.data)
    return copy
