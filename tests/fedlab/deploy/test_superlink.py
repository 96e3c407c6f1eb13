"""fedlab's SuperLink in a thread, with the real clients of sites, operator and ServerApp."""

import gc
import hashlib
import json
import logging
import os
import socket
import ssl
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import Array
from flwr.common.serde import run_from_proto
from flwr.proto import fleet_pb2, node_pb2, runtime_pb2
from flwr.supercore.inflatable import inflatable_utils
from flwr.superlink.grid.http_grid import HttpGrid
from flwr.supernode.fleet_http_connection import http_request_response
from processes import free_port, wait_until

from fedlab.deploy import bundle, flower, launcher, link, membership, node, owner_only, services
from fedlab.deploy.flower import api, messages
from fedlab.deploy.flower.fleet import Offer
from fedlab.deploy.flower.grid import SiteGrid
from fedlab.deploy.flower.state import State
from fedlab.deploy.journal import Journal
from fedlab.deploy.keys import PrivateKeys
from fedlab.deploy.kits import Address, SiteKit
from fedlab.deploy.superlink import superlink
from fedlab.protocol import wire
from fedlab.server import transport
from fedlab.server.nodes import Failure

NAMES = "east", "north"
SMALL, LARGE = b"s" * 100, b"L" * (messages.MAX_INLINE_BYTES + 1)


def app_named(name):
    project = bundle.own_files()["pyproject.toml"].replace(b"fedlab-flower", name.encode())
    with warnings.catch_warnings(action="ignore"):  # Flower's use of pathspec is deprecated
        return flower.build_bundle({"pyproject.toml": project, "a.py": b""})


FEDLAB = app_named("fedlab-flower")


@pytest.fixture
def kit(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "HOLD_NODE_S", 0.05)
    monkeypatch.setattr(api, "HOLD_SERVERAPP_S", 0.05)
    monkeypatch.setattr(transport, "POLL_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return membership.found(tmp_path / "kits", Address("127.0.0.1", 1), NAMES, free_port())


@contextmanager
def serving(kit):
    """A SuperLink. The sites reach it without nginx, which would only pass their calls on."""
    state = State(Journal(kit))
    server = superlink(kit, state)
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started)
        with ExitStack() as stack:
            yield Federation(kit, state, stack)
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def live(kit):
    with serving(kit) as federation:
        federation.start_run()
        yield federation


class Federation:
    def __init__(self, kit, state, stack):
        self.kit, self.state, self._stack = kit, state, stack
        self.control = stack.enter_context(link.connect(kit))
        self.calls = []

    def key(self, name):
        return PrivateKeys.read(membership.site_folder(self.kit, name)).node

    def site(self, name):
        fleet = flower.Fleet(self.kit.control, self.kit.authority, self.key(name))
        fleet._client._client.event_hooks["request"].append(self._record)
        return self._stack.enter_context(fleet), fleet.activate()

    def start_run(self):
        self.run = self.control.start(FEDLAB, {"out": "somewhere"})
        trusted, token = self.kit.authority.read_bytes(), self.state.claim(self.run)
        self.stock = HttpGrid(str(self.kit.control), root_certificates=trusted, token=token)
        self._stack.callback(self.stock.close)
        client = self.stock._runtime_client
        given = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        client._client.event_hooks["request"].append(self._record)
        self.stock.set_run(run_from_proto(given.run))
        self.grid = SiteGrid(self.stock)

    def request(self, node, tree):
        return wire.request(tree, wire.EXCHANGE, node, self.run)

    def ask(self, node, tree):
        (key,) = self.grid.push_messages([self.request(node, tree)])
        return key

    def holds_nothing(self):
        state = self.state
        return not (state.message_ins_store or state.message_res_store or len(state.object_store))

    def _record(self, request):
        self.calls.append(request.url.path.removeprefix("/v1/"))


def echo(fleet, node):
    request = fleet.download(node, fleet.poll(node))
    fleet.reply(node, wire.reply(wire.read(request), request))


def begin_reply(fleet, node, reply):
    """As a site that is cut off before it has uploaded the objects."""
    message = messages.outgoing(reply)
    request = fleet_pb2.PushMessagesRequest(
        node=node_pb2.Node(node_id=node),
        messages_list=[message.header],
        message_object_trees=[message.tree],
    )
    return fleet._client.PushMessages(request)


