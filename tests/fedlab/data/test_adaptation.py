"""A file under its rules must give what the same rows give when they are written as agreed."""

import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from tables import opened, rows_of, write

from fedlab.core import InputError, Node
from fedlab.data.adaptation import Adaptation
from fedlab.protocol.config import load_experiment

RULES = """
[rename]
Alter = "age"
Geschlecht = "sex"
Befund = "outcome"
[missing]
chol = [0, "unk"]
[recode.sex]
1 = "male"
2 = "female"
[recode.Befund]
krank = "ill"
gesund = "well"
[scale]
chol = 40
temp = { factor = 0.5, offset = -16 }
"""


def frames(rows=40):
    """The agreed table, and the same as one site writes it."""
    rng = np.random.default_rng(0)
    age, male = rng.integers(20, 80, rows), rng.random(rows) < 0.5
    chol, temp = rng.integers(30, 70, rows) / 10, rng.integers(96, 104, rows)
    gone = np.arange(rows) % 7 == 0
    agreed = {
        "age": age,
        "sex": np.where(male, "male", "female"),
        "chol": np.where(gone, np.nan, np.round(chol * 40)),
        "temp": temp / 2 - 16,
        "outcome": np.where(age > 50, "ill", "well"),
    }
    own = {
        "Alter": age,
        "Geschlecht": np.where(male, 1, 2),
        "chol": np.where(gone, 0, chol),
        "temp": temp,
        "Befund": np.where(age > 50, "krank", "gesund"),
    }
    return pd.DataFrame(agreed), pd.DataFrame(own)


def save_arff(frame, path):
    kinds = ["numeric"] * 4 + ["{krank,gesund}"]
    head = [f"@attribute {name} {kind}" for name, kind in zip(frame, kinds, strict=True)]
    write(path, "@relation r", *head, "@data", frame.to_csv(index=False, header=False))


SAVERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "txt": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "arff": save_arff,
}


def read(path, rules, node=None, **data):
    sites = {path.stem: tomllib.loads(rules)} if rules else None
    settings = {"data": {"path": str(path), "sites": sites, **data}, "clients": {"count": 1}}
    return load_experiment(settings).data.open_tables(node or Node({}, True))[0]


@pytest.mark.parametrize("ending", SAVERS)
def test_every_format_gives_the_agreed_table(tmp_path, ending):
    agreed, own = frames()
    SAVERS[ending](own, path := tmp_path / f"east.{ending}")
    table = read(path, RULES, label="outcome")
    assert table.names == [*agreed] and table.labels == ["outcome"]
    for name in ("sex", "outcome"):
        assert table.texts(name) == agreed[name].tolist()
    numbers = ["age", "chol", "temp"]
    np.testing.assert_array_equal(table.select(numbers).dense(), agreed[numbers])


def test_a_folder_with_an_adapted_file_trains_on_the_same_rows(tmp_path):
    agreed, own = frames()
    for folder, east in (("clean", agreed), ("raw", own)):
        write(tmp_path / folder / "east.csv", east.to_csv(index=False))
        write(tmp_path / folder / "west.csv", agreed[::-1].to_csv(index=False))
    data = {"label": "outcome", "categorical": ["age"], "ignore": ["temp"]}
    clean, schema = opened(data | {"path": str(tmp_path / "clean")}, {"count": 2})
    data |= {"path": str(tmp_path / "raw"), "sites": {"east": tomllib.loads(RULES)}}
    raw, adapted = opened(data, {"count": 2})
    assert adapted.to_tree() == schema.to_tree()
    torch.testing.assert_close(rows_of(raw.train([0, 1])), rows_of(clean.train([0, 1])))

    data["sites"] = {"eats": data["sites"]["east"]}
    with pytest.raises(InputError, match=r"no table is named 'eats'. Did you mean 'east'"):
        opened(data, {"count": 2})


@pytest.mark.parametrize(
    ("cells", "rules", "expected"),
    [
        ("1,5|<0,5|2,25|3", '[recode.x]\n"<0,5" = 0.25', [1.5, 0.25, 2.25, 3]),
        ("1|unk|2|3|4", "[missing]\nx = 'UNK'", [1, np.nan, 2, 3, 4]),
        ("1|unk|-9.0|3|4", "missing = ['unk', -9]", [1, np.nan, np.nan, 3, 4]),
        ("low|High|high", "[recode.x]\nlow = 1\nhigh = 2\n[scale]\nx = 10", [10, 20, 20]),
        ("1|2|1", "[recode.x]\n1 = 2\n2 = 1", [2, 1, 2]),
        ("1.5|2.5|?", "[recode.x]\n1.5 = 7", [7, 2.5, np.nan]),
        ("1.1|1.7", "[scale]\nx = 100", [110, 170]),
        ("1970-01-03|9999-12-31", "[missing]\nx = ['9999-12-31']", [2, np.nan]),
        ("a|-9|b", "missing = -9", ["a", "", "b"]),
        ("AA|Aa|aa", "[recode.x]\nAa = 'mixed'", ["AA", "mixed", "aa"]),
        ("250.1|250.10|a|b", "[recode.x]\n'250.10' = 'c'", ["250.1", "c", "a", "b"]),
        ("a|b|c", "[recode.x]\na = 'b'\nc = ''", ["b", "b", ""]),
        ("j|n|j", "[recode.x]\nj = true\nn = false", ["true", "false", "true"]),
        ("1|2|9", "[recode.x]\n1 = 'a'\n2 = 'b'", ["a", "b", "9"]),
        ("1|1|1|1|1|9", "[recode.x]\n9 = 'other'", [*"11111", "other"]),
    ],
)
def test_cells(tmp_path, cells, rules, expected):
    path = write(tmp_path / "a.csv", "x;y", *(f"{cell};ill" for cell in cells.split("|")))
    table = read(path, rules, header=True)
    if isinstance(expected[0], str):
        assert table.texts("x") == expected
        assert {*table.column("x")[0].categories} == {*expected} - {""}
    else:
        assert table.column("x")[0].categories is None
        np.testing.assert_array_equal(table.column("x")[1], expected)


