"""`results.model()` and `fedlab evaluate`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from kit import ROOT
from sites import scaffold, write_tables
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from typer.testing import CliRunner

import fedlab
from fedlab.cli import app

RELEASE = ROOT / "tests/runs/release-1"


def evaluated(*words):
    result = CliRunner().invoke(app, ["evaluate", *map(str, words)])
    assert result.exit_code == 0, result.output
    return {name: float(value) for name, value in map(str.split, result.stdout.splitlines())}


def content(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("strategy", ["scaffold", "ditto", "local"])
def test_evaluate_repeats_the_scores_of_the_run_and_writes_nothing(run, tmp_path, strategy):
    results = run(scaffold(write_tables(tmp_path / "data")), f"strategy.name={strategy}")
    before, found = content(results.folder), evaluated(results.folder)
    assert found.pop("rows") == 40 and {"test_loss", "test_auroc"} <= found.keys()
    assert found == pytest.approx({name: results.metrics[name] for name in found}, rel=1e-4)
    assert content(results.folder) == before


def test_evaluate_refuses_changed_data_and_a_file_without_labels(run, tmp_path):
    results = run(scaffold(data := write_tables(tmp_path / "data")))
    pd.read_csv(data / "east.csv")[::-1].to_csv(data / "east.csv", index=False)
    pd.read_csv(data / "east.csv").drop(columns="outcome").to_csv(tmp_path / "x.csv", index=False)
    for words, message in (([], "differs"), ([str(tmp_path / "x.csv")], "outcome")):
        result = CliRunner().invoke(app, ["evaluate", str(results.folder), *words])
        assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(("name", "client"), [("scaffold", None), ("personal", 1), ("sites", None)])
def test_a_run_of_release_1_gives_its_module_and_scores_a_file(tmp_path, name, client):
    folder = next(
        shutil.copytree(RELEASE / name, tmp_path / name).rglob("model.safetensors")
    ).parent
    file = RELEASE / "sites/data/west.csv"
    frame, model = pd.read_csv(file), fedlab.load(folder).model(client=client)
    chances = model(frame).softmax(1).detach()[:, model.outputs.index("ill")]
    assert np.allclose(chances, fedlab.predict(folder, file, client=client)["p(ill)"])
    found = evaluated(folder, file, *([] if client is None else ["--client", client]))
    assert found["test_loss"] == pytest.approx(log_loss(frame.outcome == "ill", chances), rel=1e-4)


def test_the_module_takes_raw_tensors(run, tmp_path):
    x, y = load_digits(return_X_y=True)
    np.savez(path := tmp_path / "digits.npz", x=x.reshape(-1, 1, 8, 8)[:200], y=y[:200])
    results = run({"rounds": 1, "data": {"path": str(path)}})
    assert json.loads((results.folder / "schema.json").read_text())["scale"] != [1]
    chances = results.model()(torch.tensor(x[:200]).view(-1, 1, 8, 8)).softmax(1).detach()
    assert np.allclose(chances, fedlab.predict(results.folder, path).iloc[:, 1:], atol=1e-6)
    found = evaluated(results.folder, path)
    assert found["test_accuracy"] == pytest.approx(np.mean(chances.argmax(1).numpy() == y[:200]))


def test_a_regression_comes_in_the_units_of_the_file(run, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(50, 9, (80, 3)), columns=[*"aby"])
    frame.loc[0, "a"] = np.nan
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    results = run({"rounds": 1, "data": {"path": str(path)}, "clients": {"count": 2}})
    found = results.model()(frame[["a", "b"]].to_numpy().copy()).detach().numpy()[:, 0]
    assert np.allclose(found, fedlab.predict(results.folder, path)["y"])
    rmse = np.sqrt(np.mean((found - frame.y) ** 2))
    assert evaluated(results.folder, path)["test_rmse"] == pytest.approx(rmse, rel=1e-4)
