"""Takes requests to the sites through Flower's grid, and waits for their replies."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedlab.core import Tree
from fedlab.protocol import wire

from .nodes import Failure

OFFLINE, RESTARTED = "its node is offline", "its node restarted"
POLL_S = 0.3
_REMIND_S = 60.0
_DRAIN_S = 600.0


@dataclass
class _Asked:
    node: int
    session: str
    """When the node connected. One that connects anew has forgotten what it was asked."""
    reply: Future[Message]


class Transport:
    def __init__(
        self,
        grid: Grid,
        run_id: int,
        names: Sequence[str],
        remind: Callable[[Collection[int]], None],
    ) -> None:
        self._grid, self._run_id, self._names, self._remind = grid, run_id, names, remind

    def ask(
        self, message_type: str, trees: Mapping[int, Tree], deadline_s: float
    ) -> dict[int, Message | Failure]:
        """Each site's reply, or why there is none, in order of site."""
        online = self._online()
        answers: dict[int, Message | Failure] = dict.fromkeys(sorted(trees), Failure(OFFLINE))
        asked: dict[int, _Asked] = {}
        over = threading.Event()
        for site in sorted(trees.keys() & online.keys()):
            node, tree = online[site].node_id, trees[site]
            request = wire.request(tree, message_type, node, self._run_id, deadline_s)
            if key := next(iter(self._grid.push_messages([request])), None):
                asked[site] = _Asked(node, online[site].last_activated_at, self._fetch(key, over))
        try:
            self._collect(asked, answers, deadline_s)
        finally:
            over.set()
        return answers

    def _collect(
        self, asked: dict[int, _Asked], answers: dict[int, Message | Failure], deadline_s: float
    ) -> None:
        waited = 0.0
        while asked:
            # Time counts only here, and not while the SuperLink is away and `_online` blocks.
            started, replies = time.monotonic(), [one.reply for one in asked.values()]
            done, _ = wait(replies, min(5 * POLL_S, deadline_s - waited), FIRST_COMPLETED)
            waited += time.monotonic() - started
            online = None if done else self._online()
            for site, one in list(asked.items()):
                if one.reply.done():
                    answers[site] = self._read(one)
                elif online is not None and site not in online:
                    answers[site] = Failure(OFFLINE)
                elif online is not None and online[site].last_activated_at != one.session:
                    answers[site] = Failure(RESTARTED)
                elif waited >= deadline_s:
                    answers[site] = Failure(f"it did not answer within {deadline_s:g} s")
                else:
                    continue
                del asked[site]
            if asked and waited > _REMIND_S:
                self._remind(asked)

    def _fetch(self, key: str, over: threading.Event) -> Future[Message]:
        """A thread for each request: Flower blocks for minutes on a reply that is half uploaded."""
        future: Future[Message] = Future()
        pause = POLL_S * max(1.0, len(self._names) / 4)

        def poll() -> None:
            # A late reply is still fetched, or it would stay in the SuperLink's database.
            patience = _DRAIN_S
            try:
                while patience > 0:
                    for reply in self._grid.pull_messages([key]):
                        if reply.metadata.reply_to_message_id == key:
                            future.set_result(reply)
                            return
                    time.sleep(10 * pause if over.is_set() else pause)
                    patience -= 10 * pause * over.is_set()
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=poll, daemon=True).start()
        return future

    def _read(self, asked: _Asked) -> Message | Failure:
        if error := asked.reply.exception():
            return Failure(f"its reply could not be fetched ({type(error).__name__})")
        reply = asked.reply.result()
        if reply.has_error() and reply.metadata.src_node_id != asked.node:
            return Failure(OFFLINE)  # the SuperLink answers for a node that it has lost
        return reply

    def _online(self) -> dict[int, Any]:
        nodes = {node.name: node for node in self._grid.get_nodes()}
        return {site: nodes[name] for site, name in enumerate(self._names) if name in nodes}
