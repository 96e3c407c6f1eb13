"""The part of Flower's `Grid` that fedlab's engines share."""

from collections.abc import Iterable
from itertools import count

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

_FIRST_NODE_ID = 2  # the server is 1


class EngineGrid(Grid):
    """A subclass adds `send_and_receive`."""

    def __init__(self, nodes: int) -> None:
        self.contexts = {
            _FIRST_NODE_ID + index: Context(
                run_id=0,
                node_id=_FIRST_NODE_ID + index,
                node_config={"partition-id": index, "num-partitions": nodes, "simulation": True},
                state=RecordDict(),
                run_config={},
            )
            for index in range(nodes)
        }
        self._replies: dict[str, Message] = {}
        self._ids = map(str, count())

    def get_node_ids(self) -> Iterable[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {next(self._ids): reply for reply in self.send_and_receive(messages)}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    # Flower's own grids need these three, whose types are private or whose use is deprecated.

    @property
    def run(self) -> None:  # type: ignore[override]
        return None

    def set_run(self, run: object) -> None:
        raise NotImplementedError("an engine's grid serves one run")

    def create_message(self, *args: object, **options: object) -> Message:
        raise NotImplementedError("Flower has deprecated this; construct a Message")
