"""Real machines: one client on each, known by name, and any of them may be late or gone."""

import json
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from flwr.app import Message
from flwr.serverapp import Grid

from fedlab.base.codec import pack, unpack
from fedlab.core import InputError, Metrics, ServerHalf, Tree
from fedlab.protocol import wire
from fedlab.protocol.checkpoint import Checkpoint, seal, unseal
from fedlab.protocol.run_folder import write_atomically

from .delivery import deliveries
from .job import Job
from .nodes import Failure, NodeNetwork
from .roll_call import RollCall
from .transport import INTERRUPTED, Transport

DEFAULT_DEADLINE_S = 3600.0  # a site can hang while its node stays online
ENDING_DEADLINE_S = 10.0
WAIT_FOR_RESTART_S = 60.0
POLL_S = 0.3
REVOKED = "it is revoked"
_REMIND_S = 60.0
_LONGEST_PAUSE_S = 10.0
_MAX_TEXT = 2000


class SiteNetwork(NodeNetwork):
    """A site's name is the one under which the operator registered its key, not its own word."""

    simulated = False

    def __init__(self, job: Job, grid: Grid, run_id: int, note: Callable[[str], None]) -> None:
        super().__init__(job, grid, run_id, note)
        self._job = job
        self._descriptions = job.folder.checkpoints / "descriptions.bin"
        self._members = self._stored_members() if job.resuming else _new_members(job)
        self._names: list[str] = self._members["sites"]
        self.site_names = self._names
        if left_out := [
            name for name in self._members.get("federation", ()) if name not in self._names
        ]:
            note(f"This run is among {', '.join(self._names)}, without {', '.join(left_out)}.")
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
        self._transport = Transport(grid, run_id, self._names, self._remind)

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
        experiment = self._job.experiment
        revoked = {site for site in earlier if self._job.is_revoked(self._names[site])}
        asked, enough = {*range(self.count)} - revoked, experiment.quorum or 1
        wait_s = experiment.wait_for_sites_seconds
        roll = RollCall(self._names, asked, wait_s, enough if earlier else None)
        self._heard = roll.heard
        self._say(f"Asking {self._list(asked)} to read their data.")
        self._call_roll(roll)
        return [(earlier | self._heard)[site] for site in range(self.count)]

    def prepare(self, agreed: Tree, versions: Mapping[int, int]) -> None:
        bodies = {
            site: {"agreed": agreed, "versions": {site: versions[site]} if site in versions else {}}
            for site in self._heard
        }
        self._say("The sites agree on their data, and are preparing for the first round.")
        self._raise_all(self._ask_to_prepare(bodies), silent=())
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

    def deliver(self, half: ServerHalf, last: Checkpoint, metrics: Metrics) -> None:
        sites = {at: name for at, name in enumerate(self._names) if not self._job.is_revoked(name)}
        bodies = deliveries(half, self._job.folder, last, metrics, sites)
        for site, answer in self.send(wire.DELIVER, bodies).items():
            if isinstance(answer, Failure):
                self._say(
                    f"{self._names[site]} has not received the results: {answer.reason.rstrip('.')}"
                    ". `fedlab deploy resume` sends them again."
                )

    def end(self, rounds: int) -> None:
        """Not why: the reason may be another site's."""
        ending = {"status": "failed", "rounds": rounds}
        with suppress(Exception):  # the run's own error is the one to report
            self._ask(wire.DELIVER, dict.fromkeys(self._heard, ending), ENDING_DEADLINE_S)

    def _ask(
        self, message_type: str, bodies: Mapping[int, Tree], deadline_s: float
    ) -> dict[int, Tree | Failure]:
        self._serial += 1
        run = self._run | {"order": [self._attempt, self._serial]}
        trees = {site: {"run": run, "body": body} for site, body in bodies.items()}
        replies = self._transport.ask(message_type, trees, deadline_s)
        return {site: self._read(site, reply) for site, reply in replies.items()}

    def _ask_to_prepare(self, bodies: Mapping[int, Tree]) -> dict[int, Tree | Failure]:
        """No site can be dropped from this, so one that is just restarting is asked again."""
        answers = self._ask(wire.PREPARE, bodies, DEFAULT_DEADLINE_S)
        end = time.monotonic() + WAIT_FOR_RESTART_S
        while time.monotonic() < end:
            failed = {site: one for site, one in answers.items() if isinstance(one, Failure)}
            again = {site: bodies[site] for site, f in failed.items() if f.reason in INTERRUPTED}
            if not again:
                break
            time.sleep(POLL_S)
            answers |= self._ask(wire.PREPARE, again, DEFAULT_DEADLINE_S)
        return answers

    def _read(self, site: int, reply: Message | Failure) -> Tree | Failure:
        if isinstance(reply, Failure):
            return Failure(REVOKED) if self._job.is_revoked(self._names[site]) else reply
        return self._open(reply, lambda text: self._signed(site, text))

    def _remind(self, sites: Collection[int]) -> None:
        self._tell(f"Still waiting for {self._list(sites)}.")

    def _call_roll(self, roll: RollCall) -> None:
        """A site that awaits approval says so at once, and is asked again."""
        awaited, told = "", set[int]()
        while True:
            roll.record(self._ask(wire.DESCRIBE, dict.fromkeys(roll.missing), DEFAULT_DEADLINE_S))
            if roll.is_over():
                break
            for site in sorted(roll.refused.keys() - told):
                self._say(f"Refused by {self._signed(site, roll.refused[site].reason)}")
            told |= roll.refused.keys()
            if awaited != (awaited := roll.awaited()):
                self._quiet_until = 0.0
            self._tell(f"Waiting for {awaited}.")
            time.sleep(min(3 * POLL_S + roll.waited() / 50, _LONGEST_PAUSE_S))
        self._raise_all(roll.refused, roll.missing)

    def _raise_all(self, answers: Mapping[int, Tree | Failure], silent: Collection[int]) -> None:
        failed = {site: one for site, one in sorted(answers.items()) if isinstance(one, Failure)}
        if not failed:
            return
        lines = [self._signed(site, one.reason) for site, one in failed.items()]
        if silent:
            lines.append(f"Not heard from yet: {self._list(silent)}.")
        # A resumed run goes further back only if lost state is all that is wrong.
        codes = [one.code for one in failed.values() if one.code != wire.LOST_STATE]
        code = next(iter(codes), wire.LOST_STATE)
        code = wire.NODE_FAILED if code == wire.DISK_FULL else code
        raise Failure("\n".join(lines), code).error()

    def _signed(self, site: int, text: str) -> str:
        name, text = f"site '{self._names[site]}'", _plain(text)
        return text if text.startswith((name, f"At {name}")) else f"{name}: {text}"

    def _list(self, sites: Collection[int]) -> str:
        return ", ".join(self._names[site] for site in sorted(sites))

    def _tell(self, text: str) -> None:
        """At most once a minute, and not for the summary."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _REMIND_S
            self._say(text)

    def _say(self, text: str) -> None:
        for observer in self._job.observers:
            observer.on_note(text)

    def _stored_members(self) -> Tree:
        try:
            stored = json.loads(self._job.folder.sites.read_bytes())
            whole = {"federation": list(stored["federation"])} if "federation" in stored else {}
            return {"id": stored["id"], "sites": list(stored["sites"]), **whole}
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
    members = {"id": secrets.token_hex(16), "sites": list(job.chosen_sites or job.sites)}
    return members | ({"federation": list(job.sites)} if job.chosen_sites else {})
