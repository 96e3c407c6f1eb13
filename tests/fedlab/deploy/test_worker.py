"""The bundle's hash, the worker's own rules, the supervisor, and Flower's private parts."""

import hashlib
import inspect
import io
import json
import os
import re
import zipfile
from contextlib import nullcontext

import psutil
import pytest
from flwr.app import Context, RecordDict
from flwr.cli.build import build_fab_from_disk
from kit import ROOT
from processes import wait_until
from sites import Sites

from fedlab.deploy import bundle, flower, submission, supernode, supervisor, templates, worker
from fedlab.deploy.fitting import fit_to_sites
from fedlab.protocol import wire
from fedlab.protocol.config import load_experiment

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pathspec")


def test_a_checkout_and_an_installation_have_one_hash():
    built = bundle.unpack(build_fab_from_disk(ROOT))
    submitted = bundle.unpack(flower.build_bundle(bundle.own_files()))
    assert bundle.code_hash(built) == bundle.code_hash(submitted) == submission.code_hash(None, ())


def test_the_hash_follows_all_code_and_no_setting():
    files = bundle.own_files()
    other_app = files["pyproject.toml"].replace(b"fedlab.apps:client", b"fedlab.cli:main")
    changes = [{}, {"server/loop.py": b""}, {"torch.so": b""}, {"pyproject.toml": other_app}]
    assert len({bundle.code_hash(files | change) for change in changes}) == len(changes)
    assert bundle.code_hash(files | {"experiments/bandit.toml": b""}) == bundle.code_hash(files)


def test_plug_in_files_travel_and_hash_alike_from_any_folder(tmp_path):
    bundles = []
    for place in ("here", "there"):
        (path := tmp_path / place / "mine.py").parent.mkdir()
        path.write_text("from fedlab.core import Strategy\nclass Mine(Strategy): pass")
        experiment = load_experiment("supervised", [f"strategy.name={path}:Mine"])
        bundles.append(submission.files_for(experiment))
    assert bundles[0] == bundles[1] and "plugins/mine.py" in bundles[0]


def test_an_experiment_is_fitted_to_the_sites():
    fitted = load_experiment("supervised", fit_to_sites("supervised", ("clients.per_round=5",), 3))
    assert (fitted.clients.count, fitted.clients.per_round) == (3, 3)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize("trouble", ["not pinned", "announced as another", "leads out"])
def test_a_worker_unpacks_nothing_that_it_refuses_and_logs_the_refusal(tmp_path, trouble):
    sites = Sites(tmp_path)
    files = {"pyproject.toml": b'tool.flwr.app.components.clientapp = "a:app"', "a.py": b"app = 1"}
    files |= {"../a.py": b""} if trouble == "leads out" else {}
    sites.configure("east", code=[] if trouble == "not pinned" else [bundle.code_hash(files)])
    kit, packed = sites.kits["east"], zipped(files)
    announced = hashlib.sha256(b"" if trouble == "announced as another" else packed).hexdigest()
    task = flower.Task(
        wire.request({}, wire.DESCRIBE, 2, 1), Context(1, 2, {}, RecordDict(), {}), packed
    )
    reply = worker.Worker(kit, tmp_path).serve(task, announced)
    assert reply.error.code == (wire.NODE_FAILED if trouble == "leads out" else wire.BAD_INPUT)
    assert not list(tmp_path.rglob("a.py"))
    assert json.loads(kit.sent_log.read_text())["bytes"] == len(reply.error.reason)


def test_when_one_process_ends_its_whole_service_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_S", 0.001)
    started, attempts = [], []

    def start(service):
        attempts.append(None)
        if len(attempts) == 1:
            raise supervisor.NotYet("the server is away.")
        started.extend(service.spawn(name, "sleep", 100) for name in "ab")

    service = supervisor.Service(start, tmp_path, os.environ)
    try:
        wait_until(lambda: service.tend() or len(started) == 2)
        started[0].kill()
        wait_until(lambda: service.tend() or len(started) == 4)
        assert [process.poll() is None for process in started] == [False, False, True, True]
    finally:
        service.stop()
    assert not any(psutil.pid_exists(process.pid) for process in started)


def test_a_node_polls_quickly_only_for_a_while_after_a_message():
    pause = supernode.pacer((slept := []).append)
    for asked in [3, 0.5, *[3] * 20]:
        pause(asked)
    assert slept[:2] == [3, 0.1] and slept[2] < 0.5 and slept[2:] == sorted(slept[2:])
    assert slept[-1] == 3


def test_private_parts_of_flower_stay_in_their_modules():
    keepers = (
        "fedlab/deploy/flower.py",
        "fedlab/flower_app/runtime.py",
        "server/training/flower_strategy.py",
    )  # one for each layer
    public = re.compile(r"flwr(\.(app|clientapp|serverapp|serverapp\.strategy))?$")
    for name, content in bundle.own_files().items():
        modules = re.findall(r"^\s*(?:from|import) (flwr\b[\w.]*)", content.decode(), re.MULTILINE)
        assert name in keepers or all(map(public.match, modules)), name


def test_flower_still_is_as_that_module_assumes():
    from flwr.superlink.routers.fleet.router import router
    from flwr.supernode import start_client_internal

    uses = re.findall(r"(?<![\w.])time\.(\w+\(.*\))", inspect.getsource(start_client_internal))
    assert set(uses) == {"sleep(3)", "sleep(0.5)"}
    calls = {route.path.removeprefix("/v1/fleet/") for route in router.routes}
    assert calls == {*templates.FLEET_CALLS, "register-node", "unregister-node"}
    run = flower.run_clientapp
    for function, parameters in {
        run.pull_task_input: "client",
        run.push_message: "client message context",
        run.push_task_output: "client context sub_status details",
    }.items():
        assert list(inspect.signature(function).parameters) == parameters.split()


def test_a_request_of_a_stopped_run_fails_in_the_way_that_flower_cleans_up_after():
    from flwr.supernode import start_client_internal as node

    from fedlab.deploy.flower import giving_up

    def stopped(object_id):
        raise node.RunNotRunningException

    pull = giving_up(node.pull_objects)
    assert pull(["a"], pull_object_fn=str.encode) == {"a": b"a"}
    with pytest.raises(RuntimeError, match="has been stopped"):
        pull(["a"], pull_object_fn=stopped)


def test_a_node_goes_on_after_a_repeated_upload_and_a_stop_just_after_a_request():
    from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
    from flwr.supernode import start_client_internal as node

    from fedlab.deploy.flower import going_on

    stored, confirmed = [], []

    def push_object(run, session, name, content):
        if name in stored:
            raise ObjectPushError(name, run, session)
        stored.append(name)

    def confirm(run, message):
        confirmed.append(message)
        raise node.RunNotRunningException

    with going_on(lambda: nullcontext(("node", push_object, confirm)))() as calls:
        for name in "aab":
            calls[-2](1, "session", name, b"")
        calls[-1](1, "request")
    assert (calls[0], stored, confirmed) == ("node", ["a", "b"], ["request"])
    assert re.search(
        r"push_object,\s+confirm_message_received,\s+\) = conn",
        inspect.getsource(node.start_client_internal),
    )
