"""What follows a run of trees: predict, evaluate, export and compare."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from patients import LABELS, boosting, patients

import fedlab
from fedlab.results.evaluation import evaluate


@pytest.fixture
def path(tmp_path):
    patients().to_csv(path := tmp_path / "rows.csv", index=False)
    return path


def exported(run, folder, monkeypatch):
    """What the program in the export's README defines."""
    pytest.importorskip("xgboost")
    monkeypatch.chdir(fedlab.export(run.folder, folder))
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    return names


@pytest.mark.filterwarnings("ignore:.*(does not know|far outside)")
@pytest.mark.parametrize("label", [*LABELS, ["ill", "old"], ["days", "age"]])
def test_xgboost_gives_the_predictions_of_the_run(run, tmp_path, monkeypatch, label):
    rows = patients().assign(old=lambda rows: np.where(rows["age"] > 50, "yes", "no"))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    ignore = [name for name in (*LABELS, "old") if name not in label]
    found = run(boosting(tmp_path / "rows.csv"), {"data": {"label": label, "ignore": ignore}})
    new = patients(500, seed=1).astype({"age": float})
    new.loc[:20, "ward"], new.loc[10:40, "age"] = "unseen", np.nan
    new.loc[50:53, "dose [mg]"] = -1e30, 0, 1e30, 1e-30
    theirs = exported(found, tmp_path / "exported", monkeypatch)["predict"](new)
    ours = fedlab.predict(found.folder, new).rename(
        columns=lambda name: re.sub(r"^p\(|\)$", "", name)
    )
    assert theirs.std().min() > 0.05
    np.testing.assert_allclose(theirs, ours[theirs.columns], rtol=1e-6, atol=1e-6)


def test_xgboost_explains_the_model_and_keeps_the_names(run, path, tmp_path, monkeypatch):
    found = run(boosting(path))
    names = exported(found, tmp_path / "exported", monkeypatch)
    model, importance = names["model"], pd.read_csv(found.folder / "importance.csv")
    gains = model.get_score(importance_type="total_gain")
    assert gains["dose _mg_"] == pytest.approx(importance["gain"][0], rel=1e-4)
    rows = names["xgboost"].DMatrix([[70, 1, 2, 18_500]], feature_names=model.feature_names)
    margin = model.predict(rows, output_margin=True)
    assert model.predict(rows, pred_contribs=True).sum() == pytest.approx(margin[0], abs=1e-5)
    assert json.loads((tmp_path / "exported/export.json").read_text())["outputs"] == ["yes"]


@pytest.mark.parametrize("label", LABELS)
def test_evaluate_gives_the_runs_scores_on_its_rows_or_in_a_file(run, path, tmp_path, label):
    patients(300, seed=1).to_csv(test := tmp_path / "test.csv", index=False)
    found = run(boosting(path, label), {"data.test_path": str(test)})
    expected = {name: own for name, own in found.metrics.items() if name.startswith("test_")}
    for file in (None, test):
        assert evaluate(found.folder, file, None, pytest.fail) == (pytest.approx(expected), 300)


def test_compare_sets_each_sites_own_trees_beside_the_federations(run, tmp_path):
    (folder := tmp_path / "sites").mkdir()
    for seed, (name, rows) in enumerate({"large": 1500, "small": 70}.items()):
        patients(rows, seed).to_csv(folder / f"{name}.csv", index=False)
    experiment = boosting(folder, "days", rounds=40, clients={})
    found = fedlab.compare(experiment, seeds=1, out=tmp_path / "compare", jobs=1, quiet=True)
    table = found.table().set_index("site")
    assert table["pooled"].equals(table["federated"]) and table["worth_it"]["small"] == "yes"
    by_itself = run(boosting(folder, "days", rounds=40), {"data.path": str(folder / "large.csv")})
    assert table["alone"]["large"] == pytest.approx(by_itself.metrics["test_rmse"], rel=0.15)


@pytest.mark.long
def test_a_site_that_is_left_out_is_scored_by_the_trees_of_the_others(run, tmp_path):
    (folder := tmp_path / "sites").mkdir()
    for seed, name in enumerate("ab"):
        patients(300, seed).to_csv(folder / f"{name}.csv", index=False)
    experiment = boosting(folder, clients={})
    options = {"out": tmp_path / "left-out", "jobs": 1, "seeds": 1, "quiet": True}
    table = fedlab.compare(experiment, leave_one_site_out=True, **options).table()
    files = {"path": str(folder / "a.csv"), "test_path": str(folder / "b.csv")}
    expected = run(experiment, {"data": files}).metrics["test_auroc"]
    found = table.set_index(["site", "metric"])["estimate"]["b", "auroc"]
    assert found == pytest.approx(expected, abs=1e-9)


def test_a_damaged_model_is_named(run, path):
    found = run(boosting(path, rounds=1))
    tensors = found.state_dict()
    tensors["forest/column"][0] = 10**6
    safetensors.torch.save_file(tensors, found.folder / "model.safetensors")
    with pytest.raises(fedlab.InputError, match=r"model\.safetensors is damaged"):
        fedlab.predict(found.folder, path)
