import json
import shutil
import sys

import pytest
from kit import SMALL

import fedlab
from fedlab.report import pacing


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")


def losses(results):
    return [(line["round"], line["test_loss"]) for line in results.history]


def in_mlflow():
    client = pytest.importorskip("mlflow").MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("fedlab").experiment_id])
    points = (client.get_metric_history(run.info.run_id, "test_loss") for run in runs)
    found = (sorted((point.step, point.value) for point in own) for own in points)
    return sorted(zip(runs, found, strict=True), key=lambda pair: pair[0].info.run_name)


@pytest.mark.parametrize("name, package", [("mlflow", "mlflow-skinny"), ("wandb", "wandb")])
def test_a_missing_tracker_is_refused_before_training(run, tmp_path, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(fedlab.InputError, match=f"pip install {package}"):
        run(SMALL, f"tracker={name}")
    assert not list(tmp_path.iterdir())


def test_mlflow_has_each_round_once_after_a_failure_and_a_resume(run, monkeypatch, caplog):
    client = pytest.importorskip("mlflow").MlflowClient
    monkeypatch.setattr(pacing.Pace, "is_due", lambda self: True)
    with monkeypatch.context() as down:
        first = run(
            SMALL, "tracker=mlflow", callback=lambda _: down.setattr(client, "log_batch", None)
        )
    assert first.status == "finished" and caplog.text.count("the tracker mlflow failed") == 1
    assert in_mlflow()[0][1] == losses(first)[:1]
    for rounds in (3, 5):
        results = fedlab.resume(first.folder, f"rounds={rounds}", quiet=True)
        ((tracked, points),) = in_mlflow()
        assert points == losses(results) and tracked.info.status == "FINISHED"
    assert tracked.data.params["strategy.name"] == "fedavg"
    assert tracked.data.tags["resumed.rounds"] == "5"
    fedlab.resume(shutil.copytree(first.folder, "copy"), "rounds=6", quiet=True)
    assert [len(points) for _, points in in_mlflow()] == [6, 5]


def in_wandb(folder):
    """The records of the one offline run. Its log has a header, and then blocks of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    log, at, data, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(log):
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        data, at = data + log[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            records.append(Record.FromString(data))
            data = b""
        at += -at % 32768 if -at % 32768 < 7 else 0

    def read(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    lines = [read(record.history.item) for record in records if record.HasField("history")]
    config = read(item for record in records for item in record.config.update)
    return path.name, config, [(line["_step"], line["test_loss"]) for line in lines]


@pytest.mark.long
def test_wandb_has_one_run_with_each_round_once_after_a_resume(run):
    pytest.importorskip("wandb")
    first = run(SMALL, "tracker=wandb")
    name = in_wandb(first.folder)[0]
    results = fedlab.resume(first.folder, "rounds=5", quiet=True)
    again, config, points = in_wandb(first.folder)
    assert (again, config["rounds"], points) == (name, 5, losses(results))


@pytest.mark.long
@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_parallel_sweep_has_a_tracked_run_for_each_folder(name):
    pytest.importorskip(name)
    runs = fedlab.sweep(SMALL, {}, f"tracker={name}", seeds=3, jobs=2, out="s", quiet=True).runs
    found = in_mlflow() if name == "mlflow" else [in_wandb(run.folder) for run in runs]
    assert [own[-1] for own in found] == [losses(run) for run in runs]
