"""Sites, the SuperLink and the ServerApp are killed at random moments of one long run."""

import os
import random
import re
import shutil
import time
from contextlib import suppress

import psutil
import pytest
from kit import model_bytes
from sites import NAMES, Sites, scaffold

import fedlab
from fedlab.protocol import checkpoint, wire
from fedlab.protocol.run_folder import RunFolder

pytestmark = pytest.mark.long  # too slow for `make test-flower`

KILLS, SEED = 50, int(os.environ.get("FEDLAB_KILL_SEED", 0))
ON_SERVER = "SuperLink", "ServerApp", "nginx"
VICTIMS = [
    [(name, "worker") for name in NAMES],
    [("server", "SuperLink")],
    [("server", "ServerApp")],
]


def accepted(folder):
    """The last round that has a checkpoint."""
    newest = checkpoint.files(folder.checkpoints)[:1]
    return int(newest[0].stem.removeprefix("round-")) if newest else 0


def trained(lines):
    return {line["round"] for line in lines if "train" in line["kind"]}


def is_running(federation, host, name):
    with suppress(psutil.NoSuchProcess):
        return federation.process(host, name).status() != psutil.STATUS_ZOMBIE
    return False


def test_random_kills_lose_no_accepted_round(federation, tables, tmp_path):
    rng, folder = random.Random(SEED), RunFolder(federation.folder / "server/run")
    path = federation.experiment("long", scaffold("absent") | {"rounds": 100_000})
    submit = federation.spawn("server", "run", *federation.operator("submit", path, "--out", "run"))

    def wait(condition):
        federation.wait(lambda: submit.poll() is not None or condition())
        assert submit.poll() is None, federation.log("run")

    before_kills, is_second = [], False
    for _ in range(KILLS):
        # A third of the kills come while the federation recovers from the one before.
        is_second = bool(before_kills) and not is_second and rng.random() < 0.5
        if is_second:
            time.sleep(rng.uniform(0, 10))
        else:
            target = accepted(folder) + 3
            wait(lambda target=target: accepted(folder) >= target)
            time.sleep(rng.uniform(0, 0.5))
        victim = rng.choice(rng.choice(VICTIMS))
        wait(lambda victim=victim: is_running(federation, *victim))
        last = accepted(folder)
        sent = {name: len(federation.sent(name)) for name in NAMES}
        before_kills.append((last, folder.read_metrics()[: last - 1], sent))
        federation.kill(federation.process(*victim))
        print(f"Killed {victim} after round {last}.")

    # `submit` has seen all of that through. Last, the server's machine goes down.
    target = accepted(folder) + 3
    wait(lambda: accepted(folder) >= target)
    federation.kill(submit, federation.supervisors["server"])
    federation.wait(lambda: not any(is_running(federation, "server", name) for name in ON_SERVER))
    federation.start("server")
    federation.wait(lambda: federation.log("server").count("Serving") == 2)
    rounds = accepted(folder) + 3
    ended = federation.call("server", *federation.operator("resume", "run", f"rounds={rounds}"))
    assert ended.returncode == 0, ended.stdout + ended.stderr

    results = fedlab.load(folder.path)
    assert [line["round"] for line in results.history] == [*range(1, rounds + 1)]
    for last, history, sent in before_kills:
        assert results.history[: len(history)] == history
        for name, count in sent.items():
            lines = federation.sent(name)
            assert all(round > last for round in trained(lines[:count]) & trained(lines[count:]))

    # The same rounds in one process, with no kill, where the same sites miss the same rounds.
    calm = Sites(tmp_path, as_written=True)
    shutil.copytree(tables, calm.data, dirs_exist_ok=True)
    notes = "\n".join(results.summary["notes"])
    for round, name in re.findall(r"^Round (\d+): dropped client \d \((\w+)\)", notes, re.M):
        calm.faults[name, int(round)] = lambda _, __, request: [
            wire.refusal(wire.NODE_FAILED, "absent", request)
        ]
    print(f"{rounds} rounds, from which a site was dropped {len(calm.faults)} times.")
    assert model_bytes(calm.run(scaffold(calm.data), f"rounds={rounds}")) == model_bytes(results)
