"""The table of the data: on the terminal, in the report, and from real sites."""

import json

import numpy as np
import pandas as pd
import pytest
from sites import scaffold
from tables import write
from typer.testing import CliRunner

from fedlab.cli import app
from fedlab.protocol import wire
from fedlab.report.overview import data_section

NAME = "<b>\x1b[2Jward"


@pytest.fixture
def fedlab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


def test_inspect_prints_what_a_run_does_and_writes_nothing(fedlab, tmp_path):
    rows = [
        f"{100 + n},{n % 7 if n % 4 else ''},{'abc'[n % 3]},{'yes' if n < 10 else 'no'}"
        for n in range(40)
    ]
    file = write(tmp_path / "rows.csv", f"id,dose,{NAME},y", *rows, "140,1,a,", "141,2,b,")
    words = "supervised", "data.path=rows.csv", "data.test_fraction=0", "clients.count=2"
    words += "clients.partition=iid", "rounds=1"
    shown = fedlab("inspect", *words)
    assert shown.exit_code == 0 and list(tmp_path.iterdir()) == [file]
    lines = [" ".join(line.split()) for line in shown.stdout.splitlines()]
    assert lines[-9:] == [
        "Rows 42 read, 2 left out (no label: 2); 40 train",
        "Clients 2, with 20 training rows each",
        "Inputs 3 columns (2 numeric, 1 categorical), encoded as 5",
        "Classes 2 of 'y': no (30), yes (10)",
        "column type missing categories",
        "id numeric 0%",
        "dose numeric 25%",
        "<b>\\x1b[2Jward categorical 0% 3",
        "Warning: 'id' looks like an identifier, but is read as an amount. List it in data.ignore.",
    ]
    assert "; 30 train, 10 not used" in fedlab("inspect", *words, "data.limit=30").stdout
    ran = fedlab("run", *words, "--out", "run").stdout
    assert ran.index("\n".join(shown.stdout.splitlines()[-9:])) < ran.index("round 1/1")
    assert lines[-1] in json.loads((tmp_path / "run/summary.json").read_text())["notes"]
    file.unlink()
    assert fedlab("report", "run").exit_code == 0
    for path in ("run/report.html", "run/report/report.html"):
        page = (tmp_path / path).read_text()
        assert "42 read, 2 left out" in page and "&lt;b&gt;" in page and "<b>" not in page


def test_it_stays_short(fedlab, tmp_path):
    wide = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (600, 300))).add_prefix("x")
    wide.assign(y=[f"class {n % 200}" for n in range(600)]).to_csv("wide.csv", index=False)
    many = "data.name=synthetic", "data.classes=1000", "clients.count=1000000"
    for words, fact in ((["data.path=wide.csv"], "292 more columns"), (many, "995 more")):
        shown = fedlab("inspect", "supervised", "clients.partition=iid", *words).stdout
        assert fact in shown and len(shown.splitlines()) < 20 and len(shown) < 1000


@pytest.mark.parametrize(
    ("experiment", "fact"),
    [
        ("logs", "1,438 train, 359 test"),
        ("eigengame", "1,797 train"),
        ("vertical", "1,797 that all parties have"),
        ("fedpop", "270 validate"),
        ("gin", "0 (70), 1 (70)"),
    ],
)
def test_other_workloads_tell_of_their_data(fedlab, experiment, fact):
    assert fact in fedlab("inspect", experiment).stdout


@pytest.mark.parametrize("stored", [None, 3, {"facts": {"Rows": 3}}, {"columns": [["a"]]}])
def test_a_summary_without_a_whole_overview_has_no_section(stored):
    assert data_section({"data": stored}) == ""


def test_it_does_not_depend_on_the_workers(run):
    one, three = (run("supervised", "rounds=1", workers=n).summary["data"] for n in (1, 3))
    assert one == three and one["facts"]["Rows"] == "1,438 train, 359 test"


def test_real_sites_are_compared_by_what_they_send_for_the_schema(sites):
    rows = pd.read_csv(sites.data / "north.csv")
    rows.loc[:1, "ward"] = "rare"
    spoilt = rows.assign(u=rows.u * 100, outcome=rows.outcome.str.upper())
    spoilt.to_csv(sites.data / "north.csv", index=False)
    sites.configs = {name: {"min-count": 3} for name in sites.kits}
    summary = sites.run(scaffold(sites.data), "rounds=1").summary
    assert summary["data"]["facts"]["Rows"] == "160 train"
    assert summary["data"]["facts"]["Clients"].startswith("3, with 32 to 80 training rows each")
    (units,) = (text for text in summary["notes"] if text.startswith("Warning: '"))
    assert "'u' is" in units and units.index("site 'north'") < units.index(", but")
    assert any("'ILL' of site 'north'" in text or "'WELL' of" in text for text in summary["notes"])
    told = wire.read(sites.replies["north"][0])["body"]["description"]
    assert not {"profile", "row_counts"} & {*told, *told["census"]}
    assert "extremes" not in told["census"]["inputs"]
    assert "rare" not in told["census"]["inputs"]["text"][2]["counts"]
