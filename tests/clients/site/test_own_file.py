"""A real site whose file has its own names, codes and units, from training to prediction."""

import re
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from kit import ROOT, assert_same_models
from sites import scaffold
from workers import WorkedSites

import fedlab
from fedlab.deploy.kits import SiteKit
from fedlab.results.evaluation import evaluate

RULES = {
    "rename": '{ U_mm = "u", Station = "ward", Befund = "outcome" }',
    "recode": '{ ward = { 1 = "a", 2 = "b" }, Befund = { krank = "ill", gesund = "well" } }',
    "scale": "{ u = 0.001 }",
    "missing": "{ v = [-99] }",
}


@pytest.fixture
def agreed(sites):
    """East's rows as agreed. Its file now holds them in its own way, and its kit says how."""
    path = sites.data / "east.csv"
    rows = pd.read_csv(path)
    rows.loc[:5, "v"] = None
    own = {
        "U_mm": (rows.u * 1000).round(),
        "v": rows.v.fillna(-99),
        "Station": rows.ward.map({"a": 1, "b": 2}),
        "Befund": rows.outcome.map({"ill": "krank", "well": "gesund"}),
    }
    pd.DataFrame(own).to_csv(path, index=False)
    sites.configure("east", **RULES)
    return rows


def in_simulation():
    return [f"data.sites.east.{key}={rules}" for key, rules in RULES.items()]


def test_sites_equal_the_simulation_and_the_clean_files(sites, agreed, run):
    experiment, where = scaffold(sites.data), "data.where=u > -1"
    real, simulated = sites.run(experiment, where), run(experiment, where, *in_simulation())
    agreed.to_csv(sites.data / "east.csv", index=False)
    clean = run(experiment, where)
    assert_same_models(simulated, clean, 0)
    assert_same_models(real, clean, 1e-6)
    assert f"data.where: {(agreed.u <= -1).sum() + 2}" in clean.summary["data"]["facts"]["Rows"]


def test_predictions_and_scores_follow_the_sites_rules(sites, agreed, run, tmp_path):
    folder = run(scaffold(sites.data), "data.where=u > 0", *in_simulation()).folder
    agreed.to_csv(clean := tmp_path / "clean.csv", index=False)
    own = pd.read_csv(sites.data / "east.csv")
    own.drop(columns="Befund").to_csv(new := tmp_path / "new.csv", index=False)
    expected = fedlab.predict(folder, clean)
    assert len(expected) == len(agreed)
    with warnings.catch_warnings(action="error"):
        for rows, site in ((new, "east"), (new, sites.kits["east"].path), (own, "east")):
            found = fedlab.predict(folder, rows, site=site, keep="v")
            pd.testing.assert_frame_equal(found.drop(columns="v"), expected)
            assert float(found.v[0]) == -99
    with pytest.warns(match="east.csv is read by data.sites.east"):
        pd.testing.assert_frame_equal(fedlab.predict(folder, sites.data / "east.csv"), expected)
    with pytest.raises(fedlab.InputError, match="Did you mean 'east'"):
        fedlab.predict(folder, new, site="eats")

    own.to_csv(new, index=False)
    scores, rows = evaluate(folder, new, None, print, site="east")
    assert (scores, rows) == evaluate(folder, clean, None, print)
    assert rows == (agreed.u > 0).sum()


def test_the_model_that_a_site_receives_reads_rows_as_that_site_writes_them(sites, agreed):
    folder = WorkedSites(sites.folder).run(scaffold(sites.data), "rounds=1").folder
    (received,) = sites.kits["east"].state.glob("runs/*/results")
    own = pd.read_csv(sites.data / "east.csv")
    pd.testing.assert_frame_equal(fedlab.predict(received, own), fedlab.predict(folder, agreed))


