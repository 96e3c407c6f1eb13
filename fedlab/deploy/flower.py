"""Every private part of Flower that a deployment uses, so that an upgrade changes one file."""

import hashlib
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, node_pb2, run_pb2, runtime_pb2
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime import run_clientapp

from .keys import public_pem
from .kits import Address

Unreachable = httpx.TransportError
Refused = httpx.HTTPStatusError


def build_bundle(files: Mapping[str, bytes]) -> bytes:
    return build_fab_from_files(files)[0]


def run_supernode(sleep: Callable[[float], None]) -> None:
    """The `flower-supernode` command, with another way to wait in its main loop."""
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    start_client_internal.time = SimpleNamespace(sleep=sleep)  # type: ignore[assignment]
    start_client_internal.pull_objects = giving_up(start_client_internal.pull_objects)
    start_client_internal._init_connection = going_on(start_client_internal._init_connection)
    flower_supernode()


def giving_up(pull: Callable[..., Any]) -> Callable[..., Any]:
    """Flower drops a half-fetched request only on an Exception, and a stopped run raises none.

    The site's worker would wait for the rest of that request, and serve no later run.
    """
    from flwr.supernode.start_client_internal import RunNotRunningException

    def pull_or_fail(*arguments: Any, **options: Any) -> Any:
        try:
            return pull(*arguments, **options)
        except RunNotRunningException:
            raise RuntimeError("its run has been stopped") from None

    return pull_or_fail


def going_on(connect: Callable[..., Any]) -> Callable[..., Any]:
    """A SuperNode's connection, without two errors after which Flower leaves a reply unsent."""
    from flwr.supernode.start_client_internal import RunNotRunningException

    @contextmanager
    def connection(**options: Any) -> Iterator[tuple[Any, ...]]:
        with connect(**options) as (*others, push_object, confirm_received):

            def push(*arguments: Any) -> None:
                # A SuperLink that stored a part, and died before it said so, refuses the repeat.
                with suppress(ObjectPushError):
                    push_object(*arguments)

            def confirm(*arguments: Any) -> None:
                # The worker answers anyway. Left behind, that would hold up every later reply.
                with suppress(RunNotRunningException):
                    confirm_received(*arguments)

            yield *others, push, confirm

    return connection


def _connect(client: Any, address: Address, authority: Path, *interceptors: Any) -> Any:
    trusted = ssl.create_default_context(cafile=authority)
    return client(f"https://{address}", verify=trusted, interceptors=interceptors)


@dataclass
class NodeStatus:
    id: int
    name: str
    key: bytes
    status: str
    """registered, online or offline."""
    since: str


@dataclass
class RunStatus:
    id: int
    status: str
    """pending, starting or running; then completed, failed or stopped."""
    details: str
    config: dict[str, str]

    @property
    def is_over(self) -> bool:
        return self.status in ("completed", "failed", "stopped")


class _Client:
    _client: Any

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()


class Control(_Client):
    """The SuperLink, as its operator sees it."""

    def __init__(self, address: Address, authority: Path) -> None:
        self._client = _connect(ControlHttpClient, address, authority)

    def nodes(self) -> list[NodeStatus]:
        return [
            NodeStatus(
                node.node_id,
                node.name,
                node.public_key,
                node.status,
                node.last_activated_at if node.status == "online" else node.last_deactivated_at,
            )
            for node in self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
            if node.status != "unregistered"
        ]

    def register(self, name: str, key: bytes) -> None:
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key, name=name))

    def unregister(self, node: int) -> None:
        self._client.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=node))

    def start(self, bundle: bytes, config: dict[str, Any]) -> int:
        request = control_pb2.StartRunRequest(
            fab=fab_pb2.Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle),
            override_config=user_config_to_proto(config),
        )
        return self._client.StartRun(request).run_id

    def stop(self, run: int) -> None:
        self._client.StopRun(control_pb2.StopRunRequest(run_id=run))

    def runs(self, run: int | None = None) -> list[RunStatus]:
        """That run, or the latest ones, newest first."""
        found = self._client.ListRuns(control_pb2.ListRunsRequest(run_id=run)).run_dict.values()
        return [
            RunStatus(
                one.run_id,
                one.status.sub_status or one.status.status,
                one.status.details,
                {key: value.string for key, value in one.override_config.items()},
            )
            for one in sorted(found, key=lambda one: one.pending_at, reverse=True)
        ]

    def log(self, run: int, after: float) -> Iterator[tuple[str, float]]:
        """Pieces of a run's output with their times, until the run is over."""
        request = control_pb2.StreamLogsRequest(run_id=run, after_timestamp=after)
        for piece in self._client.StreamLogs(request):
            yield piece.log_output, piece.latest_timestamp


class Fleet(_Client):
    """The SuperLink, as the holder of a node's key sees it."""

    def __init__(self, address: Address, authority: Path, key: ec.EllipticCurvePrivateKey) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = _connect(FleetHttpClient, address, authority, signer)
        self._key = public_pem(key.public_key())

    def activate(self) -> int:
        """The node's id. Refused if the key is unknown, or its node counts as online."""
        request = fleet_pb2.ActivateNodeRequest(public_key=self._key, heartbeat_interval=10)
        return self._client.ActivateNode(request).node_id

    def deactivate(self, node: int) -> None:
        self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))

    def knows(self, node: int) -> bool:
        """Whether the key is registered under this id. It asks for a run that cannot exist."""
        try:
            self._client.GetRun(run_pb2.GetRunRequest(node=node_pb2.Node(node_id=node), run_id=0))
        except Refused as error:
            if error.response.status_code in (502, 503, 504):
                raise
            return error.response.status_code != 401
        return True


@dataclass
class Task:
    message: Message
    context: Context
    bundle: bytes
    reply: Message | None = None


class Runtime(_Client):
    """A SuperNode's local port, as its executor sees it."""

    def __init__(self, address: Address, authority: Path, secret: bytes) -> None:
        self._place = address, authority
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._client = _connect(RuntimeHttpClient, *self._place, signer)

    def claim(self) -> tuple[str, str] | None:
        """The token of a waiting message, and the hash that the server gives for its bundle."""
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=["flwr-clientapp"])
        found = self._client.AcquireTask(request)
        return (found.token, found.task.fab_hash) if found.token else None

    @contextmanager
    def task(self, token: str) -> Iterator[Task]:
        """The block sets `reply`, which then goes to the server."""
        with _connect(
            RuntimeHttpClient, *self._place, RuntimeTokenHttpInterceptor(token)
        ) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            try:
                message, context, _, fab = run_clientapp.pull_task_input(client)
                yield (task := Task(message, context, fab.content))
                assert task.reply is not None
                run_clientapp.push_message(client, task.reply, context)
            finally:
                heartbeat.stop()
            run_clientapp.push_task_output(client, context, "completed", "")
