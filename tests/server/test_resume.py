import json
import signal
import subprocess

import pytest
from kit import FEDLAB, SMALL, model_bytes
from processes import wait_until

import fedlab
from fedlab.protocol import checkpoint
from fedlab.protocol.run_folder import RunFolder

SCAFFOLD = SMALL | {"strategy": {"name": "scaffold"}, "checkpoint_seconds": 0}


@pytest.mark.parametrize(
    ("strategy", "stop", "status"),
    [
        ("scaffold", signal.SIGKILL, -9),
        ("fedadam", signal.SIGKILL, -9),
        ("scaffold", signal.SIGINT, 130),
    ],
)
def test_a_stopped_process_resumes_to_the_same_bits(run, tmp_path, strategy, stop, status):
    settings = [
        "supervised",
        f"strategy.name={strategy}",
        "clients.per_round=5",
        "checkpoint_seconds=0.05",
    ]
    folder = RunFolder(tmp_path / "stopped")
    command = [*FEDLAB, "run", *settings, "rounds=1000000", "--workers=2", f"--out={folder.path}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(checkpoint.files(folder.checkpoints)) >= 2)
            with pytest.raises(fedlab.InputError, match="another process"):
                fedlab.resume(folder.path)
        finally:
            process.send_signal(stop)
    assert process.returncode == status
    assert fedlab.load(folder.path).status == "interrupted"
    rounds = f"rounds={len(folder.read_metrics()) + 5}"
    resumed, whole = (
        fedlab.resume(folder.path, rounds, quiet=True),
        run(*settings, rounds, workers=2),
    )
    assert model_bytes(resumed) == model_bytes(whole)
    assert resumed.history == whole.history
    assert resumed.summary["client_updates"] == whole.summary["client_updates"]


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def scramble(path):
    path.write_bytes(b"x" * path.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: cut(checkpoint.files(folder / "checkpoint")[0]),
        lambda folder: [cut(path) for path in checkpoint.files(folder / "checkpoint")],
        lambda folder: scramble(folder / "checkpoint/clients.sqlite"),
        lambda folder: (folder / "checkpoint/clients.sqlite").unlink(),
        lambda folder: (folder / "metrics.jsonl").unlink(),
    ],
    ids=["newest", "both", "store", "no store", "no metrics"],
)
def test_damage_falls_back_and_says_so(run, damage):
    half, whole = run(SCAFFOLD), run(SCAFFOLD, "rounds=6")
    damage(half.folder)
    resumed = fedlab.resume(half.folder, "rounds=6", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole)
    assert resumed.history == whole.history
    assert "Cannot resume from round-000000003" in resumed.summary["notes"][0]


def test_resuming_a_finished_run_changes_nothing(run):
    first = run(SCAFFOLD)
    before = model_bytes(first)
    again = fedlab.resume(first.folder, quiet=True)
    assert (model_bytes(again), again.history, again.metrics) == (
        before,
        first.history,
        first.metrics,
    )


def test_a_longer_horizon_replays_the_epoch_that_was_cut_short(run):
    short, long = run("bandit", "bandit.horizon=300"), run("bandit", "bandit.horizon=700")
    resumed = fedlab.resume(short.folder, "bandit.horizon=700", quiet=True)
    assert model_bytes(resumed) == model_bytes(long)
    assert resumed.history == long.history


@pytest.mark.parametrize(
    ("change", "message"),
    [("train.lr=0.5", "cannot change train.lr"), ("rounds=2", "already done 3")],
)
def test_a_refused_resume_leaves_the_run_as_it_was(run, change, message):
    folder = run(SCAFFOLD).folder
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    with pytest.raises(fedlab.InputError, match=message):
        fedlab.resume(folder, change, quiet=True)
    assert before == {path: path.read_bytes() for path in folder.glob("*.*")}


def test_changed_data_is_refused(run, tmp_path):
    path = tmp_path / "a.arff"
    header = "@relation r\n@attribute x numeric\n@attribute y {a,b}\n@data\n"
    path.write_text(header + "1,a\n2,b\n" * 10)
    folder = run({"data": {"path": str(path)}, "clients": {"count": 2}, "rounds": 1}).folder
    path.write_text(header + "1,a\n7,b\n" * 10)
    with pytest.raises(fedlab.InputError, match="not what this run started with"):
        fedlab.resume(folder, "rounds=2", quiet=True)


def test_a_later_format_is_refused(run):
    folder = run(SMALL).folder
    (folder / "summary.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(fedlab.InputError, match="Upgrade"):
        fedlab.resume(folder)
