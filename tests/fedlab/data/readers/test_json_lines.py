"""JSON Lines gives the table that the same rows give as CSV."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch

from fedlab.core import InputError
from fedlab.data.formats import client_files
from fedlab.data.new_rows import read_column, read_inputs
from fedlab.data.readers.json_lines import read_jsonl
from tests.support.tables import opened, rows_of, write


def patients(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "age": int(rng.integers(20, 90)),
            "dose": None if row % 7 == 3 else round(float(rng.uniform(1, 9)), 3),
            "smoker": bool(rng.integers(2)),
            "ward": ["east", "west", "north", None][row % 4],
            "seen": f"2024-03-{row % 28 + 1:02}",
            "outcome": ["well", "ill"][int(rng.integers(2))],
        }
        for row in range(count)
    ]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def without_nulls(rows):
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


def encoded(path, **data):
    held, schema = opened({"path": str(path), "label": "outcome"} | data)
    return (*rows_of(held.train([0])), schema)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", lines),
        ("A.NDJSON", lambda rows: "\ufeff" + lines(rows).replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", lambda rows: lines(without_nulls(rows))),
        ("a.json", lines),
        ("a.json", json.dumps),
        ("a.JSON.GZ", lambda rows: json.dumps(rows, indent=2)),
        ("a.txt", lines),
        (
            "a.jsonl",
            lambda rows: lines(
                {k: str(v or "") for k, v in r.items()} | {"smoker": r["smoker"]} for r in rows
            ),
        ),
    ],
)
def test_it_reads_what_csv_reads(tmp_path, name, form):
    pd.DataFrame(patients()).to_csv(tmp_path / "a.csv", index=False)
    content = form(patients()).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name[-1] in "zZ" else content)
    (inputs, targets, schema), expected = encoded(tmp_path / name), encoded(tmp_path / "a.csv")
    assert torch.equal(inputs, expected[0]) and torch.equal(targets, expected[1])
    assert schema.outputs == ["ill", "well"]


def test_new_rows_may_have_other_keys_in_another_order(tmp_path):
    rows = [row | {"size": [row["age"], 1.5]} for row in patients()]
    schema = encoded(write(tmp_path / "a.jsonl", lines(rows)))[2]
    new = [
        {"id": 2**60 + n, "more": {"a": [1]}} | dict(reversed(row.items()))
        for n, row in enumerate(rows)
    ]
    path = write(tmp_path / "new.jsonl", lines(new), "{}")
    inputs = read_inputs(tmp_path / "a.jsonl", schema)
    assert torch.equal(read_inputs(pd.DataFrame(rows), schema), inputs)
    with pytest.raises(InputError, match="line 42: the lists in 'size' differ"):
        read_inputs(path, schema)
    path = write(tmp_path / "new.jsonl", lines(new))
    assert torch.equal(read_inputs(path, schema), inputs)
    assert read_column(path, "id", schema=schema) == [str(2**60 + n) for n in range(40)]


def test_marks_for_missing_numbers(tmp_path):
    path = write(
        tmp_path / "a.jsonl", '{"a": -999, "b": 1.234}', '{"a": NaN, "b": "NA"}', '{"a": 2}'
    )
    values = read_jsonl(path, missing=["-999", "NA"], notations={"b": ","}).values
    np.testing.assert_array_equal(values, [[np.nan, 1.234], [np.nan, np.nan], [2, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n\n{"a": 2\n{"a": 3}', "line 3: the row is not valid JSON"),
        ("{\"a\": 1}\n{'a': 2}", "line 2: the row is not valid JSON: .* column 2"),
        ('{"a": 1}\n[1, 2]', r"line 2: a row starts with '\[1, 2\]'"),
        ('[{"a": 1},\n{"a": 2}', "line 1: the array that opens here never closes"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: there is more after the array"),
        ('{"a": 1}\n{"a": Infinity}', "line 2: 'a' is infinite"),
        ('{"a": null}\n{"a": 1' + "0" * 400 + "}", "line 2: 'a' is infinite"),
        ('{"a": ' + "[" * 5000 + "]" * 5000 + "}", "line 1: a value is nested too deeply"),
        ('{"a": 1}\n' * 9 + '{"a": "many"}', "line 10: 'a' holds 'many', unlike its other"),
        ('{"a": 1}\n{"a": 2, "b": {"c": 1}}', "line 2: 'b' holds an object, .* data.ignore"),
        ('{"a": 1, "y": ["x", "z"]}\n{"a": 2, "y": []}', "line 1: the label 'y' holds a list"),
        ('{"a": 1, "text": [{"role": "user"}]}', "line 1: 'text' holds a list, and not a text"),
        ('{"a": {"0": 1, "1": 2}, "y": {"0": 0, "1": 1}}', "is one object that holds lists"),
        ('{"users": ["u"], "num_samples": [1], "user_data": {"u": {}}}', "is one object"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_input_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_jsonl(write(tmp_path / "a.jsonl", text), label="y", free_text=["text"])


def test_nested_values_are_no_error_where_nobody_asks_for_them(tmp_path):
    path = write(tmp_path / "a.jsonl", lines([{"a": 1, "meta": {"tags": ["x"]}}, {"a": 2}]))
    for options in ({"ignore": ["Meta"]}, {"only": ["a"]}):
        assert read_jsonl(path, **options).texts("a") == ["1", "2"]


def test_half_a_character_is_replaced_and_told(tmp_path):
    path = write(tmp_path / "a.jsonl", r'{"text": "cut \ud83d"}', r'{"text": "\ud83d\ude00"}')
    table = read_jsonl(path, free_text=["text"])
    assert table.texts("text") == ["cut \ufffd", "😀"]
    assert "In 1 row, 'text' holds half of a character" in table.notes[0]


@pytest.mark.parametrize("ending", ["jsonl", "json"])
def test_a_folder_has_a_file_for_each_client(tmp_path, ending):
    write(tmp_path / f"north.{ending}", lines(patients(10)))
    write(tmp_path / f"south.{ending}", lines(row | {"ward": None} for row in patients(20, 1)))
    write(tmp_path / "metadata.json", '{"version": 2}')
    held, schema = opened({"path": str(tmp_path)}, {"count": 2})
    assert schema.client_names == ["north", "south"]
    assert held.sizes(np.arange(2)).tolist() == [8, 16]


@pytest.mark.parametrize(
    ("names", "clients"),
    [
        (["a.csv", "b.csv", "a.json", "about.json", "metadata.jsonl"], ["a", "b"]),
        (["a.txt", "b.txt", "about.json"], ["a", "b"]),
        (["a/cat/1.png", "b/cat/1.png", "about.json", "metadata.jsonl"], ["a", "b"]),
        (["a.csv", "log.ndjson"], ["a"]),
        (["a.jsonl", "b.ndjson", "about.json"], ["a", "b"]),
        (["1.png", "1.json", "captions.jsonl"], []),
        (["train/all_data.json", "test/all_data.json"], []),
    ],
)
def test_json_that_describes_the_data_is_no_client(tmp_path, names, clients):
    for name in names:
        write(tmp_path / name, "{}")
    assert [*client_files(tmp_path)] == clients
