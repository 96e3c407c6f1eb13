import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from kit import FEDLAB, SMALL
from processes import call
from typer.testing import CliRunner

from fedlab.cli import app
from fedlab.core import Task
from fedlab.plugins import registry


@pytest.fixture
def fedlab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


def test_a_run_fills_its_folder(fedlab, tmp_path):
    result = fedlab("run", "supervised", "rounds=3")
    (folder,) = (tmp_path / "runs").iterdir()
    assert result.exit_code == 0 and f"Run folder: {folder}" in result.stdout
    assert "round 3/3  test_accuracy" in result.stdout and "\x1b" not in result.stdout
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["client_updates"]) == (1, "finished", 60)
    assert set(summary["timing"]) == {"setup_s", "rounds_s"} and "torch" in summary["versions"]
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["round"] for line in lines] == [1, 2, 3]
    assert lines[-1]["test_accuracy"] == summary["metrics"]["test_accuracy"]
    assert fedlab("resume", folder, "rounds=4").exit_code == 0


def test_a_run_is_never_overwritten(fedlab, tmp_path):
    fedlab("run", "supervised", "rounds=1", "--out", "out")
    before = (tmp_path / "out/model.safetensors").read_bytes()
    result = fedlab("run", "supervised", "rounds=2", "--out", "out")
    assert result.exit_code == 2 and "already holds" in result.stderr
    assert (tmp_path / "out/model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bandti"], "Did you mean 'bandit'"),
        (["missing.toml"], "missing.toml does not exist"),
        (["."], "cannot read"),
        (["supervised", "data.path=missing.arff"], "missing.arff does not exist"),
        (["supervised", "clients.count=5000"], "clients.count"),
        (["supervised", "strategy.name=lsgd-pfl", 'strategy.private=["head"]'], "matches none"),
        (
            ["supervised", "data.name=synthetic", "data.features=7", "model.name=cnn"],
            "needs images",
        ),
        (["supervised", "task.name=regression"], "task.name"),
        (["bandit", "bandit.arm_sets=[[10]]"], "arms go from 0 to 9"),
        (["bandit", "--engine", "spark"], "no engine named"),
        (["bandit", "--workers", "0"], "--workers"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_leaves_nothing(fedlab, tmp_path, words, message):
    result = fedlab("run", *words, "--out", "out")
    assert result.exit_code == 2
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_failed_run_exits_1(fedlab, tmp_path):
    result = fedlab("run", "supervised", "train.lr=1e30", "--out", "out")
    assert result.exit_code == 1 and "valid updates" in result.stderr
    assert json.loads((tmp_path / "out/summary.json").read_text())["status"] == "failed"


def test_list_shows_every_plug_in_and_its_settings(fedlab):
    listing = fedlab("list").stdout
    assert all(name in listing for kind in registry.kinds() for name in registry.names(kind))
    assert "mu = 0.01" in fedlab("list", "fedprox").stdout


def test_the_report_is_self_contained_and_keeps_names_as_text(run, tmp_path):
    class Odd(Task):
        def loss(self, outputs, targets):
            return outputs.square().sum(1)

        def metrics(self, outputs, targets):
            return {"<script>": outputs[:, 0]}

    results = run(SMALL, {"task.name": Odd}, out=tmp_path / "<b>&")
    page = (results.folder / "report.html").read_text()
    assert "test_&lt;script&gt;" in page and "<polyline" in page
    assert (
        "<script" not in page and "<b>" not in page and "http" not in page.replace("http-equiv", "")
    )


def test_help_and_import_do_not_load_torch():
    result = call(sys.executable, "-X", "importtime", "-m", "fedlab", "--help")
    assert "resume" in result.stdout and "typer" in result.stderr and "torch" not in result.stderr


def test_a_round_on_digits_imports_no_large_library_that_it_can_do_without(tmp_path):
    run = "run", "supervised", "data.name=digits", "rounds=1"
    result = call(sys.executable, "-X", "importtime", "-m", "fedlab", *run, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    large = {"matplotlib", "numba", "pandas", "pyarrow", "ray", "sklearn", "sympy"}
    large |= {"scipy.linalg", "scipy.special", "scipy.stats", "torch._dynamo"}
    assert result.returncode == 0 and "torch.nn" in imported and not large & imported


def test_a_terminal_gets_a_live_bar(tmp_path):
    ours, theirs = pty.openpty()
    command, output = [*FEDLAB, "run", "supervised", "rounds=5"], b""
    with subprocess.Popen(command, stdout=theirs, cwd=tmp_path, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that its other end has closed
            while block := os.read(ours, 4096):
                output += block
    assert (
        "━" in output.decode() and "5/5" in output.decode() and "test_accuracy" in output.decode()
    )
