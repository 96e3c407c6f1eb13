"""A user's Flower app on fedlab's engines."""

import json
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import ROOT, model_bytes
from processes import call, quiet_environment
from typer.testing import CliRunner

import fedlab
from fedlab import InputError
from fedlab.cli import app as cli

QUICKSTART = ROOT / "benchmarks/quickstart"
PROJECT = """
[tool.flwr.app.components]
serverapp = "mine.both:server"
clientapp = "mine.both:client"
[tool.flwr.app.config]
rounds = 2
lr = 0.5
name = "a"
deep.flag = true
"""
HEAD = """\
import random
import numpy as np
import torch
from flwr.app import *
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
server, client = ServerApp(), ClientApp()
def reply(message, arrays=None, **metrics):
    content = RecordDict({"metrics": MetricRecord(metrics)})
    if arrays is not None:
        content["arrays"] = ArrayRecord([arrays])
    return Message(content, reply_to=message)
def ask(grid, kind="train", content=None, **options):
    nodes, content = grid.get_node_ids(), content or RecordDict()
    return grid.send_and_receive(Message(content, n, kind, **options) for n in nodes)
"""
FEDAVG = """
@server.main()
def main(grid, context):
    def score(round, arrays):
        return MetricRecord({"first": float(arrays["0"].numpy()[0])})
    start = ArrayRecord([np.zeros(2)])
    FedAvg(fraction_evaluate=0).start(grid, start, context.run_config["rounds"], evaluate_fn=score)
"""
STEPS = """
@client.train()
def train(message, context):
    number = context.node_config["partition-id"] + 1
    weights = message.content["arrays"]["0"].numpy() + context.run_config["lr"] * number
    return reply(message, weights, loss=number, **{"num-examples": number})
"""
RANDOM = """
@client.train()
def train(message, context):
    noise = random.random() + np.random.rand() + torch.rand(1).item()
    own = context.state.setdefault("own", MetricRecord({"sum": 0.0}))
    own["sum"] += noise
    return reply(message, np.full(2, own["sum"]), **{"num-examples": 1})
@server.main()
def main(grid, context):
    FedAvg(fraction_train=0.5, fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(2)]), 4)
"""
LEGACY = """
from flwr.client import NumPyClient
from flwr.server import ServerAppComponents, ServerConfig, strategy
class Client(NumPyClient):
    def __init__(self, number):
        self.number = number
    def get_parameters(self, config):
        return [np.zeros(2)]
    def fit(self, weights, config):
        return [weights[0] + self.number], self.number, {"loss": self.number, "text": "x"}
    def evaluate(self, weights, config):
        return float(weights[0][0]), 1, {"accuracy": self.number / 10}
client = ClientApp(lambda context: Client(context.node_config["partition-id"] + 1).to_client())
def server_fn(context):
    chosen = strategy.FedAvg(evaluate_fn=lambda round, weights, _: (float(weights[0][0]), {}))
    return ServerAppComponents(strategy=chosen, config=ServerConfig(num_rounds=2))
server = ServerApp(server_fn=server_fn)
"""


@pytest.fixture
def app(tmp_path):
    """Writes an app whose two halves are the given code."""

    def write(*parts, project=PROJECT):
        (package := tmp_path / "app/mine").mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").touch()
        (package / "both.py").write_text(HEAD + "".join(map(textwrap.dedent, parts)))
        (package.parent / "pyproject.toml").write_text(project)
        return package.parent

    return write


def line_of(folder, text):
    lines = (folder / "mine/both.py").read_text().splitlines()
    return f"(both.py, line {next(n for n, line in enumerate(lines, 1) if text in line)})"


def column(results, name):
    return [line.get(name) for line in results.history]


def test_a_run_folder_holds_weighted_metrics_and_the_last_arrays(app, run):
    seen = []
    results = run(app(FEDAVG, STEPS), "clients.count=3", "app.lr=3", callback=seen.append)
    mean = (1 + 4 + 9) / 6
    assert results.status == "finished" and seen == results.history
    assert column(results, "train_loss") == pytest.approx([mean, mean])
    assert column(results, "server_first") == pytest.approx([3 * mean, 6 * mean])
    assert results.state_dict()["0"].tolist() == pytest.approx([6 * mean] * 2)
    assert results.config["app"] == {"rounds": 2, "lr": 3.0, "name": "a", "deep.flag": True}
    assert results.summary["client_updates"] == 6 and results.summary["bytes_up"] > 6 * 16
    assert "train_loss" in (results.folder / "report.html").read_text()
    assert "mine" not in sys.modules