def test_the_walk_through_trains_and_predicts(sites, tmp_path):
    page = (ROOT / "docs/deployment.md").read_text("utf-8")
    rules, experiment = re.findall(r"^```toml\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[:2]
    age = np.arange(200) % 80 + 10
    rows = pd.DataFrame(
        {"patient": range(200), "age": age, "sex": ["F", "M"] * 100, "chol": 193.35}
    )
    rows["outcome"] = np.where(age > 50, "ill", "well")
    own = rows.rename(columns={"age": "Alter"}).replace({"F": "w", 193.35: 5})
    for name, table in (("east", rows), ("north", rows), ("west", own)):
        table.to_csv(sites.data / f"{name}.csv", index=False)
    with (sites.kits["west"].path / "site.toml").open("a") as settings:
        settings.write(f"\n{rules}")
    (path := tmp_path / "experiment.toml").write_text(experiment)
    WorkedSites(sites.folder).run(path, "clients.count=3", "strategy.name=scaffold", "rounds=5")
    (received,) = sites.kits["west"].state.glob("runs/*/results")
    found = fedlab.predict(received, own.drop(columns="outcome"), keep="patient")
    assert (found.prediction == rows.outcome).mean() > 0.9


def test_other_rules_cannot_continue_a_run(sites, agreed, run):
    sites.run(scaffold(sites.data), "rounds=2")
    sites.configure("east", missing="{ v = [-99, -98] }")
    with pytest.raises(fedlab.InputError, match="has changed since this run began"):
        sites.resume("rounds=3")
    sites.configure("east", **RULES)
    assert sites.resume("rounds=3").status == "finished"

    folder = run(scaffold(sites.data), "rounds=2", *in_simulation()).folder
    with pytest.raises(fedlab.InputError, match=r"cannot change data\.sites\.east\.scale"):
        fedlab.resume(folder, "data.sites.east.scale.u=0.002", quiet=True)
    assert fedlab.resume(folder, "rounds=3", quiet=True).status == "finished"


@pytest.mark.parametrize("name", ["Station", "ward"])
def test_neither_a_rename_nor_a_condition_gets_round_never(sites, agreed, name):
    sites.configure("east", never=f'["{name}"]', min_count=5)
    attempt = "data.sites.east.rename.Station=other", "data.where=ward == a"
    with pytest.raises(fedlab.InputError, match="no column 'ward' that a run may use"):
        sites.run(scaffold(sites.data), *attempt)


def test_a_name_that_could_mean_two_columns_forbids_both(sites):
    sites.configure("east", rename='{ u = "v", v = "u" }', never='["u"]', columns='["ward"]')
    assert sites.kits["east"].node_config(sites.data)["never"] == '["u", "v"]'


def test_a_condition_for_a_few_people_is_refused_like_one_for_nobody(sites):
    sites.configure("east", min_count=5)
    top = pd.read_csv(sites.data / "east.csv").u.nlargest(3).min()
    messages = []
    for bound in (top, 99):
        with pytest.raises(fedlab.InputError, match="leaves fewer people than its min_count") as e:
            sites.run(scaffold(sites.data), f"data.where=u >= {bound}")
        messages.append(str(e.value).splitlines()[0])
    assert messages[0] == messages[1]


def test_the_operator_hears_of_a_misspelt_value_and_of_rules_that_do_not_apply(sites):
    for name in sites.kits:
        sites.configure(name, min_count=5)
    changes = "data.where=ward != bb", "data.sites.west.scale.u=2", "rounds=1"
    notes = "\n".join(sites.run(scaffold(sites.data), *changes).summary["notes"])
    assert "At site 'east': data.where: fewer than 5 people, or none, have 'bb'" in notes
    assert "At site 'west': Warning: its site.toml applies" in notes
    assert "data.where keeps" not in notes


def test_a_mistake_in_the_rules_is_named_when_the_kit_is_read(sites):
    sites.configure("east", scale='{ u = "mm" }')
    with pytest.raises(fedlab.InputError, match=r"site\.toml: scale\.u should be written like"):
        SiteKit(sites.kits["east"].path).node_config(sites.data)


@pytest.mark.parametrize(
    "workload",
    [
        {"workload": "trees", "rounds": 1, "data": {"label": "outcome"}},
        {"workload": "glm", "glm": {"formula": "u ~ v + ward + outcome"}},
    ],
)
def test_other_workloads_read_the_same_rows(sites, agreed, run, tmp_path, workload):
    real = sites.run(workload, f"data.path={sites.data}", "data.where=u > -1")
    clean = shutil.copytree(sites.data, tmp_path / "clean")
    agreed.to_csv(clean / "east.csv", index=False)
    for path in clean.iterdir():
        pd.read_csv(path).query("u > -1").to_csv(path, index=False)
    expected = run(workload, f"data.path={clean}")
    assert real.metrics and real.metrics == pytest.approx(expected.metrics)
    own, rows = pd.read_csv(sites.data / "east.csv").iloc[6:], agreed.iloc[6:]
    found = fedlab.predict(real.folder, own, site=sites.kits["east"].path)
    pd.testing.assert_frame_equal(found, fedlab.predict(expected.folder, rows))
