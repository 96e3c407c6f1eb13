"""What runs inside a Ray actor: the ClientApp, with a store that leans on the engine's."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedlab.base.codec import pack, size_in_bytes, unpack
from fedlab.core import Tree
from fedlab.plugins import registry
from fedlab.protocol.engine import LostState, Store

from .shipping import Parcel


@dataclass
class Miss:
    """The worker needs this state before it can go on."""

    client: int
    version: int


class CachingStore:
    """Keeps each client's latest state within a budget, and collects changes for the engine."""

    def __init__(self, fetch: Callable[[Miss], bytes | None], budget_bytes: int) -> None:
        self._fetch, self._room = fetch, budget_bytes
        self._held: dict[int, tuple[int, Tree, int]] = {}  # least recently stored first
        self._changes: list[Tree] = []

    def get(self, client: int, version: int) -> Tree:
        if client in self._held and self._held[client][0] == version:
            return self._held[client][1]
        if (content := self._fetch(Miss(client, version))) is None:
            raise LostState(f"the state of client {client} is missing or damaged")
        self._hold(client, version, state := unpack(content))
        return state

    def put(self, client: int, version: int, state: Tree, keep: Collection[int]) -> None:
        self._changes.append([client, version, state, list(keep)])
        self._hold(client, version, state)

    def commit(self) -> None:
        pass

    def persist(self, accepted: Mapping[int, int]) -> None:
        pass

    def hand_over(self) -> bytes:
        changes, self._changes = self._changes, []
        return pack(changes)

    def _hold(self, client: int, version: int, state: Tree) -> None:
        size = size_in_bytes(state)
        self._room += self._held.pop(client, (0, None, 0))[2] - size
        self._held[client] = version, state, size
        while self._room < 0 and self._held:
            self._room += self._held.pop(next(iter(self._held)))[2]


class Worker:
    """The app runs in a thread, so that it can pause for a missing state and then go on."""

    def __init__(
        self,
        client_app: Callable[[Store], ClientApp],
        context: Context,
        budget_bytes: int,
        parcel: Parcel | None,
        sources: dict[str, str],
    ) -> None:
        registry.adopt(sources)
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._events: SimpleQueue[Any] = SimpleQueue()
        self._store = CachingStore(self._ask, budget_bytes)
        self._app, self._context = client_app(self._store), context
        self._relocate = parcel.unpack() if parcel else lambda message: message
        Thread(target=self._serve, daemon=True).start()

    def next_event(self, item: Message | bytes | None) -> Miss | tuple[Message, bytes]:
        """A `Miss`, or the reply with the changes. It takes a message, or the state last missed."""
        self._inbox.put(item)
        if isinstance(event := self._events.get(), BaseException):
            raise event
        return event

    def _ask(self, miss: Miss) -> bytes | None:
        self._events.put(miss)
        return self._inbox.get()

    def _serve(self) -> None:
        while True:
            try:
                reply = self._app(self._relocate(self._inbox.get()), self._context)
                self._events.put((reply, self._store.hand_over()))
            except BaseException as error:  # or the caller would wait for ever
                self._events.put(error)