def test_a_star_stands_for_the_files_without_rules_of_their_own(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.csv", "x,y", "1,u", "2,v")
    sites = {"*": {"scale": {"x": 10}}, "b": {"scale": {"x": 100}}, "c": {}}
    data = load_experiment({"data": {"path": str(tmp_path), "sites": sites}}).data
    assert data.open_tables(Node({}, True))[0].column("x")[1].tolist() == [10, 20, 100, 200, 1, 2]
    apart = [own.open_tables(Node({}, True))[0] for own in data.by_client().values()]
    assert [table.column("x")[1][0] for table in apart] == [10, 100, 1]


def test_the_rules_of_a_test_file_must_match_too(tmp_path):
    train, test = (write(tmp_path / f"{name}.csv", "x,y", "1,u", "2,v") for name in "ab")
    data = {"path": str(train), "test_path": str(test), "sites": {"b": {"scale": {"xx": 2}}}}
    with pytest.raises(InputError, match="has no column 'xx'"):
        opened(data)


def test_two_columns_swap_their_names(tmp_path):
    path = write(tmp_path / "a.csv", "a,b,Sepal.Length,y", "1,2,3,u", "1,2,3,v")
    table = read(
        path, "[rename]\na = 'b'\nb = 'a'\nSepal.Length = 'c'\n[scale]\na = 10", ignore="b"
    )
    np.testing.assert_array_equal(table.select(["a", "b", "c"]).dense()[0], [20, np.nan, 3])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("[rename]\nAltr = 'age'", "rename: .* no column 'Altr'. Did you mean 'Alter'"),
        ("[rename]\nage = 'Alter'", "own name stands on the left"),
        ("[rename]\nAlter = 'Chol'", "already has a column 'Chol'"),
        ("[rename]\nAlter = 'a'\nchol = 'A'", "gives two columns the name"),
        ("[scale]\nchool = 2", "scale: .* no column 'chool'"),
        ("[scale]\nchol = 0", "factor of 0"),
        ("[scale]\nchol = 1e300", "too large"),
        ("[scale]\nBefund = 2", "holds text"),
        ("[scale]\nchol = '2'", "data.sites: a.scale.chol should be written like chol = 38"),
        ("[rename]\nAlter = 'age'\n[scale]\nAlter = 2\nage = 3", "scale has two rules"),
        ("[missing]\nchool = 0", "missing: .* no column 'chool'"),
        ("[recode.Befund]\nsick = 'ill'", "no row of .* holds 'sick'. The column holds '"),
        ("[renam]\nAlter = 'age'", "unknown key 'a.renam'. Did you mean 'rename'"),
    ],
)
def test_a_mistaken_rule_is_refused(tmp_path, rules, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.csv", frames()[1].to_csv(index=False)), rules)


@pytest.mark.parametrize(
    ("rules", "note"),
    [
        ("[recode.Befund]\nkrank = 'ill'\ngesnd = 'well'", "It leaves 'gesund' unchanged."),
        ("[missing]\nchol = [0, 99]", "No row holds '99', which missing.chol lists."),
        ("missing = [0, 999]", "No cell holds '999', which `missing` lists."),
    ],
)
def test_a_value_that_no_row_holds_gets_a_note(tmp_path, rules, note):
    node = Node({}, True)
    read(write(tmp_path / "a.csv", frames()[1].to_csv(index=False)), rules, node)
    assert any(note in text for text in node.notes)


def test_a_real_site_follows_its_own_rules_and_never_the_experiments(tmp_path):
    path = write(tmp_path / "a.csv", "x,y", "1,u", "2,v")
    own = Node({"adaptation": Adaptation(scale={"x": 10}).model_dump_json()}, simulated=False)
    assert read(path, "[scale]\nx = 2", own).column("x")[1].tolist() == [10, 20]
    assert read(path, "[scale]\nx = 2", Node({}, False)).column("x")[1].tolist() == [1, 2]