def test_a_small_exchange_takes_two_calls_on_each_side_and_leaves_nothing(live):
    sites = [live.site(name) for name in NAMES]
    live.calls.clear()
    keys = live.grid.push_messages(live.request(node, [node % 7, SMALL]) for _, node in sites)
    for site in sites:
        echo(*site)
    replies = live.grid.pull_messages(keys)
    assert [wire.read(reply) for reply in replies] == [[node % 7, SMALL] for _, node in sites]
    at_a_site = ["fleet/pull-messages", "fleet/push-messages"]
    assert live.calls == ["runtime/push-messages", *at_a_site * 2, "runtime/await-replies"]
    assert live.holds_nothing()


def test_no_content_waits_for_the_garbage_collector(live):
    def held():
        arrays = (one for one in gc.get_objects() if type(one) is Array)
        return sum(b"CONTENT" in array.data for array in arrays)

    fleet, node_id = live.site("east")
    worker = SimpleNamespace(
        must_restart_for=lambda *_: False, serve=lambda task, _: wire.reply("CONTENT", task.message)
    )
    gc.disable()
    try:
        key = live.ask(node_id, "CONTENT")
        node.Node(fleet, node_id, worker).serve(fleet.poll(node_id))
        assert len(live.grid.pull_messages([key])) == held() == 1
        live.ask(node_id, None)
        assert held() == 0
    finally:
        gc.enable()


def test_a_large_exchange_goes_by_objects_and_leaves_nothing(live):
    fleet, node = live.site("east")
    key = live.ask(node, LARGE)
    echo(fleet, node)
    assert [wire.read(reply) for reply in live.grid.pull_messages([key])] == [LARGE]
    assert "fleet/push-object" in live.calls and live.holds_nothing()
    assert not live.state._object_push_sessions


@pytest.mark.parametrize("tree", [SMALL, LARGE], ids=["small", "large"])
def test_a_stock_grid_and_a_stock_supernodes_connection_work_too(live, tree):
    fleet, node = live.site("east")
    (key,) = live.stock.push_messages([live.request(node, tree)])
    echo(fleet, node)
    assert [wire.read(reply) for reply in live.stock.pull_messages([key])] == [tree]

    keys = live.key("north"), live.key("north").public_key()
    trusted = live.kit.authority.read_bytes()
    with http_request_response(str(live.kit.control), False, trusted, keys) as connection:
        node, receive, send, _, _, pull, push, confirm = connection
        key = live.ask(node, tree)
        request = inflatable_utils.pull_and_inflate_object_from_tree(
            receive()[1], lambda name: pull(live.run, name), lambda name: confirm(live.run, name)
        )
        vars(request.metadata)["_message_id"] = key
        sent = messages.outgoing(reply := wire.reply(wire.read(request), request))
        wanted, session = send(reply, sent.tree, 0.0)
        messages.upload([sent], wanted, lambda *part: push(live.run, session, *part))
    assert [wire.read(reply) for reply in live.grid.pull_messages([key])] == [tree]
    assert live.holds_nothing()


def test_waiting_polls_take_no_thread_and_a_request_wakes_them(live, monkeypatch):
    monkeypatch.setattr(api, "HOLD_NODE_S", 25)
    (fleet, node), polls, waiting = live.site("east"), 60, []  # the server has 40 threads
    monkeypatch.setattr(live.state, "polled", waiting.append)
    with ThreadPoolExecutor(polls) as pool:
        offers = [pool.submit(fleet.poll, node) for _ in range(polls)]
        wait_until(lambda: len(waiting) == polls, 20)
        key = live.ask(node, SMALL)
    assert [offer.result().tree.object_id for offer in offers] == [key] * polls


def test_a_half_uploaded_reply_holds_nobody_up_and_is_given_up_with_its_site(live):
    (fleet, node), north = live.site("east"), live.site("north")
    keys = [live.ask(node, SMALL), live.ask(north[1], SMALL)]
    request = fleet.download(node, fleet.poll(node))
    assert begin_reply(fleet, node, wire.reply(LARGE, request)).objects_to_push
    echo(*north)
    assert [reply.metadata.src_node_id for reply in live.grid.pull_messages(keys)] == [north[1]]
    assert fleet.poll(node) is None
    (lost,) = live.grid.pull_messages(keys[:1])
    assert lost.has_error() and lost.metadata.src_node_id != node and live.holds_nothing()


