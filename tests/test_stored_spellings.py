"""Runs of release 1 keep its encoding. `runs/make_spellings.py` wrote the folders."""

import json
import shutil

import pandas as pd
import pytest
from kit import ROOT

import fedlab

STORED = ROOT / "tests/runs/spellings"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def copied(name, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    return folder / name, next((folder / "data").glob(f"{name}*"))


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_and_predicts_under_its_own_schema(name, tmp_path):
    run, data = copied(name, tmp_path)
    found = fedlab.predict(run, data / "b.csv" if data.is_dir() else data)
    before = pd.DataFrame(EXPECTED[name]["predictions"])
    pd.testing.assert_frame_equal(found[:8], before, check_dtype=False, rtol=1e-4)
    stored = json.loads((run / "schema.json").read_text())
    fedlab.resume(run, "rounds=3", {"data.path": str(data)}, quiet=True)
    history = fedlab.resume(run, "rounds=4", quiet=True).history
    for line, expected in zip(history, EXPECTED[name]["history"], strict=True):
        assert line["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-3)
    assert history[-1]["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-3)
    assert json.loads((run / "schema.json").read_text()).items() >= stored.items()


@pytest.mark.parametrize(("old", "new"), [(",1\n", ",2\n"), ("0.1", "0.7")])
def test_it_still_notices_other_data(old, new, tmp_path):
    run, data = copied("one-and-two", tmp_path)
    data.write_text(data.read_text().replace(old, new, 5))
    with pytest.raises(fedlab.InputError, match="not what this run started with"):
        fedlab.resume(run, "rounds=3", {"data.path": str(data)}, quiet=True)
