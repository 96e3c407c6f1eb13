"""The calls of a site. They are a SuperNode's, so any SuperLink understands them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message, RecordDict
from flwr.common.config import get_fused_config_from_fab
from flwr.common.serde import run_from_proto
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2, run_pb2
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from ..keys import public_pem
from ..kits import Address
from . import messages
from .client import Client, Refused, Unreachable, connect, is_outage

HEARTBEAT_S = 30
"""After twice this long without a heartbeat, a node counts as offline."""
RETRY_S = 0.5


@dataclass
class Task:
    message: Message
    context: Context
    bundle: bytes


@dataclass
class App:
    """What a run's messages share."""

    hash: str
    """The one that the server gives for the bundle."""
    bundle: bytes
    context: Context


@dataclass
class Offer:
    """A request as the SuperLink announces it. A large one has yet to be downloaded."""

    header: message_pb2.Message
    tree: message_pb2.ObjectTree

    @property
    def run(self) -> int:
        return self.header.metadata.run_id

    def to_text(self) -> str:
        """Without the content, so that it is short."""
        header = message_pb2.Message(metadata=self.header.metadata)
        header.content.SetInParent()
        return f"{header.SerializeToString().hex()} {self.tree.SerializeToString().hex()}"

    @classmethod
    def from_text(cls, text: str) -> "Offer":
        header, tree = map(bytes.fromhex, text.split())
        return cls(message_pb2.Message.FromString(header), message_pb2.ObjectTree.FromString(tree))


class Fleet(Client):
    """The SuperLink, as the holder of a node's key sees it."""

    def __init__(self, address: Address, authority: Path, key: ec.EllipticCurvePrivateKey) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = connect(FleetHttpClient, address, authority, signer)
        self._key = public_pem(key.public_key())

    def activate(self) -> int:
        """The node's id. Refused if the key is unknown, or its node counts as online."""
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._key, heartbeat_interval=HEARTBEAT_S
        )
        return self._client.ActivateNode(request).node_id

    def deactivate(self, node: int) -> None:
        self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))

    def knows(self, node: int) -> bool:
        """Whether the key is registered under this id. It asks for a run that cannot exist."""
        try:
            self._client.GetRun(run_pb2.GetRunRequest(node=_node(node), run_id=0))
        except Refused as error:
            if is_outage(error):
                raise
            return error.response.status_code != 401
        return True

    def beat(self, node: int) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=_node(node), heartbeat_interval=HEARTBEAT_S
        )
        self._client.SendNodeHeartbeat(request)

    def poll(self, node: int) -> Offer | None:
        """fedlab's SuperLink answers as soon as there is a request, or after some seconds."""
        found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=_node(node)))
        if not found.messages_list:
            return None
        return Offer(found.messages_list[0], found.message_object_trees[0])

    # The calls below belong to a request under way, and wait for the end of an outage.

    def app(self, node: int, run_id: int) -> App:
        request = run_pb2.GetRunRequest(node=_node(node), run_id=run_id)
        run = run_from_proto(_patiently(self._client.GetRun, request).run)
        wanted = fab_pb2.GetFabRequest(node=_node(node), hash_str=run.fab_hash, run_id=run_id)
        bundle = _patiently(self._client.GetFab, wanted).fab.content
        config = get_fused_config_from_fab(bundle, run)
        return App(run.fab_hash, bundle, Context(run_id, node, {}, RecordDict(), config))

    def download(self, node: int, offer: Offer) -> Message:
        place = _node(node), offer.run
        pull = partial(_patiently, self._client.PullObject)
        confirm = partial(_patiently, self._client.ConfirmMessageReceived)
        return messages.download(
            offer.header,
            offer.tree,
            calls.make_pull_object_fn_protobuf(pull, *place),
            calls.make_confirm_message_received_fn_protobuf(confirm, *place),
        )

    def reply(self, node: int, reply: Message) -> None:
        message = messages.outgoing(reply)
        request = fleet_pb2.PushMessagesRequest(
            node=_node(node), messages_list=[message.header], message_object_trees=[message.tree]
        )
        answer = _patiently(self._client.PushMessages, request)

        def push(name: str, content: bytes) -> None:
            # "Not stored" is no error: the SuperLink says so of a part that it gets twice.
            part = message_pb2.PushObjectRequest(
                node=_node(node),
                run_id=reply.metadata.run_id,
                session_id=answer.session_id,
                object_id=name,
                object_content=content,
            )
            _patiently(self._client.PushObject, part)

        messages.upload([message], answer.objects_to_push, push)


def _patiently(call: Callable[[Any], Any], request: Any) -> Any:
    while True:
        try:
            return call(request)
        except (Unreachable, Refused) as error:
            if not is_outage(error):
                raise
        time.sleep(RETRY_S)


def _node(node: int) -> node_pb2.Node:
    return node_pb2.Node(node_id=node)
