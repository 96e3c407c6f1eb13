from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedlab.protocol.engine import Nodes

from .grid import EngineGrid


@contextmanager
def local_engine(nodes: Nodes) -> Iterator[Grid]:
    """Nodes take turns in this process: nothing to start, and easy to debug."""
    yield LocalGrid(nodes.client_app(nodes.store), nodes.workers or 1)


class LocalGrid(EngineGrid):
    def __init__(self, app: ClientApp, nodes: int) -> None:
        super().__init__(nodes)
        self._app = app

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [self._app(m, self.contexts[m.metadata.dst_node_id]) for m in messages]
