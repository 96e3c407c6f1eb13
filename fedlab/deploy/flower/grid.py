"""The calls of a ServerApp on fedlab's SuperLink."""

from collections.abc import Iterable, Iterator
from typing import Any

from flwr.app import Error, Message
from flwr.app.message import make_message
from flwr.common.constant import ErrorCode
from flwr.common.serde import metadata_from_proto
from flwr.proto import runtime_pb2
from flwr.serverapp import Grid
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.superlink.grid.http_grid import HttpGrid

from fedlab.base.errors import RunError

from . import messages
from .client import Refused

_BATCH_BYTES = 16 << 20


class SiteGrid(HttpGrid):
    """Flower's grid, with one call to ask all sites and one to hear from all of them."""

    def __init__(self, stock: Grid) -> None:
        vars(self).update(vars(stock))  # its connection, token and run
        self._replies: list[Message] = []

    def push_messages(self, requests: Iterable[Message]) -> list[str]:
        """An id for each, or "" if it was not taken. Large ones are built and sent one by one.

        It empties the requests, and the replies of the last exchange.
        """
        while self._replies:
            messages.empty(self._replies.pop())
        return [key for batch in _batches(requests) for key in self._push(batch)]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """It waits up to a second for all of these replies, and gives up on any other."""
        try:
            found = self._runtime_client._unary_unary(
                path=messages.AWAIT_REPLIES,
                rpc_method="/flwr.proto.Runtime/PullMessages",
                request=runtime_pb2.PullAppMessagesRequest(message_ids=message_ids),
                response_type=runtime_pb2.PullAppMessagesResponse,
            )
        except Refused as error:
            if error.response.status_code != 404:
                raise
            raise RunError(
                "the server runs an older fedlab. Start `fedlab deploy server` again."
            ) from None
        pairs = zip(found.messages_list, found.message_object_trees, strict=True)
        replies = [self._download(header, tree) for header, tree in pairs]
        self._replies += replies
        return replies

    def _push(self, batch: list[messages.Outgoing]) -> list[str]:
        client = self._runtime_client
        answer = client.PushMessages(
            runtime_pb2.PushAppMessagesRequest(
                messages_list=[message.header for message in batch],
                message_object_trees=[message.tree for message in batch],
            )
        )
        place = self.node, self.run.run_id, answer.session_id
        push = calls.make_push_object_fn_protobuf(client.PushObject, *place)
        messages.upload(batch, answer.objects_to_push, push)
        for sent in batch:
            messages.empty(sent.message)
        return list(answer.message_ids)

    def _download(self, header: Any, tree: Any) -> Message:
        client, place = self._runtime_client, (self.node, self.run.run_id)
        pull = calls.make_pull_object_fn_protobuf(client.PullObject, *place)
        confirm = calls.make_confirm_message_received_fn_protobuf(
            client.ConfirmMessageReceived, *place
        )
        try:
            return messages.download(header, tree, pull, confirm)
        except ValueError:  # which costs only that site's part
            error = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "its node's reply cannot be read")
            return make_message(metadata_from_proto(header.metadata), error=error)


def _batches(requests: Iterable[Message]) -> Iterator[list[messages.Outgoing]]:
    batch, size = [], 0
    for request in requests:
        batch.append(messages.outgoing(request))
        size += messages.size_of(request)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
