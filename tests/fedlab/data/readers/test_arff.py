import gzip
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import assert_same_models, shared
from scipy.io import arff as scipy_arff
from scipy.sparse import issparse

from fedlab import InputError
from fedlab.base.text import read_bytes
from fedlab.core import Node
from fedlab.data.census import agree_on_schema, take_census
from fedlab.data.files import File
from fedlab.data.partition import IID
from fedlab.data.readers.arff import read_arff
from fedlab.data.readers.mulan import find_label_file, read_label_names

HEADER = (
    "@relation r\n@attribute 'größe cm' numeric\n"
    "@attribute colour {red, 'dark, blue', green}\n@attribute y {no,yes}\n@data\n"
)
CLEAN = HEADER + "1.5,red,yes\n?,'dark, blue',no\n-2,green,yes\n"
VALUES = [[1.5, 0, 1], [np.nan, 1, 0], [-2, 2, 1]]


def read(folder, content):
    path = Path(folder) / "data.arff"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_arff(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode()),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n% a comment\n"),
        CLEAN.replace("yes\n", "yes % it's a comment\n,,\n"),
        CLEAN.replace("@attribute ", "@ATTRIBUTE\t")
        .replace("@data", "@Data")
        .replace("numeric", "REAL"),
        "Export of 3 May\n" + CLEAN,
        HEADER + "1,5;red;yes\n?;'dark, blue';no\n-2;green;yes",
        HEADER + '1.5\tRed\tYES\n\t"dark, blue"\tno\n-2\tgreen\tyes',
        HEADER + "{0 1.5, 2 yes}\n{1 'dark, blue',0 ?}\n-2,green,yes",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    table = read(tmp_path, content)
    assert [column.name for column in table.columns] == ["größe cm", "colour", "y"]
    np.testing.assert_array_equal(table.dense(), VALUES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "1,red", "line 6: the row has 2 values, but 3"),
        (HEADER + "1,5,red,yes", "line 6: the row has 4 values"),
        (HEADER + "1,red,yes\nx,red,yes", "line 7: 'größe cm' is numeric, but holds 'x'"),
        (HEADER + "inf,red,yes", "holds 'inf'"),
        (HEADER + "1,pink,yes", "'pink' is not among the values declared for 'colour'"),
        (HEADER + "{3 1}", "position 3"),
        (HEADER + "{0 1", "closing brace"),
        (HEADER + "1,red,yes,{2}", "weights"),
        ("@attribute a numeric\n@attribute a numeric", "declared twice"),
        ("@attribute a relational", "not a type"),
        ("a,b\n1,2", "no @attribute"),
        (b"\x00\x01\x02" * 99, "not a text file"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged gzip"),
    ],
)
def test_malformed_files_name_the_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_the_size_limit_applies_after_unpacking(tmp_path):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"0" * (9 << 20)))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_bytes(tmp_path / "bomb.gz", 1 << 20)


NAMES = st.lists(
    st.text("ab ,;%'\"\\{}?é", min_size=1, max_size=5), min_size=1, max_size=4, unique=True
)


@given(NAMES, st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=6), st.booleans())
def test_any_quoted_names_and_numbers_come_back(names, numbers, sparse):
    quoted = ["'" + name.replace("\\", "\\\\").replace("'", "\\'") + "'" for name in names]
    row = "{{0 {!r},1 {}}}" if sparse else "{!r},{}"
    rows = [row.format(number, quoted[i % len(names)]) for i, number in enumerate(numbers)]
    header = f"@attribute {quoted[0]} numeric\n@attribute y {{{','.join(quoted)}}}\n@data\n"
    with tempfile.TemporaryDirectory() as folder:
        table = read(folder, header + "\n".join(rows))
    assert (table.columns[0].name, table.columns[1].categories) == (names[0], tuple(names))
    assert table.dense().tolist() == [[x, i % len(names)] for i, x in enumerate(numbers)]


