"""Every command, on a run folder with each of its files damaged, missing or read-only."""

import multiprocessing
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from kit import model_bytes
from tables import write

import fedlab

DAMAGES = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "object": lambda path: path.write_text('{"status": "finished", "round": []}\n'),
    "empty": lambda path: path.write_bytes(b""),
    "noise": lambda path: path.write_bytes(bytes(range(256))),
    "list": lambda path: path.write_text("[1]\n"),
    "deep": lambda path: path.write_text("[" * 100_000 + "\n"),
    "folder": lambda path: (path.unlink(), path.mkdir()),
}
KINDS = [k if k == "object" else pytest.param(k, marks=pytest.mark.long) for k in DAMAGES]


def personal(folder):
    rows = write(folder / "rows.csv", "x,y", *(f"{row},{'ab'[row % 2]}" for row in range(40)))
    settings = {"data.path": str(rows), "clients.count": 2, "clients.partition": "iid"}
    return rows, settings | {"strategy.name": "ditto", "rounds": 2, "metrics": ["smooth-ece"]}


def damaged_in_turn(root, kind):
    """Each file of a folder, damaged in an otherwise whole copy under the same name."""
    whole = shutil.copytree(root, root.with_name("whole"))
    for file in sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file()):
        shutil.rmtree(root)
        shutil.copytree(whole, root)
        DAMAGES[kind](root / file)
        yield file


@pytest.mark.parametrize("kind", KINDS)
def test_a_command_gives_the_right_result_or_a_message(tmp_path, kind):
    rows, settings = personal(tmp_path)
    (whole,) = fedlab.sweep(settings, {}, out=tmp_path / "sweep", jobs=1, quiet=True).runs
    folder, model = whole.folder, model_bytes(whole)
    expected = fedlab.predict(folder, rows, client=1)
    for file in damaged_in_turn(tmp_path / "sweep", kind):
        with suppress(fedlab.InputError):
            assert fedlab.predict(folder, rows, client=1).equals(expected), file
        with suppress(fedlab.InputError):
            assert fedlab.load(folder).config == whole.config, file
        with suppress(fedlab.InputError):
            assert fedlab.load_study(folder.parent).cells()
        with suppress(fedlab.InputError):
            fedlab.sweep(settings, {}, out=folder.parent, jobs=1, quiet=True)
        if file.name == "config.toml" or (kind == "folder" and file.name != "inputs.json"):
            with pytest.raises(fedlab.InputError):
                fedlab.resume(folder, quiet=True)
        else:
            resumed = fedlab.resume(folder, quiet=True)
            assert (model_bytes(resumed), resumed.history) == (model, whole.history), file


@pytest.mark.parametrize("kind", KINDS)
def test_a_policy_loads_whole_or_not_at_all(run, kind):
    folder, context = run("bandit", "rounds=1").folder, [8.0] * 64
    expected, refused = fedlab.load_policy(folder, seed=0).probabilities(context), set()
    for file in damaged_in_turn(folder, kind):
        try:
            assert (fedlab.load_policy(folder, seed=0).probabilities(context) == expected).all()
        except fedlab.InputError:
            refused.add(file.stem)
    whole_lines = {"config"} if kind == "cut" else set()  # they can still be a valid experiment
    assert refused | whole_lines == {"config", "model", "policy", "schema", "summary"}


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "times.jsonl"])
def test_loading_names_a_file_that_it_does_without(run, tmp_path, caplog, name):
    folder = run(personal(tmp_path)[1]).folder
    (folder / name).write_text("damaged")
    fedlab.load(folder)
    assert name in caplog.text


def as_a_reader(folder, rows, settings, expected):
    if os.getuid() == 0:  # who may write anything
        os.setuid(65534)
    assert fedlab.predict(folder, rows, client=1).equals(expected)
    for command in (
        lambda: fedlab.resume(folder, "rounds=3"),
        lambda: fedlab.load_study(folder).report(),
        lambda: fedlab.sweep(settings, {}, out=folder.parent),
    ):
        with pytest.raises(fedlab.InputError, match=r"read-only|Permission denied"):
            command()


def test_a_read_only_run_predicts_and_refuses_to_be_written():
    with tempfile.TemporaryDirectory() as name:  # another user cannot enter pytest's folders
        rows, settings = personal(root := Path(name))
        study = fedlab.sweep(settings, {}, out=root / "sweep", jobs=1, quiet=True)
        folder = study.runs[0].folder
        given = folder, rows, settings, fedlab.predict(folder, rows, client=1)
        import fedlab.studies.comparison as _  # noqa: F401 (the other user may not read it)

        for path in (root, *root.rglob("*")):
            path.chmod(0o555 if path.is_dir() else 0o444)
        (
            child := multiprocessing.get_context("fork").Process(target=as_a_reader, args=given)
        ).start()
        child.join()
    assert child.exitcode == 0
