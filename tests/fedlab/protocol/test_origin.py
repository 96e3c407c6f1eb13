"""`resume` keeps to the settings and the data of the rounds that were played."""

import os
import shutil

import numpy as np
import pytest
from kit import SMALL, model_bytes
from tables import write

import fedlab
from fedlab.protocol import digests
from fedlab.protocol.config import load_experiment

ROWS = ["x,y", *(f"{row},{'ab'[row % 2]}" for row in range(20))]
SWAPPED = [ROWS[0], "0,b", "1,a", *ROWS[3:]]  # with the same means and class counts
CHANGED = "not what this run started with"


def on(data, *more):
    return {"data": data, "clients": {"count": 2}, "model": {"name": "linear"}, "rounds": 1}, *more


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("lr = 0.25", "lr = 0.5", "train.lr"),
        ("lr = 0.25", "", "train.lr"),
        ("seed = 0", "seed = 1", "seed"),
    ],
)
def test_an_edited_setting_is_refused(run, old, new, key):
    folder = run(SMALL, "train.lr=0.25").folder
    edit(folder / "config.toml", old, new)
    with pytest.raises(fedlab.InputError, match=f"was edited: {key} was"):
        fedlab.resume(folder, "rounds=5", quiet=True)


def test_an_edit_that_resume_may_make_is_taken(run):
    folder = run(SMALL).folder
    edit(folder / "config.toml", "rounds = 3", "# longer\nrounds = 5")
    edit(folder / "config.toml", "seed = 0\n", "")
    assert model_bytes(fedlab.resume(folder, quiet=True)) == model_bytes(run(SMALL, "rounds=5"))


@pytest.mark.parametrize("key", ["path", "test_path"])
def test_a_file_may_move_but_not_change(run, tmp_path, key):
    data = {name: str(write(tmp_path / f"{name}.csv", *ROWS)) for name in ("path", "test_path")}
    folder, whole = run(*on(data)).folder, run(*on(data, "rounds=2"))
    moved = write(tmp_path / "moved.csv", *ROWS)
    write(tmp_path / f"{key}.csv", *SWAPPED)
    with pytest.raises(fedlab.InputError, match=f"{CHANGED}: the content of data.{key}"):
        fedlab.resume(folder, "rounds=2", quiet=True)
    resumed = fedlab.resume(folder, "rounds=2", {f"data.{key}": str(moved)}, quiet=True)
    assert model_bytes(resumed) == model_bytes(whole)
    with pytest.raises(fedlab.InputError, match=CHANGED):
        fedlab.resume(folder, {f"data.{key}": data[key]}, quiet=True)


def test_a_folder_counts_by_its_data_files(run, tmp_path):
    for site in "ab":
        write(tmp_path / f"sites/{site}.csv", *ROWS)
    folder = run(*on({"path": str(tmp_path / "sites")})).folder
    copy = shutil.copytree(tmp_path / "sites", tmp_path / "copy")
    write(copy / ".DS_Store", "clutter")
    fedlab.resume(folder, "rounds=2", {"data.path": str(copy)}, quiet=True)
    write(copy / "b.csv", *SWAPPED)
    with pytest.raises(fedlab.InputError, match=CHANGED):
        fedlab.resume(folder, "rounds=3", quiet=True)


def test_one_value_of_a_mapped_array_is_noticed(run, tmp_path):
    (arrays := tmp_path / "arrays").mkdir()
    np.save(arrays / "inputs.npy", np.ones((40, 3)))
    np.save(arrays / "targets.npy", np.arange(40) % 2)
    folder = run(*on({"name": "mapped", "path": str(arrays)}), out=arrays / "runs/a").folder
    fedlab.resume(folder, "rounds=2", quiet=True)  # its own files are no data
    np.load(arrays / "inputs.npy", mmap_mode="r+")[17, 1] = 2
    with pytest.raises(fedlab.InputError, match=CHANGED):
        fedlab.resume(folder, "rounds=3", quiet=True)


def test_paths_are_found_in_lists_and_inner_tables_and_nowhere_else():
    matching = {"workload": "graph-matching", "matching.graphs": ["/a.csv", "/b.csv"]}
    assert digests.data_paths(load_experiment(matching)) == {
        "matching.graphs": ["/a.csv", "/b.csv"]
    }
    table = {"data": {"path": "/d.csv", "separator": "/"}, "clock": {"trace": "/t.csv"}}
    found = digests.data_paths(load_experiment(table))
    assert found == {"data.path": ["/d.csv"], "clock.trace": ["/t.csv"]}


def test_large_data_is_sampled_and_dated(tmp_path, monkeypatch):
    path, read, pread = tmp_path / "large", [], os.pread
    with path.open("wb") as file:
        file.truncate(1 << 40)
    monkeypatch.setattr(os, "pread", lambda *given: read.append(given[1]) or pread(*given))
    first = digests.digest([str(path)], tmp_path / "run")
    assert sum(read) == 64 << 20
    os.utime(path, (5, 5))
    assert digests.digest([str(path)], tmp_path / "run") == (first.content, 5) != first