@given(st.integers(0, len(CLEAN)), st.text("@{},'\"%\n ?0a\\", max_size=6))
def test_a_corrupted_file_is_read_or_refused(position, junk):
    with tempfile.TemporaryDirectory() as folder:
        try:
            table = read(folder, CLEAN[:position] + junk + CLEAN[position + 2 :])
        except InputError as error:
            assert "line" in str(error)
        else:
            assert table.values.shape[1] == len(table.columns)


@pytest.mark.parametrize(
    ("name", "shape", "labels", "sparse"),
    [
        ("bibtex/bibtex-train.arff.gz", (4880, 1836), 159, True),
        ("delicious/delicious.arff.gz", (16105, 500), 983, True),
        ("emotions/emotions.arff", (593, 72), 6, False),
        ("flags/flags.arff", (194, 19), 7, False),
        ("genbase/genbase.arff.gz", (662, 1186), 27, False),
    ],
)
def test_mulan_data_sets(name, shape, labels, sparse):
    path = shared(f"data/{name}")
    table = read_arff(path)
    table.labels = read_label_names(find_label_file(path))
    assert ((len(table), len(table.input_names())), len(table.labels)) == (shape, labels)
    schema = agree_on_schema([take_census(table, True)])
    assert issparse(schema.encode_inputs(table)) == sparse
    if "delicious" in name:
        assert (~schema.encode_targets(table).any(1)).sum() == 14


def test_emotions_equals_scipys_reading():
    path = shared("data/emotions/emotions.arff")
    expected = np.array(scipy_arff.loadarff(path)[0].tolist()).astype(float)
    np.testing.assert_array_equal(read_arff(path).dense(), expected)


def test_an_identifier_column_is_left_out_and_yes_is_one():
    node = Node({}, True)
    source = File(path=str(shared("data/genbase/genbase.arff.gz")), test_fraction=0.0)
    data = source.open(IID(count=1), 0, node)
    assert node.notes == ["Left out the column 'protein': it differs in nearly every row."]
    data.prepare(agree_on_schema([data.census(range(1))]))
    inputs = data.train([0]).rows.inputs
    assert inputs.shape == (662, 1185) and inputs.mean() < 0.01


def test_encoding_standardizes_imputes_and_is_the_same_from_pooled_parts(tmp_path):
    table = read(tmp_path, CLEAN)
    table.labels = ["y"]
    schema = agree_on_schema(
        [take_census(table.take(np.array(rows)), True) for rows in ([0], [1, 2])]
    )
    assert schema.encode_inputs(table).tolist() == [[1, 1, 0, 0], [0, 0, 1, 0], [-1, 0, 0, 1]]


@pytest.mark.parametrize("workload", ["supervised", "bandit"])
def test_sparse_and_dense_files_train_the_same_model(run, tmp_path, workload):
    rng = np.random.default_rng(0)
    x, kinds, y = (
        rng.integers(0, 3, (60, 2)),
        rng.choice(list("abc"), 60),
        rng.choice(list("pqr"), 60),
    )
    header = "@attribute k {a,b,c}\n@attribute u numeric\n@attribute v numeric\n"
    header += "@attribute y {p,q,r}\n@data\n"
    rows = list(zip(kinds, *x.T, y, strict=True))
    (tmp_path / "dense.arff").write_text(header + "\n".join("{},{},{},{}".format(*r) for r in rows))
    (tmp_path / "sparse.arff").write_text(
        header + "\n".join("{{0 {},1 {},2 {},3 {}}}".format(*r) for r in rows)
    )
    common = workload, "rounds=5", "clients.count=3", "strategy.name=scaffold", "train.lr=0.3"
    assert_same_models(
        *(run(*common, f"data.path={tmp_path / name}.arff") for name in ("sparse", "dense"))
    )
    common = *common, "data.standardize=false"  # so that the rows stay sparse
    sparse = run(*common, f"data.path={tmp_path / 'sparse.arff'}")
    assert_same_models(sparse, run(*common, f"data.path={tmp_path / 'dense.arff'}"))
    assert_same_models(
        sparse, run(*common, f"data.path={tmp_path / 'sparse.arff'}", "train.trainer=plain")
    )
