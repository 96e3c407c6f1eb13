"""Titles, counts and totals in the sparse formats, and seeded damage to every kind of line."""

import random
from contextlib import suppress

import pytest

from fedlab import InputError
from fedlab.clients.matching.attributes import read_attributes
from fedlab.clients.matching.formats import read_graph
from fedlab.clients.matching.graph import Graph
from fedlab.clients.matching.scoring import read_truth
from fedlab.data.readers.arff import read_arff
from fedlab.data.readers.libsvm import read_libsvm
from fedlab.workloads.bandit.log import Log

HEADER = "@relation r\n@attribute id string\n@attribute a real\n@attribute b {1,2}\n@data\n"
ROWS = "p,0.5,1\n'q r',?,2\ns,3,1\n"
LIBSVM = "1 1:0.5 3:-2\n-1 qid:4 2:1e3\n1 2:1\n-1 1:1\n"
VW = "2:-1:0.25 'a|user age:34 phone\n1 3:0:0.5 |n:2 x:0.5 c:red\n"
NODES = {name: row for row, name in enumerate(["0", "1", "2", "3", "a", "b"])}


def read_log(path):
    return Log(name="log", path=str(path), format="vw").read(path)


def read_any_graph(path):
    return Graph.build(read_graph(path), path)


@pytest.mark.parametrize(
    ("read", "content", "rows", "note"),
    [
        (read_arff, HEADER + ROWS, 3, ""),
        (read_arff, "Wards\nin May\n" + HEADER + ROWS, 3, "Took 2 of the lines"),
        (read_arff, HEADER + "0,1,2\n" + ROWS, 4, "first row is read as data"),
        (read_arff, HEADER + ROWS + "Total,3.5,?\n", 4, "last row is read as data"),
        (read_libsvm, LIBSVM, 4, ""),
        (read_libsvm, "4\n" + LIBSVM, 4, "Took line 1 for a title"),
        (read_libsvm, "Wards\n4\t3\n" + LIBSVM, 4, "Took lines 1 to 2"),
        (read_libsvm, LIBSVM + "4\n", 5, "Line 5 has no feature"),
        (read_log, "# a comment\n" + VW, 2, ""),
        (read_log, "Clicks\n2\n\n" + VW, 2, "Took lines 1 to 2"),
    ],
)
def test_a_line_that_is_no_row_gets_a_note(tmp_path, read, content, rows, note):
    (path := tmp_path / "data").write_text(content)
    table = read(path)
    assert len(table) == rows
    assert [note in text for text in table.notes] == [True] * bool(note)


def test_a_misspelt_first_attribute_is_no_title(tmp_path):
    (path := tmp_path / "data").write_text("@atribute x real\n" + HEADER + "{1 2}\n")
    with pytest.raises(InputError, match="line 1: expected @attribute"):
        read_arff(path)


SAMPLES = {
    "arff": (read_arff, HEADER + ROWS),
    "sparse arff": (read_arff, HEADER.replace(" r\n", " 'r: -C 1'\n") + "{0 p,2 2}\n{1 0.5}\n"),
    "libsvm": (read_libsvm, LIBSVM),
    "libsvm labels": (read_libsvm, "2 3 3\n0,2 1:1\n1 3:2\n"),
    "vw": (read_log, VW),
    "vw blocks": (read_log, "shared |u a:1\n0:-1:0.5 |k x\n|k y\n\n|k x\n0:0:0.5 |k y\n"),
    "edges": (read_any_graph, "4 5\n0 1\n1 2\n2 0 0.5\n2 3\n3 1\n"),
    "edge table": (read_any_graph, ',from,to,weight\n0,a,"b c",1\n1,b,a,0\n2,a,d,2\n3,d,b,1\n'),
    "edge tabs": (read_any_graph, "#x\ty\na\tb {'weight': 2}\nb c\t1\nc\ta\t2\nTotal\t3\n"),
    "matrix": (
        read_any_graph,
        "%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 1\n3 2 .5\n",
    ),
    "attributes": (lambda path: read_attributes(path, {*NODES}), "id,x,y\na,1,u\nb,2,v\n0,,w\n"),
    "truth": (lambda path: read_truth(path, ["l", "r"], [NODES, NODES]), "0,1\na,b\n1,2\n3,0\n"),
}
JUNK = [*"\n\n\t ,;:|{}'\"%#@\\?-+.e01/\0²٣\xa0\x0c\x85", "", "nan", "1e999", "9" * 30, "9" * 5000]
JUNK += ["@data\n", "shared", "Total", "sep=;\n", "qid:", "0 1\n", "1e+99"]


def damaged(text, rng):
    for _ in range(rng.randint(1, 4)):
        start, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        piece = rng.choice([rng.choice(JUNK), rng.choice(JUNK), text[other : other + 12]])
        text = text[:start] + piece + text[start + rng.choice([0, 0, 1, 1, 3, 10, 1000]) :]
    return text


@pytest.mark.parametrize("trials", [150, pytest.param(10_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_is_read_or_refused(tmp_path, name, trials):
    (read, text), rng, path, results = SAMPLES[name], random.Random(name), tmp_path / "data", 0
    for _ in range(trials):
        path.write_text(damaged(text, rng), encoding="utf-8")
        with suppress(InputError):
            read(path)
            results += 1
    assert 0 < results < trials
