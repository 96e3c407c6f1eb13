"""Takes requests to the sites through Flower's grid, and waits for their replies."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedlab.core import Tree
from fedlab.protocol import wire

from .nodes import Failure

OFFLINE, RESTARTED = "its node is offline", "its node restarted"
LOST = "its request or its reply was lost on the way"
INTERRUPTED = OFFLINE, RESTARTED, LOST
"""Reasons that are no answer of the site's, so that it may be asked again."""
POLL_S = 0.3
_REMIND_S = 60.0


class Transport:
    """The grid's `pull_messages` may wait a little for replies, but never for a half-sent one."""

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
        nodes = self._online()
        sites = sorted(trees.keys() & nodes.keys())
        requests = (  # built as they are sent: each may hold a large model
            wire.request(trees[site], message_type, nodes[site].node_id, self._run_id, deadline_s)
            for site in sites
        )
        keys = self._grid.push_messages(requests)
        asked = {key: site for key, site in zip(keys, sites, strict=True) if key}
        answers = self._collect(asked, nodes, deadline_s)
        return {site: answers.get(site, Failure(OFFLINE)) for site in sorted(trees)}

    def _collect(
        self, asked: dict[str, int], nodes: Mapping[int, Any], deadline_s: float
    ) -> dict[int, Message | Failure]:
        answers: dict[int, Message | Failure] = {}
        started = time.monotonic()
        while asked:
            due = time.monotonic() + POLL_S
            for reply in self._grid.pull_messages(list(asked)):
                if (site := asked.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    is_own = reply.metadata.src_node_id == nodes[site].node_id
                    answers[site] = reply if is_own else Failure(LOST)
            if not asked:
                break
            online, waited = self._online(), time.monotonic() - started
            for key, site in list(asked.items()):
                if site not in online:
                    answers[site] = Failure(OFFLINE)
                elif online[site].last_activated_at != nodes[site].last_activated_at:
                    answers[site] = Failure(RESTARTED)  # and has forgotten what it was asked
                elif waited >= deadline_s:
                    answers[site] = Failure(f"it did not answer within {deadline_s:g} s")
                else:
                    continue
                del asked[key]
            if asked and waited > _REMIND_S:
                self._remind(list(asked.values()))
            if asked:
                time.sleep(max(0, due - time.monotonic()))
        return answers

    def _online(self) -> dict[int, Any]:
        nodes = {node.name: node for node in self._grid.get_nodes()}
        return {site: nodes[name] for site, name in enumerate(self._names) if name in nodes}
