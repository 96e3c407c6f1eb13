"""The Grid that the user's ServerApp gets: a node for each client, on an engine's few workers."""

import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedlab.base.errors import InputError
from fedlab.protocol import wire
from fedlab.protocol.config import to_raw
from fedlab.workloads.flower_app import FlowerAppExperiment

from . import runtime
from .envelope import enclose, enclosed
from .recorder import Recorder

_POLLING_S = 20.0
"""An app that asks for its nodes this long, and sends them nothing, may be waiting for more."""
_HEADER = (
    "run_id",
    "message_id",
    "src_node_id",
    "dst_node_id",
    "reply_to_message_id",
    "group_id",
    "created_at",
    "ttl",
    "message_type",
)


class AppGrid(Grid):
    """A message is answered when it is pushed, so nothing ever waits for a reply."""

    def __init__(self, engine: Grid, experiment: FlowerAppExperiment, recorder: Recorder) -> None:
        self._engine, self._recorder = engine, recorder
        self._workers = list(engine.get_node_ids())
        self._config = json.dumps(to_raw(experiment))
        self._nodes = runtime.node_ids(experiment.population)
        self._run = runtime.new_run(experiment.app)
        self._states: dict[int, RecordDict] = defaultdict(RecordDict)
        self._received: Counter[int] = Counter()
        self._replies: dict[str, Message] = {}
        self._ids = map(str, count(1))
        self._lock = threading.RLock()  # an app may send from several threads
        self._thread, self._polls = threading.current_thread(), list[float]()
        self._closed = False
        # Each worker loads the ClientApp now, so that a broken one is refused before the run.
        self._exchange({worker: [] for worker in self._workers})

    @property
    def run(self) -> Any:
        return self._run

    def set_run(self, run: Any) -> None:
        self._run = run

    def close(self) -> None:
        self._closed = True
        self._states.clear()

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        if self._closed:  # which ends the thread that Flower's legacy server leaves behind
            raise runtime.RunNotRunningException
        if threading.current_thread() is self._thread:
            self._polls = [*self._polls[:4], time.monotonic()]
            if len(self._polls) > 4 and self._polls[-1] - self._polls[0] > _POLLING_S:
                self._recorder.note(
                    f"The app may be waiting for more than its {len(self._nodes)} nodes. "
                    "If so, stop it and raise clients.count."
                )
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {r.metadata.reply_to_message_id: r for r in self.send_and_receive(messages)}
        self._replies.update(replies)
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in list(message_ids) if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        sent = list(filter(self._is_deliverable, messages))
        if not sent:
            return []
        with self._lock:
            self._polls = []
            self._recorder.sending(sent)
            replies: dict[int, Message] = {}
            for wave in self._waves(sent):
                batches = defaultdict(list)
                for place in wave:
                    partition = runtime.partition_of(sent[place].metadata.dst_node_id)
                    batches[self._workers[partition % len(self._workers)]].append(place)
                answers = self._exchange({w: [sent[p] for p in own] for w, own in batches.items()})
                for places, own in zip(batches.values(), answers, strict=True):
                    replies.update(zip(places, own, strict=True))
            ordered = [replies[place] for place in range(len(sent))]
            self._recorder.received(sent, ordered)
            return ordered

    def _is_deliverable(self, message: Message) -> bool:
        if message.metadata.dst_node_id not in self._nodes:
            self._recorder.note(
                "A message to a node that does not exist was dropped. "
                "Take the ids from grid.get_node_ids()."
            )
            return False
        return True

    def _waves(self, messages: list[Message]) -> Iterable[list[int]]:
        """A node's second message must see the state that its first has left."""
        seen: Counter[int] = Counter()
        waves = defaultdict(list)
        for place, message in enumerate(messages):
            seen[message.metadata.dst_node_id] += 1
            waves[seen[message.metadata.dst_node_id]].append(place)
        return waves.values()

    def _exchange(self, batches: dict[int, list[Message]]) -> list[list[Message]]:
        envelopes = [self._envelope(worker, batch) for worker, batch in batches.items()]
        answers = {a.metadata.src_node_id: a for a in self._engine.send_and_receive(envelopes)}
        return [list(self._opened(answers[worker], batch)) for worker, batch in batches.items()]

    def _envelope(self, worker: int, batch: list[Message]) -> Message:
        headers = []
        for message in batch:
            runtime.identify(message, next(self._ids))
            self._received[node := message.metadata.dst_node_id] += 1
            metadata = {name: getattr(message.metadata, name) for name in _HEADER}
            headers.append({"metadata": metadata, "number": self._received[node]})
        request = {"run": {"config": self._config}, "body": headers}
        envelope = wire.request(request, wire.EXCHANGE, worker, runtime.RUN_ID)
        for place, message in enumerate(batch):
            enclose(envelope, f"content{place}", message.content)
            enclose(envelope, f"state{place}", self._states[message.metadata.dst_node_id])
        return envelope

    def _opened(self, answer: Message, batch: list[Message]) -> Iterator[Message]:
        if answer.has_error():
            raise InputError(answer.error.reason)
        outcome, parts = wire.read(answer), enclosed(answer)
        raised = set(outcome["raised"])
        for place, (message, error) in enumerate(zip(batch, outcome["errors"], strict=True)):
            if place not in raised:
                self._states[message.metadata.dst_node_id] = parts[f"state{place}"]
            if error:
                reply = Message(Error(*error), reply_to=message)
            else:
                reply = Message(parts[f"content{place}"], reply_to=message)
            runtime.identify(reply, next(self._ids))
            yield reply
