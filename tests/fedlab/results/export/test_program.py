"""The `torch.export` program against `fedlab predict`, which encodes rows by other code."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from exports import about, export, follow_readme, patients, scores, write_images
from kit import ROOT
from numpy.testing import assert_allclose
from PIL import Image
from tiny_models import tiny
from torch import nn
from typer.testing import CliRunner

import fedlab
from fedlab import InputError
from fedlab.cli import app


@pytest.fixture
def table(tmp_path):
    patients().to_csv(path := tmp_path / "patients.csv", index=False)
    data = {"path": str(path), "label": "outcome", "ignore": ["cost"]}
    return {"rounds": 1, "data": data, "clients": {"count": 2}, "model": {"hidden": [6]}}


def program(folder):
    return torch.export.load(folder / "model.pt2").module()


def command(*words):
    return CliRunner().invoke(app, ["export", *map(str, words)], catch_exceptions=False)


def test_a_table_with_categories_dates_and_gaps(run, table, tmp_path):
    results = run(table)
    folder, notes = export(results)
    kinds = {column["name"]: column["type"] for column in about(folder)["input"]["columns"]}
    assert [*kinds.values()] == ["category", "number", "category", "date", "category", "category"]
    new = patients()
    new.loc[:3, ["ward", "sex", "smokes"]] = "unheard of"
    new.to_csv(path := tmp_path / "new.csv", index=False)
    predict, expected = follow_readme(folder)["predict"], scores(results, path)
    found = predict(pd.read_csv(path, dtype=str))
    assert [*found] == ["ill", "weak", "well"] and not notes
    assert_allclose(found, expected, atol=1e-6)
    assert_allclose(predict(new[7:8]), expected[7:8], atol=1e-6)

    assert not torch.export.load(folder / "model.pt2").example_inputs[0][0].any()
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        assert not [name for name in archive.namelist() if bytes(ROOT) in archive.read(name)]


@pytest.mark.long
def test_a_regression_under_a_merged_adapter_is_in_the_files_units(run, table):
    changes = {"data.label": "cost", "data.ignore": ["outcome"], "adapter.rank": 2}
    results = run(table, changes)
    folder, notes = export(results)
    found = follow_readme(folder)["predict"](patients())
    assert found.cost.min() > 5000 and not notes
    assert_allclose(found, scores(results, table["data"]["path"]), rtol=1e-6)
    assert not [name for name in follow_readme(folder)["model"].state_dict() if "lora" in name]


@pytest.mark.parametrize("filled", [0.1, pytest.param(0.9, marks=pytest.mark.long)])
def test_libsvm_rows(run, tmp_path, filled):
    rng = np.random.default_rng(0)
    rows = rng.integers(1, 50, (80, 12)) * (rng.random((80, 12)) < filled)
    lines = (
        " ".join([str(number % 2), *(f"{at + 1}:{row[at]}" for at in np.flatnonzero(row))])
        for number, row in enumerate(rows)
    )
    (path := tmp_path / "rows.svm").write_text("\n".join(lines))
    results = run({"rounds": 1, "data.path": str(path), "clients.count": 2, "model.name": "linear"})
    assert ('"sparse_scale": []' in (results.folder / "schema.json").read_text()) == (filled > 0.5)
    found = program(export(results)[0])(torch.from_numpy(rows))
    assert_allclose(found.softmax(1), scores(results, path), atol=1e-6)


@pytest.mark.parametrize("name", ["cnn", pytest.param("timm", marks=pytest.mark.long)])
def test_images_as_bytes_or_floats(run, tmp_path, name):
    files = write_images(tmp_path / "images")
    model = {"model.channels": [2], "model.hidden": []}
    if name == "timm":
        model = {"model.id": tiny("timm"), "adapter.rank": 2}
    settings = {"rounds": 1, "data.path": str(tmp_path / "images"), "clients.count": 2}
    results = run(settings | {"model.name": name} | model)
    predict = follow_readme(export(results)[0])["predict"]
    pixels = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    expected = scores(results, tmp_path / "images")
    assert_allclose(predict(pixels), expected, atol=1e-5)
    assert_allclose(predict(pixels[:1].float()), expected[:1], atol=1e-5)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, ids):
        return {"logits": self.head(self.embedding(ids).mean(1))}


@pytest.mark.long
def test_tokens_of_any_length(run):
    items = [(torch.arange(1, 2 + number % 5), number % 2) for number in range(30)]
    data = {"name": "torch", "dataset": lambda: items, "lazy": True}
    results = run({"rounds": 1, "data": data, "clients.count": 2, "model.name": Words})
    folder, _ = export(results)
    assert about(folder)["input"] == {"shape": [None, None], "dtype": "int64"}
    ids = torch.arange(8)[None]
    assert torch.allclose(program(folder)(ids), results.model()(ids))


@pytest.mark.long
def test_the_character_lstm(run):
    items = [(torch.arange(6) + start % 3, torch.arange(1, 7) + start % 3) for start in range(20)]
    data = {"name": "torch", "dataset": lambda: items, "task": "tagging"}
    model = {"name": "lstm", "width": 4}
    results = run({"rounds": 1, "data": data, "clients.count": 2, "model": model})
    ids = torch.arange(18).view(3, 6) % 8
    assert torch.allclose(program(export(results)[0])(ids), results.model()(ids), atol=1e-6)


def test_a_personal_model_of_release_1(tmp_path):
    release = ROOT / "tests/runs/release-1"
    refused = command(release / "personal", tmp_path / "own")
    assert refused.exit_code == 2 and "--client" in refused.stderr
    (tmp_path / "own").mkdir()
    assert command(release / "personal", tmp_path / "own", "--client", 1).exit_code == 0
    rows = release / "sites/data/west.csv"
    found = follow_readme(tmp_path / "own")["predict"](pd.read_csv(rows, dtype=str))["ill"]
    own, other = (fedlab.predict(release / "personal", rows, client=c)["p(ill)"] for c in (1, 2))
    assert np.abs(found - own).max() < 1e-6 < 1e-3 < np.abs(found - other).max()


class Measuring(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.view(len(rows), -1))


@pytest.mark.long
def test_a_module_that_asks_for_the_length_of_its_batch(run, table):
    results = run(table | {"model": {"name": Measuring}}, {"data.label": "cost", "data.ignore": []})
    found = follow_readme(export(results)[0])["predict"](patients())
    assert_allclose(found, scores(results, table["data"]["path"]), rtol=1e-6)


class Branching(nn.Linear):
    def forward(self, rows):
        return super().forward(rows if rows.sum() > 0 else -rows)


class Counting(nn.Linear):
    calls = 0

    def forward(self, rows):
        Counting.calls += not self.training
        return super().forward(rows) + Counting.calls


@pytest.mark.parametrize(
    ("module", "message"), [(Branching, "cannot trace"), (Counting, "gives other outputs")]
)
def test_a_model_that_does_not_trace_leaves_nothing(run, table, tmp_path, capfd, module, message):
    results = run(table | {"model": {"name": module}})
    with pytest.raises(InputError, match=message):
        fedlab.export(results.folder, tmp_path / "new/deep")
    assert not (tmp_path / "new").exists() and not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bandit", "holds a bandit run"),
        pytest.param("gin", "takes one tensor", marks=pytest.mark.long),
        ("sites", "config.toml"),
    ],
)
def test_other_runs_are_refused(tmp_path, name, message):
    refused = command(ROOT / "tests/runs/release-1" / name, tmp_path)
    assert refused.exit_code == 2 and message in refused.stderr
    assert tmp_path.is_dir() and not [*tmp_path.iterdir()]


def test_nothing_is_written_over(tmp_path):
    (file := tmp_path / "README.md").write_text("mine")
    for target in (tmp_path, file, file / "below"):
        refused = command(ROOT / "tests/runs/release-1/scaffold", target)
        assert refused.exit_code == 2 and str(target) in refused.stderr
    assert [*tmp_path.iterdir()] == [file] and file.read_text() == "mine"


@pytest.mark.long
def test_names_stay_text(run, table):
    names = {"ill": "x\n```\n<b>ill</b>", "weak": "[weak](a.md)\x1b[2J", "well": "{wëll}'\""}
    patients().replace(names).to_csv(Path(table["data"]["path"]), index=False)
    folder, _ = export(run(table))
    assert {*about(folder)["outputs"]} == {*names.values()}
    text = (folder / "README.md").read_text("utf-8")
    prose = "".join(text.split("\n```")[::2])
    assert "<b>" in text and "<b>" not in prose and "[weak]" not in prose and "\x1b" not in text
