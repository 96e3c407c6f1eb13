"""Real machines: one client on each, known by name, and any of them may be late or gone."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedlab.base.codec import pack, unpack
from fedlab.core import InputError, RunError, Tree
from fedlab.protocol import wire
from fedlab.protocol.checkpoint import seal, unseal
from fedlab.protocol.run_folder import write_atomically

from .job import Job
from .nodes import Failure, NodeNetwork

DEFAULT_DEADLINE_S = 3600.0  # a message can be lost while its node stays online
WAIT_FOR_SITES_S = 300.0
WAIT_ON_RESUME_S = 30.0  # for all sites; after that a quorum will do
POLL_S = 0.3
_REMIND_S = 60.0
_DRAIN_S = 600.0
_MAX_TEXT = 2000
_OFFLINE, _RESTARTED = "its node is offline", "its node restarted"


@dataclass
class _Asked:
    node: int
    session: str
    """When the node connected. One that connects anew has forgotten what it was asked."""
    reply: Future[Message]


class SiteNetwork(NodeNetwork):
    """A site's name is the one under which the operator registered its key, not its own word."""

    simulated = False

    def __init__(self, job: Job, grid: Grid, run_id: int, note: Callable[[str], None]) -> None:
        super().__init__(job, grid, run_id, note)
        self._job = job
        self._descriptions = job.folder.checkpoints / "descriptions.bin"
        self._members = self._stored_members() if job.resuming else _new_members(job)
        self._names: list[str] = self._members["sites"]
        if self._population != len(self._names):
            raise InputError(
                f"this experiment has {self._population} clients, "
                f"but the federation has {len(self._names)} sites."
            )
        self._run = {"config": self._run["config"], **self._members}
        # Requests are ordered, also across resumes, so that a site can refuse a stale one.
        self._attempt, self._serial = time.time_ns(), 0
        self._heard: dict[int, Tree] = {}
        self._quiet_until = 0.0

    @property
    def count(self) -> int:
        return len(self._names)

    def index_of(self, client: int) -> int:
        return client

    def name_of(self, client: int) -> str:
        return f"{client} ({self._names[client]})"

    def describe(self) -> list[Tree]:
        """A new run needs every site. A resumed one remembers what the absent ones said."""
        earlier = self._stored_descriptions() if self._job.resuming else {}
        enough, started = self._job.experiment.quorum or 1, time.monotonic()
        while missing := [site for site in range(self.count) if site not in self._heard]:
            answers = self._ask(wire.DESCRIBE, dict.fromkeys(missing), DEFAULT_DEADLINE_S)
            for site, answer in answers.items():
                if not (isinstance(answer, Failure) and answer.reason in (_OFFLINE, _RESTARTED)):
                    self._heard[site] = self._required(site, answer)["description"]
            waited, absent = time.monotonic() - started, set(missing) - self._heard.keys()
            if not absent or (earlier and len(self._heard) >= enough and waited > WAIT_ON_RESUME_S):
                break
            if waited > WAIT_FOR_SITES_S:
                raise RunError(
                    f"{self._list(absent)} did not connect within {WAIT_FOR_SITES_S:g} s. "
                    "`fedlab deploy check` on a site's machine tells why."
                )
            self._tell(f"Waiting for {self._list(absent)} to connect.")
            time.sleep(3 * POLL_S)
        return [(earlier | self._heard)[site] for site in range(self.count)]

    def prepare(self, agreed: Tree, versions: Mapping[int, int]) -> None:
        bodies = {
            site: {"agreed": agreed, "versions": {site: versions[site]} if site in versions else {}}
            for site in self._heard
        }
        for site, answer in self._ask(wire.PREPARE, bodies, DEFAULT_DEADLINE_S).items():
            self._required(site, answer)
        if len(self._heard) == self.count:
            self._descriptions.parent.mkdir(exist_ok=True)
            write_atomically(self._descriptions, seal(pack(self._heard)))
            write_atomically(self._job.folder.sites, json.dumps(self._members).encode())

    def send(self, message_type: str, bodies: Mapping[int, Tree]) -> dict[int, Tree | Failure]:
        """Whatever goes wrong at a site costs only that site's part in this exchange."""
        deadline = self._job.experiment.deadline_seconds or DEFAULT_DEADLINE_S
        return {
            site: Failure(_plain(answer.reason)) if isinstance(answer, Failure) else answer
            for site, answer in self._ask(message_type, bodies, deadline).items()
        }

    def _ask(
        self, message_type: str, bodies: Mapping[int, Tree], deadline_s: float
    ) -> dict[int, Tree | Failure]:
        self._serial += 1
        run, online = self._run | {"order": [self._attempt, self._serial]}, self._online()
        answers: dict[int, Tree | Failure] = dict.fromkeys(sorted(bodies), Failure(_OFFLINE))
        asked: dict[int, _Asked] = {}
        over = threading.Event()
        for site in sorted(bodies.keys() & online.keys()):
            node, tree = online[site].node_id, {"run": run, "body": bodies[site]}
            request = wire.request(tree, message_type, node, self._run_id, deadline_s)
            if key := next(iter(self._grid.push_messages([request])), None):
                asked[site] = _Asked(node, online[site].last_activated_at, self._fetch(key, over))
        try:
            self._collect(asked, answers, deadline_s)
        finally:
            over.set()
        return answers

    def _collect(
        self, asked: dict[int, _Asked], answers: dict[int, Tree | Failure], deadline_s: float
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
                    answers[site] = self._read(site, one)
                elif online is not None and site not in online:
                    answers[site] = Failure(_OFFLINE)
                elif online is not None and online[site].last_activated_at != one.session:
                    answers[site] = Failure(_RESTARTED)
                elif waited >= deadline_s:
                    answers[site] = Failure(f"it did not answer within {deadline_s:g} s")
                else:
                    continue
                del asked[site]
            if asked and waited > _REMIND_S:
                self._tell(f"Still waiting for {self._list(asked)}.")

    def _fetch(self, key: str, over: threading.Event) -> Future[Message]:
        """A thread for each request: Flower blocks for minutes on a reply that is half uploaded."""
        future: Future[Message] = Future()
        pause = POLL_S * max(1.0, self.count / 4)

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

    def _read(self, site: int, asked: _Asked) -> Tree | Failure:
        if error := asked.reply.exception():
            return Failure(f"its reply could not be fetched ({type(error).__name__})")
        reply = asked.reply.result()
        if reply.has_error() and reply.metadata.src_node_id != asked.node:
            return Failure(_OFFLINE)  # the SuperLink answers for a node that it has lost
        return self._open(reply, lambda text: self._signed(site, text))

    def _online(self) -> dict[int, Any]:
        nodes = {node.name: node for node in self._grid.get_nodes()}
        return {site: nodes[name] for site, name in enumerate(self._names) if name in nodes}

    def _required(self, site: int, answer: Tree | Failure) -> Tree:
        if isinstance(answer, Failure):
            code = wire.NODE_FAILED if answer.code == wire.DISK_FULL else answer.code
            raise Failure(self._signed(site, answer.reason), code).error()
        return answer

    def _signed(self, site: int, text: str) -> str:
        name, text = f"site '{self._names[site]}'", _plain(text)
        return text if text.startswith((name, f"At {name}")) else f"{name}: {text}"

    def _list(self, sites: Collection[int]) -> str:
        return ", ".join(self._names[site] for site in sorted(sites))

    def _tell(self, text: str) -> None:
        """At most once a minute, and not for the summary."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _REMIND_S
            for observer in self._job.observers:
                observer.on_note(text)

    def _stored_members(self) -> Tree:
        try:
            stored = json.loads(self._job.folder.sites.read_bytes())
            return {"id": stored["id"], "sites": list(stored["sites"])}
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise InputError(f"{self._job.folder.sites} is damaged. Restore it.") from None

    def _stored_descriptions(self) -> dict[int, Tree]:
        with suppress(OSError, ValueError):
            return unpack(unseal(self._descriptions.read_bytes()))
        return {}


def _plain(text: str) -> str:
    """A site's words end up on the operator's terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:_MAX_TEXT])


def _new_members(job: Job) -> Tree:
    """Sites keep a run's state under its id, which outlives Flower's run ids."""
    return {"id": secrets.token_hex(16), "sites": list(job.sites)}
