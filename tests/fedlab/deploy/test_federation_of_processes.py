"""One federation of real processes, which all of these tests share."""

import re
import shutil
import sys

import pytest
from kit import FEDLAB, assert_same_models
from sites import NAMES, assert_c_is_the_mean, scaffold

import fedlab
from fedlab.deploy import keys, membership

PROBE = """
import json, ssl, sys, http.client
host, port, authority, *requests = sys.argv[1:]
trusted = ssl.create_default_context(cafile=authority)
for method, path in (request.split() for request in requests):
    connection = http.client.HTTPSConnection(host, int(port), context=trusted)
    connection.request(method, path, b"", {"content-type": "application/protobuf"})
    print(connection.getresponse().status)
"""

CONNECT = """
import sys, pathlib
from fedlab.deploy import kits, link
for folder in sys.argv[1:]:
    try:
        with link.as_site(kits.SiteKit(pathlib.Path(folder))):
            print("accepted")
    except link.NoConnection as error:
        print(error)
"""

pytestmark = [pytest.mark.long, pytest.mark.flower]


def test_scaffold_matches_the_simulation_and_sites_log_what_left(federation, tables, run):
    path = federation.experiment("scaffold", scaffold("absent") | {"rounds": 3})
    submitted = federation.call("server", *federation.operator("submit", path, "--out", "run"))
    assert submitted.returncode == 0, submitted.stdout + submitted.stderr
    assert "round 3/3" in submitted.stdout
    real, simulated = (
        fedlab.load(federation.folder / "server/run"),
        run(scaffold(tables), "rounds=3"),
    )
    assert_same_models(real, simulated, 1e-6)
    shared = {name: simulated.metrics[name] for name in real.metrics}  # others need small counts
    assert "test_loss" in shared and real.metrics == pytest.approx(shared, abs=1e-5)
    assert_c_is_the_mean(real, federation.kits)
    sent = federation.sent("west")
    assert [line["kind"] for line in sent[:2]] == ["describe", "prepare"]
    trained = [line for line in sent if "train" in line["kind"]]
    assert [line["round"] for line in trained] == [1, 2, 3]
    assert all(line["bytes"] > real.summary["bytes_up"] / 9 for line in trained)


def test_status_and_check_find_all_well(federation):
    federation.wait(lambda: all("Started worker" in federation.log(name) for name in NAMES))
    status = federation.operator("status")
    federation.wait(lambda: federation.call("server", *status).stdout.count("online since") == 3)
    command = "deploy", "check", "kit", "--data", federation.data["east"]
    checked = federation.call("east", *FEDLAB, *command)
    assert checked.returncode == 0 and checked.stdout.count("ok  ") == 6, checked.stdout


def test_the_logs_of_all_that_have_no_error_and_the_servers_has_nothing_from_a_site(federation):
    for host in federation.hosts:
        assert not re.search("ERROR|Traceback|Warning", federation.log(host))
    lines = federation.log("server").splitlines()
    assert all(line.startswith(("Started ", "Serving ")) for line in lines), lines


def statuses(federation, address, authority, *requests):
    probe = sys.executable, "-c", PROBE, *address, authority, *requests
    return federation.call("east", *probe).stdout.split()


def test_only_the_calls_of_nodes_get_through_nginx(federation):
    closed = [
        "POST /v1/control/start-run",
        "POST /v1/control/register-node",
        "POST /v1/fleet/register-node",
        "POST /v1/runtime/acquire-task",
        "POST /v1/fleet/../control/start-run",
        "POST /v1/control/start-run/../../fleet/get-run",
        "POST /v1/fleet/get-run%2f..%2f..%2fcontrol/start-run",
        "POST /v1/fleet/get-run?x",
        "GET /v1/fleet/get-run",
        "GET /docs",
    ]
    kit = federation.kits["east"]
    found = statuses(federation, kit.server, kit.authority, *closed, "POST /v1/fleet/get-run")
    assert found == ["403"] * len(closed) + ["401"]  # the last one lacks only a signature


def test_a_site_can_neither_submit_nor_register(federation):
    kit, home = federation.kits["east"], federation.folder / "east"
    (home / "flower").mkdir()
    connections = {
        "gate": kit.server,
        "direct": kit.server._replace(port=federation.server.control.port),
    }
    (home / "flower/config.toml").write_text(
        "".join(
            f'[superlink.{name}]\naddress = "{address}"\nroot-certificates = "{kit.authority}"\n'
            for name, address in connections.items()
        )
    )
    (home / "new.pub").write_text(keys.PrivateKeys.generate().public.node_key)
    (home / "app").mkdir()
    (home / "app/pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "1.0"\n[tool.flwr.app]\npublisher = "east"\n'
        'components = {serverapp = "a:server", clientapp = "a:client"}\n'
    )
    (home / "app/a.py").write_text("server = client = None")
    attempts = {("run", "app", "gate"): "403", ("supernode", "register", "new.pub", "gate"): "403"}
    if federation.namespaces:
        attempts["run", "app", "direct"] = "unavailable"
    for words, reason in attempts.items():
        tried = federation.call("east", "flwr", *words, FLWR_HOME=str(home / "flower"))
        assert tried.returncode and reason in tried.stdout + tried.stderr, tried.stderr


def test_an_added_key_gets_in_but_no_unknown_or_revoked_key_and_no_other_authority(federation):
    home, on_server = federation.folder / "east", federation.folder / "server"
    public = shutil.copy(membership.make_keys(home / "added"), on_server)
    assert not federation.call("server", *federation.operator("add", f"south={public}")).returncode
    membership.make_keys(home / "unknown")
    for kit in ("added", "unknown"):
        shutil.copytree(on_server / "sites/south", home / kit, dirs_exist_ok=True)
    shutil.copytree(home / "added", home / "misled")
    (home / "misled/ca.crt").write_bytes(keys.new_authority().certificate)

    def connect(*kits):
        return federation.call("east", sys.executable, "-c", CONNECT, *kits).stdout.splitlines()

    added, unknown, misled = connect("added", "unknown", "misled")
    assert added == "accepted" and "refuses this key" in unknown
    assert "no valid certificate from the authority" in misled
    assert not federation.call("server", *federation.operator("revoke", "south")).returncode
    assert "refuses this key" in connect("added")[0]
