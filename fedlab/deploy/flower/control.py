"""The calls of an operator."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.cli.build import build_fab_from_files
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2, fab_pb2
from flwr.supercore.control import ControlHttpClient

from ..kits import Address
from .client import Client, connect


def build_bundle(files: Mapping[str, bytes]) -> bytes:
    return build_fab_from_files(files)[0]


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


class Control(Client):
    """The SuperLink, as its operator sees it."""

    def __init__(self, address: Address, authority: Path) -> None:
        self._client = connect(ControlHttpClient, address, authority)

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
