"""The ray engine: a grid of long-lived actors, each keeping its shard's data and state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedlab.base.codec import pack, unpack
from fedlab.core import RunError
from fedlab.plugins import registry
from fedlab.protocol.config import to_raw
from fedlab.protocol.engine import LostState, Nodes

from .grid import EngineGrid
from .ray_cluster import breakdown, connected, share_out
from .ray_worker import Miss, Worker
from .shipping import Parcel, needed_files

ATTEMPTS = 4
"""How often one message is tried, when each try kills its worker."""
_PATIENCE_S = 3.0  # after a silence this long, the cluster is checked


@contextmanager
def ray_engine(nodes: Nodes) -> Iterator[Grid]:
    """Each node is a Ray actor, on this machine or on the cluster at `ray_address`."""
    sources = registry.sources(to_raw(nodes.experiment))  # it may refuse, so before Ray starts
    with connected(nodes.experiment, nodes.workers) as ray:
        grid = RayGrid(ray, nodes, sources)
        try:
            yield grid
        finally:
            grid.close()


class RayGrid(EngineGrid):
    """It holds the true copy of every client's state, so a worker that dies loses nothing."""

    def __init__(self, ray: Any, nodes: Nodes, sources: dict[str, str]) -> None:
        experiment = nodes.experiment
        workers, resources = share_out(experiment, nodes.workers, ray.cluster_resources())
        super().__init__(workers)
        self._ray, self._nodes, self._sources = ray, nodes, sources
        self._resources, self._lost = resources, False
        files = needed_files(experiment) if experiment.ray_address else []
        self._parcel = ray.put(Parcel.of(files)) if files else None
        self._class = ray.remote(Worker).options(**resources, scheduling_strategy="SPREAD")
        self._actors = {node: self._start(node) for node in self.contexts}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        replies: dict[int, Message] = {}
        attempts = [1] * len(messages)
        waiting = {self._actor(m).next_event.remote(m): place for place, m in enumerate(messages)}
        while waiting:
            done, _ = self._ray.wait(list(waiting), timeout=_PATIENCE_S)
            if not done:
                self._require_cluster()
                continue
            (ready,) = done
            message = messages[place := waiting.pop(ready)]
            try:
                event = self._ray.get(ready)
            except self._ray.exceptions.RayTaskError:
                raise
            except self._ray.exceptions.RayError as error:
                if attempts[place] == ATTEMPTS:
                    raise RunError(f"a worker died {ATTEMPTS} times in a row: {error}") from None
                self._require_cluster()
                attempts[place] += 1
                self._replace(message.metadata.dst_node_id)
                waiting[self._actor(message).next_event.remote(message)] = place
                continue
            if isinstance(event, Miss):
                waiting[self._actor(message).next_event.remote(self._stored(event))] = place
            else:
                replies[place], changes = event
                for change in unpack(changes):
                    self._nodes.store.put(*change)
        return [replies[place] for place in range(len(messages))]

    def close(self) -> None:
        """Let each worker exit by itself, so that it removes the files that were shipped to it."""
        if self._lost:  # nobody would answer
            return
        leaving = [actor.__ray_terminate__.remote() for actor in self._actors.values()]
        if self._parcel is not None:
            self._ray.wait(leaving, num_returns=len(leaving), timeout=5)
        for actor in self._actors.values():
            self._ray.kill(actor)

    def _require_cluster(self) -> None:
        """Ray would wait for ever for a node on which to place a worker."""
        if reason := breakdown(self._ray, len(self.contexts), self._resources):
            self._lost = True
            raise RunError(f"a Ray node died: {reason}. The run can be resumed.")

    def _actor(self, message: Message) -> Any:
        return self._actors[message.metadata.dst_node_id]

    def _start(self, node: int) -> Any:
        budget = (self._nodes.experiment.state_memory_mb << 20) // len(self.contexts)
        return self._class.remote(
            self._nodes.client_app, self.contexts[node], budget, self._parcel, self._sources
        )

    def _replace(self, node: int) -> None:
        self._ray.kill(self._actors[node])
        self._actors[node] = self._start(node)

    def _stored(self, miss: Miss) -> bytes | None:
        try:
            return pack(self._nodes.store.get(miss.client, miss.version))
        except LostState:
            return None
