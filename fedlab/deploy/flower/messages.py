"""How a message crosses HTTP.

Flower sends a header, and then five or more objects, each of which takes one call to upload and
one to download. Its header has a field for the content too. A small message travels whole in it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flwr.app import Message
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_utils as transfer

MAX_INLINE_BYTES = 1 << 20
AWAIT_REPLIES = "/v1/runtime/await-replies"
"""The one call that fedlab's SuperLink has and Flower's has not."""


@dataclass
class Outgoing:
    header: message_pb2.Message
    tree: message_pb2.ObjectTree
    parts: dict[str, objects.InflatableObject]
    message: Message


def outgoing(message: Message) -> Outgoing:
    """It also gives the message its id."""
    with objects.no_object_id_recompute():
        vars(message.metadata)["_message_id"] = message.object_id
        inline = size_of(message) <= MAX_INLINE_BYTES
        return Outgoing(
            message_to_proto(message if inline else remove_content_from_message(message)),
            objects.get_object_tree(message),
            objects.get_all_nested_objects(message),
            message,
        )


def size_of(message: Message) -> int:
    records = message.content.values() if message.has_content() else ()
    return sum(record.count_bytes() for record in records)


def is_whole(header: Message) -> bool:
    return header.has_error() or len(header.content) > 0


def empty(message: Message) -> None:
    """Flower's records refer to themselves, and would fill the memory between two collections."""
    if message.has_content() and "fedlab" in message.content:  # another app may keep its records
        message.content["fedlab"].clear()


def upload(
    messages: Iterable[Outgoing], wanted: Iterable[str], push: Callable[[str, bytes], None]
) -> None:
    """The objects that the SuperLink has asked for."""
    if names := set(wanted):
        parts = {name: part for message in messages for name, part in message.parts.items()}
        transfer.push_objects(parts, push, object_ids_to_push=names)


def download(
    header: message_pb2.Message,
    tree: message_pb2.ObjectTree,
    pull: Callable[[str], bytes],
    confirm: Callable[[str], None],
) -> Message:
    """Raises ValueError if the objects are gone, or do not make a message."""
    message = message_from_proto(header)
    if is_whole(message):
        return message
    try:
        whole = transfer.pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message)
        return make_message(message.metadata, content=whole.content)
    except (transfer.ObjectPullError, LookupError, TypeError) as error:
        raise ValueError("the message cannot be put together") from error
