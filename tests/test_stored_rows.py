"""Runs of release 1 keep its rows and their clients. `runs/make_rows.py` wrote the folders."""

import json
import shutil

import pytest
from kit import ROOT

import fedlab

STORED = ROOT / "tests/runs/rows"
EXPECTED = json.loads((STORED / "expected.json").read_text())
NOTES = {
    "grand-total": "As in release 1, this run keeps line 42.",
    "named-sum": "As in release 1, this run leaves out line 43.",
    "years": "As in release 1, the rows start at line 1.",
    "owned": "As in release 1, this run leaves out 24 of the examples.",
}


def copied(name, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "rows")
    config = folder / name / "config.toml"
    config.write_text(config.read_text().replace("/tmp/rows", str(folder)))
    return folder / name


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_as_release_1_would(name, tmp_path):
    run = copied(name, tmp_path)
    fedlab.resume(run, "rounds=2", quiet=True)
    results = fedlab.resume(run, "rounds=3", quiet=True)  # now from a checkpoint of this release
    for line, expected in zip(results.history, EXPECTED[name], strict=True):
        for metric in ("train_loss", "test_loss"):
            assert line[metric] == pytest.approx(expected[metric], rel=1e-4)
    if name in NOTES:
        assert any(NOTES[name] in text for text in results.summary["notes"])


def test_it_still_notices_another_row(tmp_path):
    run = copied("grand-total", tmp_path)
    data = run.parent / "data/grand-total.csv"
    data.write_text("".join(data.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(fedlab.InputError, match="not what this run started with"):
        fedlab.resume(run, "rounds=2", quiet=True)


def test_a_new_run_from_its_settings_reads_by_the_rules_of_today(run, tmp_path):
    results = run(copied("grand-total", tmp_path) / "config.toml")
    assert results.summary["data"]["facts"]["Rows"].startswith("41 read, 1 left out (totals: 1)")
