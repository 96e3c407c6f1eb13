"""One client's exception drops that client, and none of those that are served with it."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fedlab.core import InputError
from fedlab.plugins.user_code import place_of
from fedlab.protocol.engine import LostState
from fedlab.protocol.run_folder import is_disk_full
from fedlab.protocol.updates import Dropped

logger = logging.getLogger("fedlab")


def failure(client: int, error: Exception) -> Dropped:
    """One client's exception drops that client. Those that concern the whole run go on up."""
    if isinstance(error, InputError | LostState) or is_disk_full(error):
        raise error
    logger.debug("client %d failed", client, exc_info=error)
    return Dropped(client, f"{type(error).__name__}: {error}{place_of(error)}")


class ChunkQueue:
    """Chunks of clients. One whose `attempt` raises comes again, client by client."""

    def __init__(self, chunks: Iterable[list[int]]) -> None:
        self._waiting = deque(chunks)
        self.dropped: list[Dropped] = []

    def __iter__(self) -> Iterator[list[int]]:
        while self._waiting:
            yield self._waiting.popleft()

    @contextmanager
    def attempt(self, clients: list[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            dropped = failure(clients[0], error)
            if len(clients) == 1:
                self.dropped.append(dropped)
            else:
                self._waiting.extendleft([client] for client in reversed(clients))