def test_a_run_repeats_from_its_config_whatever_the_workers(app, run):
    first = run(app(RANDOM), "clients.count=6", "app.deep.flag=false")
    config = first.folder / "config.toml"
    assert model_bytes(run(config, workers=4)) == model_bytes(first)
    other = run(config, "seed=1", "app.deep.flag=true")
    assert model_bytes(other) != model_bytes(first) and other.config["app"]["deep.flag"]


@pytest.mark.long
def test_ray_gives_the_bits_of_the_local_engine(app, run, tmp_path):
    folder, out = app(RANDOM), tmp_path / "ray"
    with quiet_environment(tmp_path / "home") as environment:
        words = ["clients.count=6", "--engine", "ray", "--workers", 2, "--out", out]
        done = call("fedlab", "run", ".", *words, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    assert model_bytes(fedlab.load(out)) == model_bytes(run(folder, "clients.count=6"))


def test_the_legacy_server_runs_a_numpy_client(app, run):
    results = run(app(LEGACY), "clients.count=3")
    mean = (1 + 4 + 9) / 6
    assert column(results, "train_loss") == pytest.approx([mean, mean])
    assert column(results, "eval_loss") == pytest.approx([mean, 2 * mean])
    assert column(results, "server_loss") == pytest.approx([mean, 2 * mean])
    assert results.metrics["eval_accuracy"] == pytest.approx(0.2)
    assert results.state_dict()["0"].tolist() == pytest.approx([2 * mean] * 2)


def test_flowers_secure_aggregation_runs_as_a_workflow_and_a_mod(app, run):
    secure = """
        from flwr.client.mod import secaggplus_mod
        from flwr.server import LegacyContext
        from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
        client = ClientApp(
            lambda context: Client(context.node_config["partition-id"] + 1).to_client(),
            mods=[secaggplus_mod],
        )
        server = ServerApp()
        @server.main()
        def main(grid, context):
            context = LegacyContext(context, ServerConfig(num_rounds=2), strategy.FedAvg())
            DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=3))(grid, context)
    """
    results = run(app(LEGACY, secure), "clients.count=3")
    assert len(results.history) == 2
    assert results.state_dict()["0"].tolist() == pytest.approx([2 * 14 / 6] * 2, abs=1e-3)


def test_mods_lifespans_and_states_behave_as_under_flower(app, run):
    code = """
        shared = []
        def doubling(message, context, call_next):
            answer = call_next(message, context)
            answer.content["metrics"]["calls"] *= 2
            return answer
        client = ClientApp(mods=[doubling])
        @client.lifespan()
        def around(context):
            context.state.setdefault("own", MetricRecord({"calls": 0}))["calls"] += 1
            yield
        @client.query("count")
        def count(message, context):
            shared.append(1)
            message.content["config"]["list"].append(1)
            assert message.content["config"]["list"] == [0, 1]
            if message.metadata.group_id == "2" and context.node_config["partition-id"] == 0:
                raise KeyError("lost")
            assert context.node_config["num-partitions"] == 2
            answer = reply(message, **context.state["own"])
            answer.content["state"] = context.state.setdefault("text", ConfigRecord({"a": "b"}))
            assert context.state["text"]["a"] == "b"
            return answer
        @server.lifespan()
        def around_server(context):
            context.state["lived"] = ConfigRecord()
            yield
        @server.main()
        def main(grid, context):
            content = RecordDict({"config": ConfigRecord({"list": [0]})})
            for group in "123":
                for answer in ask(grid, "query.count", content, group_id=group):
                    if answer.has_content():
                        answer.content["state"]["a"] = "changed"
            node = min(grid.get_node_ids())
            twice = [Message(content, node, "query.count", group_id="4") for _ in range(2)]
            ids = list(grid.push_messages(twice))
            answers = list(grid.pull_messages(ids))
            assert [a.metadata.reply_to_message_id for a in answers] == ids
            assert [a.content["metrics"]["calls"] for a in answers] == [6, 8]
            assert content["config"]["list"] == [0] and not shared and "lived" in context.state
    """
    results = run(folder := app(code))
    # Client 0 fails in round 2, and so forgets that call.
    assert column(results, "query_count_calls") == [2, 4, 5, 7]
    assert column(results, "dropped_clients") == [None, 1, None, None]
    place = line_of(folder, "lost")
    assert results.summary["notes"] == [f"Client 0 failed to query: KeyError: 'lost' {place}"]


@pytest.mark.parametrize(("last", "has_model"), [("evaluate", True), ("train", False)])
def test_a_plain_loop_has_rounds_and_a_model_only_if_it_is_the_last(app, run, last, has_model):
    code = f"""
        client.train()(lambda message, context: reply(message, loss=1, train_loss=2))
        client.evaluate()(lambda message, context: reply(message, loss=float("nan"), acc=0.5))
        @server.main()
        def main(grid, context):
            for kind in ("train", "evaluate", "train", "{last}"):
                ask(grid, kind, RecordDict({{"w": ArrayRecord([np.ones(1)])}}))
    """
    results = run(app(code))
    assert len(results.history) == (2 if has_model else 3)
    assert results.metrics == {"train_loss": 1, "train_train_loss": 2, "eval_acc": 0.5}
    assert (results.folder / "model.safetensors").exists() == has_model


@pytest.mark.parametrize(
    ("code", "overrides", "message", "line"),
    [
        (FEDAVG + STEPS.replace("+ 1", "+ 1 / 0"), [], "every client failed in round 2", "1 / 0"),
        (FEDAVG + STEPS.replace("+ 1", "+ 1 / 0"), ["app.rounds=9"], "in 3 rounds", "1 / 0"),
        (FEDAVG.replace("(2)", "(1 / 0)") + STEPS, [], "ServerApp raised ZeroDiv", "1 / 0"),
        (FEDAVG.replace("(2)", "(exit(3))") + STEPS, [], "raised SystemExit: 3", "exit(3)"),
        (LEGACY.replace("] + self.number", "] + 1 / 0"), [], "every client failed", "1 / 0"),
        (FEDAVG + STEPS.replace("return ", ""), [], "must return Message", None),
        (FEDAVG + STEPS.replace("* number", "* np.nan"), [], "not finite", None),
        (FEDAVG + STEPS, ["clients.count=1"], "Raise clients.count", None),
        (LEGACY, ["clients.count=1"], "Raise clients.count", None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_run_that_fails_says_so(app, tmp_path, code, overrides, message, line):
    folder, out = app(code), tmp_path / "out"
    done = CliRunner().invoke(cli, ["run", str(folder), *overrides, "--out", str(out)])
    summary = fedlab.load(out).summary
    assert done.exit_code == 1 and summary["status"] == "failed" and message in summary["error"]
    assert "fedlab resume" not in done.output
    if line:
        assert line_of(folder, line) in summary["error"]


def test_earlier_scores_do_not_pass_for_a_last_evaluation_that_failed(app, run):
    code = """
        @client.evaluate()
        def evaluate(message, context):
            loss = 1 / (2 - message.content["config"]["server-round"])
            return reply(message, loss=loss, **{"num-examples": 1})
    """
    results = run(app(FEDAVG.replace("fraction_evaluate=0", ""), STEPS, code))
    assert column(results, "eval_loss") == [1, None] and "eval_loss" not in results.metrics
    assert "ZeroDivisionError" in results.summary["unscored"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("app.lrr=1", "unknown key 'app.lrr'. Did you mean 'app.lr'"),
        ("app.rounds=1.5", "app.rounds should be a whole number"),
        ("app.rounds=true", "app.rounds should be a whole number"),
        ("app.lr=[1]", "app.lr should be a number"),
        ("app.name=5", "Quote it"),
        ("app=1", "app is a table"),
        ("lr=1", "Write app.lr"),
        ("rounds=5", "does not apply.*app.rounds"),
        ("clients.count=0", "clients.count should be greater"),
        ("train.lr=1", "unknown key 'train'"),
    ],
)
def test_bad_settings_are_refused(app, run, override, message):
    with pytest.raises(InputError, match=message):
        run(app(FEDAVG, STEPS), override)


@pytest.mark.parametrize(
    ("code", "project", "message"),
    [
        ("import absent_library", PROJECT, r"both.py, line 17\). Install"),
        ("server = 1", PROJECT, "is a int, not a ServerApp"),
        ("", PROJECT.replace(":client", ":other"), "cannot load the ClientApp"),
        ("", PROJECT.replace("clientapp", "x"), "needs clientapp"),
        ("", PROJECT + "sizes = [1]", "but sizes is"),
        ("", "[project]", r"has no \[tool.flwr.app\]"),
        ("", "[project", "not valid TOML"),
        ("", PROJECT.replace("mine.both", "fedlab.apps"), "is a fedlab project"),
    ],
    ids=range(8),
)
def test_a_broken_app_is_refused_before_anything_is_written(
    app, run, tmp_path, code, project, message
):
    with pytest.raises(InputError, match=message):
        run(app(code, project=project), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_resume_is_refused_with_the_reason(app, run):
    with pytest.raises(InputError, match="cannot be resumed: a Flower app keeps"):
        fedlab.resume(run(app(FEDAVG, STEPS)).folder)


def test_an_older_apps_number_of_nodes_is_the_default(app, run):
    nodes = '[tool.flwr.federations]\ndefault = "sim"\nsim.options.num-supernodes = 4\n'
    assert run(app(FEDAVG, STEPS, project=PROJECT + nodes)).summary["client_updates"] == 8


def test_a_folder_named_like_a_library_does_not_hide_it(app, run):
    (app(FEDAVG, STEPS) / "numpy").mkdir()
    assert run(app(FEDAVG, STEPS)).status == "finished" and sys.modules["numpy"] is np


def test_telemetry_is_off_whatever_the_environment_says(app, run, monkeypatch):
    from flwr.supercore import telemetry

    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setattr(telemetry, "FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setattr(telemetry.urllib.request, "urlopen", lambda *_, **__: pytest.fail("sent"))
    run(app(FEDAVG, STEPS))
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"


def test_a_sweep_varies_the_run_config_and_notices_edited_code(app, monkeypatch):
    monkeypatch.chdir(app(FEDAVG, STEPS))
    command = ["sweep", ".", "app.lr=3,6", "--jobs", "1"]
    for _ in range(2):
        done = CliRunner().invoke(cli, command, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        Path("final_model.pt").write_text("an app may write into its own folder")
    assert "2 already done" in done.output
    runs = fedlab.load_study("runs/app-sweep").runs
    assert sorted(run.metrics["server_first"] for run in runs) == pytest.approx([10, 20])
    app(FEDAVG, STEPS, "edited = True")
    with pytest.raises(InputError, match=r"both\.py has changed"):
        fedlab.sweep(".", {"app.lr": [3, 6]}, jobs=1, quiet=True)


def test_an_interrupted_run_keeps_its_rounds(app, run, tmp_path):
    stop = "    if message.content['config']['server-round'] == 2: raise KeyboardInterrupt\n"
    with pytest.raises(KeyboardInterrupt):
        run(app(FEDAVG, STEPS.replace("    number", stop + "    number")), out=tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("interrupted", 1)


@pytest.mark.long
@pytest.mark.flower
def test_the_quick_start_gives_the_weights_of_flwr_run(run, tmp_path):
    config = f'min-nodes=4 result="{tmp_path}/flower.pt"'
    federation = "num-supernodes=4 client-resources-num-cpus=1"
    with quiet_environment(tmp_path / "home") as environment:
        words = ["--stream", "--run-config", config, "--federation-config", federation]
        done = call("flwr", "run", QUICKSTART, *words, cwd=tmp_path, env=environment, timeout=900)
    assert (tmp_path / "flower.pt").exists(), done.stdout + done.stderr
    theirs, ours = torch.load(tmp_path / "flower.pt"), run(QUICKSTART, "clients.count=4")
    # Flower adds the replies in their order of arrival.
    torch.testing.assert_close(ours.state_dict(), dict(theirs["weights"]), atol=1e-6, rtol=0)
    assert column(ours, "eval_loss") == pytest.approx(theirs["eval_loss"], abs=1e-5)
    assert theirs["eval_loss"][-1] < theirs["eval_loss"][0]
