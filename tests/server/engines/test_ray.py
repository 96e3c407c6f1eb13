"""The ray engine with real processes. Each test has a network namespace where one can be made."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from kit import FEDLAB, SMALL, model_bytes
from processes import call, quiet_environment, started_with, wait_until

import fedlab
from fedlab.core import Strategy
from fedlab.protocol.config import load_experiment
from fedlab.protocol.run_folder import RunFolder
from fedlab.server.engines.ray_cluster import share_out

PLUGIN = '''
import json, os, signal
from pathlib import Path

import psutil

from fedlab.strategies.scaffold import Scaffold


class Dying(Scaffold):
    """Kills its worker in the middle of a round, once, and notes who listens where."""

    trace: str

    def upload(self, local):
        trace = Path(self.trace.removeprefix("at:"))
        if 1 in local.clients and local.state["c"]["0.bias"].any() and not trace.exists():
            found = psutil.net_connections()
            ours = [c for c in found if c.pid and marked(c.pid)]
            addresses = {end.ip for c in ours for end in (c.laddr, c.raddr) if end}
            commands = [" ".join(p.cmdline()) for p in psutil.process_iter() if marked(p.pid)]
            trace.write_text(json.dumps([sorted(addresses), commands]))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().upload(local)


def marked(pid):
    try:
        process = psutil.Process(pid)
        family = [process, *process.parents()]
        return any("--engine=ray" in member.cmdline() for member in family)
    except psutil.Error:
        return False
'''
SETTINGS = ["supervised", "rounds=6", "clients.count=4", "clients.per_round=3", "state_memory_mb=0"]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@contextmanager
def two_hosts():
    """Two namespaces, 10.77.0.1 and 10.77.0.2, joined by a cable and to nothing else."""
    names = [f"fedlab-ray-{os.getpid()}-{side}" for side in (1, 2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs the right to make network namespaces")
        ip(f"link add cable netns {names[0]} type veth peer cable netns {names[1]}")
        for side, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{side}/24 dev cable")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} route add default via 10.77.0.{3 - side}")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.mark.long
@pytest.mark.flower
def test_a_dead_worker_is_replaced_and_ray_stays_on_loopback(run, tmp_path):
    (tmp_path / "dying.py").write_text(PLUGIN)
    plugin = f"strategy.name={tmp_path}/dying.py:Dying", f"strategy.trace=at:{tmp_path}/trace"
    with two_hosts() as (host, _), quiet_environment(tmp_path / "home") as quiet:
        # The engine must be quiet by itself. The namespace leads nowhere if it is not.
        (tmp_path / "home/ray_bootstrap_config.yaml").unlink()
        bare = {name: value for name, value in quiet.items() if not name.startswith("RAY_")}
        command = *FEDLAB, "run", *SETTINGS, *plugin, "--engine=ray", "--workers=2"
        result = call(*host, *command, "--out", tmp_path / "out", env=bare)
        assert result.returncode == 0, result.stderr
        wait_until(lambda: not started_with(quiet), timeout=10)
        neighbours = call(*host, "ip", "-4", "neighbour").stdout
    addresses, commands = json.loads((tmp_path / "trace").read_text())
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert neighbours == ""  # nothing ever asked for the gateway
    assert not (tmp_path / "home/.ray").exists()
    on_ray, local = (
        fedlab.load(tmp_path / "out"),
        run(*SETTINGS, "strategy.name=scaffold", workers=2),
    )
    assert on_ray.summary["notes"] == [] and on_ray.history == local.history
    assert model_bytes(on_ray) == model_bytes(local)
    resumed = fedlab.resume(on_ray.folder, "rounds=8", engine="local", quiet=True)
    assert model_bytes(resumed) == model_bytes(fedlab.resume(local.folder, "rounds=8", quiet=True))


@pytest.mark.long
@pytest.mark.flower
def test_a_cluster_of_two_hosts_that_share_no_folder(run, tmp_path):
    study, scratch = tmp_path / "study", tempfile.mkdtemp()  # Ray's socket paths must be short
    study.mkdir()
    header = "@attribute x numeric\n@attribute a {0,1}\n@attribute b {0,1}\n@data\n"
    (study / "d.arff").write_text(
        header + "".join(f"{n % 7},{n % 2},{n % 3 // 2}\n" for n in range(90))
    )
    (study / "d.xml").write_text('<labels><label name="a"/><label name="b"/></labels>')
    (study / "mine.py").write_text("from fedlab.strategies.scaffold import Scaffold as Mine")
    settings = *SETTINGS, f"data.path={study}/d.arff", f"strategy.name={study}/mine.py:Mine"
    start = "ray start --block --num-cpus=1 --object-store-memory=100000000 --disable-usage-stats"
    head = (
        f"{start} --head --node-ip-address=10.77.0.1 --include-dashboard=false --temp-dir={scratch}"
    )
    hidden = f"mount -t tmpfs none {study} && mount -t tmpfs none {scratch}"
    worker = f"{hidden} && {start} --address=10.77.0.1:6379 --node-ip-address=10.77.0.2"
    with two_hosts() as hosts, quiet_environment(tmp_path / "home") as quiet:
        environment = quiet | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "PYTHONUNBUFFERED": "1"}
        for host, script in zip(hosts, (head, worker), strict=True):
            with (log := tmp_path / f"{host[-1]}.log").open("w") as file:
                subprocess.Popen(
                    [*host, "sh", "-c", script], env=environment, stdout=file, stderr=file
                )
            wait_until(lambda log=log: "Ray runtime started" in log.read_text())
        joining = "ray_address=10.77.0.1:6379", "--engine=ray", f"--out={study}/out"
        result = call(*hosts[0], *FEDLAB, "run", *settings, *joining, env=environment)
    shutil.rmtree(scratch, ignore_errors=True)
    assert result.returncode == 0, result.stderr
    on_cluster = fedlab.load(study / "out")
    assert on_cluster.summary["workers"] == 2  # each host has one CPU, so each ran one
    assert model_bytes(on_cluster) == model_bytes(run(*settings, workers=2))


def test_an_object_of_this_process_is_refused_before_ray_starts(run):
    class Mine(Strategy):
        pass

    with pytest.raises(fedlab.InputError, match="local engine"):
        run(SMALL, {"strategy.name": Mine}, engine="ray")
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()


@pytest.mark.parametrize(
    ("changes", "workers", "gpus", "expected"),
    [
        ([], None, 0, (6, 0)),
        (["threads=4"], None, 0, (2, 0)),
        ([], None, 2, (2, 1.0)),
        ([], 3, 1, (3, 0.3333)),
        ([], 3, 2, (3, 0.5)),
        (["gpus_per_worker=0.25"], None, 1, (4, 0.25)),
        (["device=cpu"], 2, 2, (2, 0)),
        (["device=cuda"], 1, 0, "Ray finds no GPU"),
        (["gpus_per_worker=0.6"], 3, 2, "hold 2 workers"),
        ([], 9, 0, "8 CPUs"),
    ],
)
def test_workers_share_what_the_cluster_has(changes, workers, gpus, expected):
    experiment, cluster = load_experiment(SMALL, changes), {"CPU": 8.0, "GPU": gpus}
    if isinstance(expected, str):
        with pytest.raises(fedlab.InputError, match=expected):
            share_out(experiment, workers, cluster)
    else:
        count, resources = share_out(experiment, workers, cluster)
        assert (count, resources["num_gpus"]) == expected


@pytest.mark.long
@pytest.mark.parametrize("victim", ["raylet", "gcs_server"])
def test_a_dead_node_ends_the_run_within_a_minute_and_it_resumes(run, tmp_path, victim):
    settings, out = ["supervised", "clients.count=2", "strategy.name=scaffold"], tmp_path / "out"
    command = *FEDLAB, "run", *settings, "rounds=100000", "--engine=ray", "--workers=1"
    with quiet_environment(tmp_path / "home") as quiet, (tmp_path / "said").open("w") as said:
        driver = psutil.Popen([*command, "--out", out], env=quiet, stdout=said, stderr=said)
        family = [driver]
        try:
            wait_until(lambda: len(RunFolder(out).read_metrics()) > 3, timeout=240)
            family += driver.children(recursive=True)
            next(process for process in family if process.name() == victim).kill()
            assert driver.wait(60) == 1
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert "error: a Ray node died" in (tmp_path / "said").read_text()
    rounds = f"rounds={fedlab.load(out).summary['rounds'] + 2}"
    resumed = fedlab.resume(out, rounds, engine="local", quiet=True)
    assert model_bytes(resumed) == model_bytes(run(*settings, rounds))
