"""A real site's side of a message. It trusts its own configuration, and little of the message."""

import fcntl
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context

from fedlab.base.process import tune_process
from fedlab.core import Node, SiteRule, Tree
from fedlab.data.adaptation import Adaptation
from fedlab.protocol.run_folder import write_atomically

from ..host import Host
from ..store import DiskStore
from .confinement import confined_experiment, only_allowed_code
from .gate import SiteHost, admit
from .privacy_limit import check_privacy_limit

_AFTER_RELEASE_1 = "after-release-1"


class Site:
    """Keeps the current run's host, with its data, between the messages that one process gets."""

    def __init__(self) -> None:
        self._current: tuple[Any, SiteHost] | None = None

    @contextmanager
    def serving(self, request: Tree, context: Context) -> Iterator[Host]:
        own, run = context.node_config, request["run"]
        if not re.fullmatch(r"[0-9a-f]{32}", str(run.get("id"))):
            raise SiteRule("it serves only a server that `fedlab deploy server` started.")
        context.state["fedlab.sent"] = _labels(request)
        folder = Path(str(own["state"])) / "runs" / run["id"]
        config = _configuration(own, run, folder)
        _require_same_adaptation(own, folder)
        _require_same_person(own, folder)
        with _in_turn(folder, run["order"]), only_allowed_code(own):
            # A resumed run reads the data afresh, so that the server notices if it has changed.
            key = dict(own), run["id"], run["order"][0], run["config"]
            if self._current is None or self._current[0] != key:
                self._current = None  # the old rows go before the new ones come
                experiment = confined_experiment(json.loads(run["config"]), folder)
                check_privacy_limit(experiment, config, run["id"])
                tune_process(experiment.threads)
                # Release 1 disclosed more, so the server's word alone does not bring it back.
                is_old = "release" in run and not (folder / _AFTER_RELEASE_1).exists()
                node = Node(config, simulated=False, folder=folder, resumes_release_1=is_old)
                admit(experiment, node)
                self._current = key, SiteHost(experiment, node, DiskStore(folder))
            host = self._current[1]
            assert isinstance(host.store, DiskStore)
            with closing(host.store):
                yield host


def _configuration(own: Mapping[str, Any], run: Tree, folder: Path) -> dict[str, Any]:
    """A run keeps the peers that it began with, so a later change of sites renumbers nobody."""
    frozen = folder / "peers.json"
    if not frozen.exists():
        peers = _read_peers(Path(own["peers"]), run.get("federation", run["sites"]), own["name"])
        chosen = [peer for peer in peers if peer["name"] in run["sites"]]
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        (folder / _AFTER_RELEASE_1).touch()
        write_atomically(frozen, (json.dumps(dict(enumerate(chosen)), indent=2) + "\n").encode())
    names = [peer["name"] for peer in _read_peers(frozen, run["sites"], own["name"])]
    kept_back = "state", "modules", "models"
    return {key: value for key, value in own.items() if key not in kept_back} | {
        "partition-id": names.index(own["name"]),
        "num-partitions": len(names),
        "peers": str(frozen),
    }


def _require_same_adaptation(own: Mapping[str, Any], folder: Path) -> None:
    """Other codes or units in a later round would be encoded as if they were the first ones."""
    stored, rules = folder / "adaptation.json", Adaptation.of_node(own)
    if not stored.exists():
        write_atomically(stored, rules.model_dump_json().encode())
    elif Adaptation.model_validate(json.loads(stored.read_bytes())) != rules:
        raise SiteRule(
            "rename, missing, recode or scale in its site.toml has changed since this run began. "
            "Restore them, or start a new run."
        )


def _require_same_person(own: Mapping[str, Any], folder: Path) -> None:
    """It decides the split, so with another one, rows that have trained would be held out."""
    stored, person = folder / "person.json", own.get("person")
    if not stored.exists():
        write_atomically(stored, json.dumps(person).encode())
    elif json.loads(stored.read_bytes()) != person:
        raise SiteRule(
            "person in its site.toml has changed since this run began, and with it the held-out "
            "rows. Restore it, or start a new run."
        )


def _read_peers(path: Path, expected: list[str], own_name: str) -> list[dict[str, str]]:
    numbered = json.loads(path.read_bytes())
    peers = [numbered[str(client)] for client in range(len(numbered))]
    names = [peer["name"] for peer in peers]
    if names != expected or own_name not in names:
        raise SiteRule(
            f"its peers.json lists {', '.join(names)}, but the run is among "
            f"{', '.join(expected)}. Give it the current peers.json."
        )
    return peers


@contextmanager
def _in_turn(folder: Path, order: list[int]) -> Iterator[None]:
    """One request at a time, and none twice: a stale one could overwrite state that counts."""
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        latest = folder / "latest.json"
        if latest.exists() and order <= json.loads(latest.read_bytes()):
            raise SiteRule("it has already served this request or a later one.")
        write_atomically(latest, json.dumps([int(number) for number in order]).encode())
        yield


def _labels(request: Tree) -> ConfigRecord:
    """The worker of release 1 reads these for its log of what left the site."""
    labels = ConfigRecord({"run": request["run"]["id"]})
    if calls := (request["body"] or {}).get("calls"):
        labels["round"] = max(int(call["round"]) for call in calls)
        labels["kind"] = "+".join(str(call["step"]) for call in calls)
    return labels
