"""What the SuperLink knows. It is all in memory, so no request or reply ever reaches a disk."""

import hashlib
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from flwr.app import Message
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    Status,
    SubStatus,
)
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import Message as Header
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.task_pb2 import Task, TaskStatus
from flwr.server.superlink.linkstate import in_memory_linkstate as stock
from flwr.server.superlink.linkstate.utils import create_message_error_unavailable_ins_message
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.run import Run
from flwr.superlink.federation import NoOpFederationManager

from ..journal import Entry, Journal
from .messages import empty, is_whole

_RAISED = "ServerApp failed with exception: "


class State(stock.InMemoryLinkState):
    """Flower's state, which hands out only complete messages, and tells a journal of its runs."""

    object_store: InMemoryObjectStore

    def __init__(self, journal: Journal) -> None:
        super().__init__(NoOpFederationManager(), InMemoryObjectStore())
        self._lock_object_push_sessions = self.lock  # Flower takes the two in either order
        self._journal, self._creating = journal, threading.Lock()
        self.on_message: Callable[[int | None], None] = lambda node: None
        """Gets the node for which a message may have become complete, or None for any."""
        for entry in journal.entries():
            self._restore(entry)

    # Nodes

    def create_node(
        self, owner_aid: str, owner_name: str, public_key: bytes, *args: Any, **options: Any
    ) -> int:
        """The id follows from the key, so a node is still known after the SuperLink's restart."""
        node = int.from_bytes(hashlib.sha256(public_key).digest()[:8])
        with self.lock:
            drawn = super().create_node(owner_aid, owner_name, public_key, *args, **options)
            self.nodes[node] = self.nodes.pop(drawn)
            self.nodes[node].node_id = self.node_public_key_to_node_id[public_key] = node
            self.owner_to_node_ids[owner_aid] ^= {drawn, node}
        return node

    def register(self, name: str, key: bytes) -> int:
        owner = NOOP_FLWR_AID, NOOP_ACCOUNT_NAME
        return self.create_node(*owner, key, HEARTBEAT_DEFAULT_INTERVAL, name=name)

    def deactivate_node(self, node_id: int) -> bool:
        """No error if it is offline already: a node that starts cannot know."""
        super().deactivate_node(node_id)
        return True

    # Messages

    def store_message_and_object_tree(
        self, message: Message, object_tree: ObjectTree, session_id: str
    ) -> tuple[bool, list[str]]:
        """One that came whole is stored as objects too, for a stock SuperNode or grid."""
        parts = {}
        if is_whole(message):
            with objects.no_object_id_recompute():
                nested = objects.get_all_nested_objects(message)
                parts = {name: part.deflate() for name, part in nested.items()}
        with self.lock:
            stored, missing = super().store_message_and_object_tree(
                message, object_tree, session_id
            )
            for name in parts.keys() & missing:
                self.object_store.put(name, parts[name])
        self.on_message(message.metadata.dst_node_id)
        return stored, [name for name in missing if name not in parts]

    def store_object(
        self, run_id: int, session_id: str, object_id: str, object_content: bytes
    ) -> bool:
        stored = super().store_object(run_id, session_id, object_id, object_content)
        self.on_message(None)
        return stored

    def delete_messages(self, message_ins_ids: set[str]) -> None:
        """With the requests' objects, which a node that got them whole does not confirm."""
        with self.lock:
            for key in message_ins_ids & self.message_ins_store.keys():
                self.object_store.delete(key)
                empty(self.message_ins_store[key])
            super().delete_messages(message_ins_ids)

    def polled(self, node: int) -> None:
        """A node that polls is online and idle: it has given up on what it left half done."""
        with self.lock:
            self.acknowledge_node_heartbeat(node, self.nodes[node].heartbeat_interval)
            for key, request in self._requests_to(node):
                reply = self._reply_to(key)
                left = reply.metadata.message_id if reply else key
                if request.metadata.delivered_at and not self._is_complete(left):
                    self.forget([key])

    def next_request(self, node: int) -> tuple[Header, ObjectTree] | None:
        """The oldest without a reply, even if it was handed out before: that call was lost."""
        with self.lock:
            for key, request in self._requests_to(node):
                if self._reply_to(key) is None and self._is_complete(key):
                    request.metadata.delivered_at = stock.now().isoformat()
                    return message_to_proto(request), self.object_store.get_object_tree(key)
        return None

    def is_awaited(self, key: str, node: int) -> bool:
        """Whether this is a request to this node, and its ServerApp still wants the reply."""
        request = self.message_ins_store.get(key)
        if request is None or self._is_finished_run(request.metadata.run_id):
            return False
        return request.metadata.dst_node_id == node

    def is_settled(self, key: str) -> bool:
        """Whether the request has a complete reply, or will never have one."""
        with self.lock:
            if reply := self._reply_to(key):
                return self._is_complete(reply.metadata.message_id)
            return key not in self.message_ins_store

    def take_reply(self, run: int, key: str) -> tuple[Header, ObjectTree]:
        """Of a settled request. The SuperLink answers itself for one that it does not know."""
        with self.lock:
            reply = self._reply_to(key)
            if reply is None or reply.metadata.run_id != run:
                lost = create_message_error_unavailable_ins_message(key, run)
                return message_to_proto(lost), ObjectTree()
            header = message_to_proto(reply)
            tree = self.object_store.get_object_tree(reply.metadata.message_id)
            if is_whole(reply):
                self.forget([key])
            else:  # its objects go when the ServerApp confirms that it has them
                self.delete_messages({key})
            return header, tree

    def keep_only(self, run: int, keys: Collection[str]) -> None:
        """Drop the run's other requests with their replies, and the uploads that are over."""
        with self.lock:
            self.forget(self.get_message_ids_from_run_id(run).difference(keys))
            for name, upload in list(self._object_push_sessions.items()):
                under_way = any(root in self.object_store for root in upload.root_object_ids)
                if upload.run_id == run and not under_way:
                    self._cleanup_push_session(name, cleanup_messages=False)

    def forget(self, keys: Collection[str]) -> None:
        with self.lock:
            for reply in filter(None, map(self._reply_to, keys)):
                self.object_store.delete(reply.metadata.message_id)
                empty(reply)
            self.delete_messages(set(keys))
        self.on_message(self.get_node_id())

    def _requests_to(self, node: int) -> list[tuple[str, Message]]:
        """Not those that an earlier process of the node has taken: it may have died of one."""
        joined = self.nodes[node].last_activated_at
        return [
            (key, request)
            for key, request in self.message_ins_store.items()
            if self.is_awaited(key, node) and (request.metadata.delivered_at or joined) >= joined
        ]

    def _reply_to(self, key: str) -> Message | None:
        return self.message_res_store.get(self.message_ins_id_to_message_res_id.get(key, ""))

    def _is_complete(self, name: str) -> bool:
        entry = self.object_store.store.get(name)
        if entry is None or not entry.is_available:
            return False
        return all(map(self._is_complete, entry.child_object_ids))

    # Runs

    def create_run(self, *args: Any, **options: Any) -> int:
        with self._creating:  # the launcher must not see a run that the journal lacks
            if run_id := super().create_run(*args, **options):
                run = self._get_run(run_id)
                entry = Entry(
                    run_id, run.fab_id, run.fab_version, run.override_config, run.pending_at
                )
                self._journal.begin(entry, self.fab_store[run.fab_hash].content)
        return run_id

    def finish_task(self, task_id: int, sub_status: str, details: str) -> bool:
        if sub_status == SubStatus.FAILED and not details.startswith(_RAISED):
            return True  # a signal has ended the ServerApp, and its launcher decides what follows
        finished = super().finish_task(task_id, sub_status, details)
        if finished and self._is_primary_task(task_id):
            run = self.task_store[task_id].run_id
            self._journal.end(run, sub_status)
            self.cleanup_run(run)
        return finished

    def open_runs(self) -> list[int]:
        with self._creating:
            return [run for run in self.run_ids if not self._is_finished_run(run)]

    def claim(self, run: int) -> str | None:
        """A token for a new ServerApp, unless the run is over. The last one's messages go."""
        task = self._task(run)
        with self.lock_task_store:
            if task.status.status == Status.FINISHED:
                return None
            task.status.status = Status.PENDING
            if record := self.task_token_store.pop(task.task_id, None):
                del self.task_token_to_task_id[record.token]
        self.cleanup_run(run)
        return self.claim_task(task.task_id)

    def tell(self, run: int, line: str) -> None:
        """To whoever follows the run's output."""
        self.add_task_log(self._task(run).task_id, f"{line}\n")

    def fail(self, run: int, reason: str) -> None:
        self.finish_task(self._task(run).task_id, SubStatus.FAILED, _RAISED + reason)

    def _cleanup_expired_task_tokens_locked(self) -> None:
        """None expires: the launcher sees at once when a ServerApp ends."""

    def _task(self, run: int) -> Task:
        return self.task_store[self.run_ids[run].run.primary_task_id or 0]

    def _restore(self, entry: Entry) -> None:
        """Under its old id, so that whoever follows the run can go on."""
        status, fab_hash = TaskStatus(status=Status.PENDING), ""
        if bundle := self._journal.bundle(entry.id):
            fab_hash = self.store_fab(Fab("", bundle, {}))
        else:
            status = TaskStatus(status=Status.FINISHED, sub_status=entry.ending or SubStatus.FAILED)
            status.details = "" if entry.ending else "The server was stopped"
        series = self.store_run_in_series(entry.id, NOOP_FEDERATION_ID, False, None) or 0
        self._refresh_run_series_context(entry.id, series)
        run = replace(
            Run.create_empty(entry.id),
            fab_id=entry.app,
            fab_version=entry.version,
            fab_hash=fab_hash,
            override_config=entry.config,
            flwr_aid=NOOP_FLWR_AID,
            federation_id=NOOP_FEDERATION_ID,
            primary_task_id=entry.id,
            primary_task_type=TaskType.SERVER_APP,
            series_id=series,
        )
        self.run_ids[entry.id] = stock.RunRecord(run)
        self.flwr_aid_to_run_ids[NOOP_FLWR_AID].add(entry.id)
        self.task_store[entry.id] = Task(
            task_id=entry.id,
            type=TaskType.SERVER_APP,
            run_id=entry.id,
            status=status,
            pending_at=entry.submitted,
            fab_hash=fab_hash,
        )