def test_a_lost_request_comes_again_but_not_to_the_process_after_one_that_died_of_it(live):
    fleet, node = live.site("east")
    key = live.ask(node, SMALL)
    assert [fleet.poll(node).tree.object_id for _ in range(2)] == [key, key]
    link.release(fleet, node)
    assert fleet.activate() == node and fleet.poll(node) is None


def test_a_late_reply_is_dropped_and_a_late_site_gets_only_the_newest_request(live):
    fleet, node = live.site("east")
    live.ask(node, 1)
    first = fleet.download(node, fleet.poll(node))
    for tree in (2, 3):
        assert live.grid.pull_messages([key := live.ask(node, tree)]) == []
    fleet.reply(node, wire.reply(LARGE, first))
    echo(fleet, node)
    assert [wire.read(reply) for reply in live.grid.pull_messages([key])] == [3]
    assert live.holds_nothing()


def test_a_site_can_answer_only_its_own_requests(live):
    (fleet, node), north = live.site("east"), live.site("north")
    key = live.ask(north[1], SMALL)
    request = north[0].download(north[1], north[0].poll(north[1]))
    fleet.reply(node, wire.reply(SMALL, request))
    fleet.reply(node, live.request(north[1], SMALL))
    assert list(live.state.message_ins_store) == [key] and not live.state.message_res_store


def test_the_transport_names_why_a_site_has_no_reply(live):
    (fleet, node), north = live.site("east"), live.site("north")
    carrier = transport.Transport(live.grid, live.run, [*NAMES, "west"], print)

    def restart():
        wait_until(lambda: fleet.poll(node))
        live.state.nodes[node].last_activated_at = "9999"

    with ThreadPoolExecutor() as pool:
        pool.submit(restart)
        answers = carrier.ask(wire.EXCHANGE, dict.fromkeys(range(3)), 2)
    late = "it did not answer within 2 s"
    assert list(answers.values()) == [*map(Failure, (transport.RESTARTED, late, transport.OFFLINE))]
    assert north[0].poll(north[1])


def test_a_node_that_must_load_other_code_hands_its_request_to_its_next_process(live, monkeypatch):
    fleet, node_id = live.site("east")
    key = live.ask(node_id, SMALL)
    worker = SimpleNamespace(must_restart_for=lambda *_: True)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "execv", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        node.Node(fleet, node_id, worker).serve(fleet.poll(node_id))
    worker.must_restart_for = lambda *_: False
    worker.serve = lambda task, announced: wire.reply([announced, task.bundle], task.message)
    node.Node(fleet, node_id, worker).serve(Offer.from_text(*os.environ.values()))
    (reply,) = live.grid.pull_messages([key])
    assert wire.read(reply) == [hashlib.sha256(FEDLAB).hexdigest(), FEDLAB]


def test_a_site_that_starts_twice_or_is_checked_causes_no_error(live, caplog):
    site = SiteKit(membership.site_folder(live.kit, "east"))
    settings = site.path / "site.toml"
    settings.write_text(settings.read_text().replace("127.0.0.1:1", str(live.kit.control)))
    logging.getLogger("flwr").addHandler(caplog.handler)
    try:
        for _ in range(2):
            with link.as_site(site) as (fleet, node):
                link.release(fleet, node)
                fleet.activate()
        assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
        with link.as_site(site) as (fleet, node), pytest.raises(flower.Refused):
            fleet.activate()  # which is one: the key is in use
        assert "ERROR" in caplog.text
    finally:
        logging.getLogger("flwr").removeHandler(caplog.handler)


def test_only_a_registered_key_or_a_token_opens_the_new_routes(live):
    _, node = live.site("east")
    north, _ = live.site("north")
    with pytest.raises(flower.Refused, match="401"):
        north.poll(node)
    trusted = ssl.create_default_context(cafile=live.kit.authority)
    for path in (messages.AWAIT_REPLIES, "/v1/fleet/push-messages", "/v1/runtime/acquire-task"):
        headers = {"content-type": "application/protobuf"}
        answer = httpx.post(f"https://{live.kit.control}{path}", headers=headers, verify=trusted)
        assert answer.status_code == 401, path


LIST_NODES = """
import http.client, os, ssl, sys
port, authority, user = sys.argv[1:]
trusted = ssl.create_default_context(cafile=authority)
connection = http.client.HTTPSConnection("127.0.0.1", int(port), context=trusted)
"127.0.0.1".encode("idna")  # imported now: the other user may not be able to read it
os.setuid(int(user))
connection.request("POST", "/v1/control/list-nodes", b"", {"content-type": "application/protobuf"})
print(connection.getresponse().status)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_the_control_port_is_closed_to_other_users(live):
    def status(user):
        words = live.kit.control.port, live.kit.authority, user
        return int(subprocess.check_output([sys.executable, "-c", LIST_NODES, *map(str, words)]))

    assert (status(0), status(65534)) == (200, 403)


def test_a_connection_that_its_client_has_closed_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert owner_only.user_of(*ends) == os.geteuid()
        assert owner_only.user_of(*ends) is None


def test_a_run_and_the_sites_ids_outlive_the_superlink_but_no_reply_is_on_disk(kit):
    with serving(kit) as before:
        before.start_run()
        before.control.stop(stopped := before.run)
        before.start_run()
        fleet, node = before.site("east")
        before.ask(node, None)
        fleet.reply(node, wire.reply(b"MARKER", fleet.download(node, fleet.poll(node))))
    files = [path for path in kit.path.rglob("*") if path.is_file()]
    assert not any(b"MARKER" in path.read_bytes() for path in files)
    with serving(kit) as after:
        runs = {run.id: (run.status, run.config) for run in after.control.runs()}
        config = {"out": "somewhere"}
        assert runs == {before.run: ("pending", config), stopped: ("stopped", config)}
        assert after.site("east")[1] == node
    Journal(kit).abandon_all()
    with serving(kit) as restarted:
        assert restarted.control.runs(before.run)[0].status == "failed"


def test_a_lost_serverapp_is_started_again_while_the_run_gets_on(kit, tmp_path):
    tokens, journal = [], Journal(kit)

    def spawn_and_lose(token):
        tokens.append(token.read_text())
        return SimpleNamespace(pid=0, poll=lambda: -9)

    with serving(kit) as live:
        run = live.control.start(FEDLAB, {})
        journal.set_folder(run, tmp_path)
        starter = launcher.Launcher(live.state, journal, spawn_and_lose)
        for rounds in (0, 0, 0, 1, 2, 2, 2):
            (tmp_path / "summary.json").write_text(json.dumps({"rounds": rounds}))
            starter.tend()
        valid = [live.state.get_task_by_token(token) is not None for token in tokens]
        assert valid == [False] * 6 + [True]
        starter.tend()
        (end,) = live.control.runs(run)
        assert end.status == "failed" and "lost 4 times in a row" in end.details
        assert len(tokens) == 7 and not journal.can_resume(run)


def test_an_app_that_cannot_resume_is_not_started_over(kit):
    with serving(kit) as live:
        run = live.control.start(app_named("other"), {})
        lost = SimpleNamespace(pid=0, poll=lambda: -9)
        starter = launcher.Launcher(live.state, Journal(kit), lambda token: lost)
        for expected in ("starting", "failed"):
            starter.tend()
            assert live.control.runs(run)[0].status == expected


def test_the_database_of_release_1_is_deleted_when_the_server_starts(kit, monkeypatch, capsys):
    monkeypatch.setattr(services.shutil, "which", lambda *_, **__: "nginx")
    monkeypatch.setattr(services, "_require_free", lambda *_: None)
    monkeypatch.setattr(services, "_environment", lambda _: {})
    monkeypatch.setattr(services, "supervise", lambda _: None)
    kit.state.mkdir(exist_ok=True)
    for ending in ("", "-wal", "-shm"):
        (kit.state / f"superlink.db{ending}").write_text("a reply")
    services.run_server(kit)
    assert not list(kit.state.glob("superlink*")) and "Deleted" in capsys.readouterr().out
