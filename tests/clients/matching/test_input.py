import gzip
import json
import re

import networkx as nx
import numpy as np
import pytest
from kit import shared
from scipy.io import mmwrite
from scipy.sparse import coo_array

from fedlab import InputError
from fedlab.clients.matching.attributes import encode, numeric_columns, read_attributes, select
from fedlab.clients.matching.formats import read_graph
from fedlab.clients.matching.graph import Graph, RawGraph
from fedlab.clients.matching.scoring import ABSENT, UNKNOWN, read_truth

EDGES = [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 1)]
NUMBERS = ["0", "1", "2", "3", "10"]
WORDS = ["ann", "Björn", "NA", "007", "e#5"]
PHRASES = ["Ann Lee", "Lee, Bo", "Gate #4 East", "O'Neil", "New York City"]


@pytest.fixture
def file(tmp_path):
    def file(content, name="graph.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return file


def lines(names, form="{} {}"):
    return "".join(form.format(names[u], names[v]) + "\n" for u, v in EDGES)


def edges_in(path, header=None):
    graph = Graph.build(read_graph(path, header), path)
    return {
        frozenset((graph.names[u], graph.names[v]))
        for u, v in np.transpose(graph.adjacency.nonzero())
    }


def expected(names):
    return {frozenset((names[u], names[v])) for u, v in EDGES}


@pytest.mark.parametrize("names", [NUMBERS, WORDS])
@pytest.mark.parametrize(
    ("top", "form"),
    [
        ("", "{} {}"),
        ("", "  {}   {} "),
        ("", "{}\t{}"),
        ("", "{}, {}"),
        ("", "{}|{}"),
        ("", "{};{};0,5"),
        ("", "{} {} 0,5"),
        ("", "{} {} -2 1262304000"),
        ("", "{},{},,\n,,,\n"),
        ("", '"{}" "{}"'),
        ("", "{} {} {{'weight': 2.0, 'kind': 'a b'}}"),
        ("", "{} {} {{}}"),
        ("", "{} {}  # seen twice, or so"),
        ("", "{0} {1}\n{1} {0}\n{0} {0}\n{0} {1}"),
        ("# Nodes: 5, Edges: 6\n#FromNodeId\tToNodeId\n", "{}\t{}"),
        ("% sym unweighted\n// more\n", "{} {}"),
        ("Source,Target\n", "{},{}"),
        ("from to\n", "{} {}"),
        ("node1 node2\n", "{} {}"),
        ("protein_a;protein_b\n", "{};{}"),
        ("who,whom,times\n", "{},{},3"),
        ("Id,Weight,Target,Source\n", "9,1,{},{}"),
        (",src,dst\n", "0,{},{}"),
        ("source,target,year\n", "{},{},0"),
        ("sep=;\nsource;target\n", "{};{}"),
        ("Links of 2024, by hand\n\nsource,target\n", "{},{}"),
        ("Our network\n", "{},{}"),
        ("Our network\n", "{}\t{}"),
        (",source,target\n", ",{},{}"),
        ("Links from 2020 to today\n", "{} {}"),
    ],
)
def test_edge_lists_as_people_save_them(file, names, top, form):
    assert edges_in(file(top + lines(names, form))) == expected(names)


@pytest.mark.parametrize("form", ["{}\t{}", '"{}","{}"', '"{}" "{}"', "{};{};1.5"])
def test_names_may_hold_spaces_and_commas(file, form):
    assert edges_in(file(lines(PHRASES, form))) == expected(PHRASES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r", "\n\n"])
def test_encodings_line_ends_and_gzip_change_nothing(file, encoding, end):
    content = ("source,target\n" + lines(WORDS, "{},{}")).replace("\n", end).encode(encoding)
    assert edges_in(file(content)) == edges_in(file(gzip.compress(content))) == expected(WORDS)


def test_names_that_look_the_same_are_one_node(file):
    assert edges_in(file("Zoe\u0308,Ann Lee\nAnn\xa0Lee,Zoë\n")) == {frozenset(["Zoë", "Ann Lee"])}


def test_ids_that_a_library_wrote_as_floats_are_whole(file):
    assert edges_in(file(lines(NUMBERS, "{},{}.0"))) == expected(NUMBERS)
    assert edges_in(file(lines([*map(float, NUMBERS)], "{:.18e} {:.18e}"))) == expected(NUMBERS)
    sections = ["1.1", "1.10", "1.0", "2", "3"]
    assert edges_in(file(lines(sections))) == expected(sections)


def test_a_first_line_that_may_be_a_header_is_pointed_out(file):
    path = file("buyer seller\n" + lines(WORDS))
    assert "matching.header=true" in read_graph(path).notes[0]
    assert edges_in(path, header=True) == expected(WORDS)
    assert len(edges_in(file("from to\n" + lines(WORDS)), header=False)) == len(EDGES) + 1


def test_edges_of_weight_zero_are_not_edges_and_the_user_is_told():
    path = shared("data/graphs/native/arenas_combined_edges.txt")
    raw = read_graph(path)
    assert Graph.build(raw, path).adjacency.nnz // 2 == 10_902 - 51
    assert raw.notes == ["51 entries have weight 0, and are not edges."]


@pytest.mark.parametrize("kind", ["graphml", "gml", "json"])
def test_markup_keeps_names_attributes_and_lone_nodes(file, kind):
    graph = nx.MultiDiGraph([(PHRASES[u], PHRASES[v]) for u, v in EDGES * 2])
    graph.add_node("Zoë", age=31, town="San\xa0José")
    graph.add_edge("Zoë", "Ann Lee", weight=0.0)
    text = {
        "graphml": "\n".join(nx.generate_graphml(graph)),
        "gml": "\n".join(nx.generate_gml(graph)).replace("multigraph 1", ""),
        "json": json.dumps(nx.node_link_data(graph, edges="links")),
    }[kind]
    path = file(text.encode("utf-16"))
    assert edges_in(path) == expected(PHRASES)
    assert read_graph(path).attributes == {"age": {"Zoë": "31"}, "town": {"Zoë": "San José"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("source,target\n", "has no edges"),
        ("a a\nb b\n", "has no edges"),
        ("a,b\nb,c\nsecret,\nc,a\n", "line 3: an edge needs"),
        ("a b\nb c\nsecret name c\nc a\n", "line 3: this line has 3 cells"),
        ("0 1 0 0 1\n1 0 1 0 0\n0 1 0 1 0\n0 0 1 0 1\n1 0 0 1 0\n", "adjacency matrix"),
        ("<?xml version='1.0'?>\n<graphml><secret", "not valid GraphML near line 2"),
        ("graph [ node [ id 1 ] edge [ source 1 target secret ] ]", "not valid GML"),
        ('a,b\nb,"secret\nname"\n', "line 2: a quote is not closed"),
        ("digraph G {\n secret -> b\n}", "Pajek or DOT"),
    ],
)
def test_a_bad_graph_is_refused_without_quoting_it(file, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        edges_in(file(content))
    assert "secret" not in str(refusal.value).rpartition("graph.txt")[2]


@pytest.mark.parametrize(
    "content",
    [
        "node,Age,city\na,30,Oslo\nb,,Rome\nc,1.5,\n",
        "city,age,who\nOslo,3e1,a\nRome,#N/A,b\n,1.5,c\n",
        "People\n\nid;city;AGE\nc;NA;1,5\nb;rome;?\na;Oslo;30,0\n;;\n",
        ",node,age,city\n0,a,30,Oslo\n1,b,nan,Rome\n2,c,1.5\n",
    ],
)
def test_attribute_tables_encode_alike(file, content):
    _, columns = read_attributes(file(content), {"a", "b", "c"})
    columns = select(columns, None, "")
    assert numeric_columns(columns, []) == {"age": True, "city": False}
    graph = Graph.build(RawGraph(["a", "b", "b", "c"], attributes=columns), "")
    encoded = encode(graph, numeric_columns(columns, []))
    np.testing.assert_allclose(encoded[:, 0], np.log([31, (31 * 2.5) ** 0.5, 2.5]))
    other = Graph.build(RawGraph(["x", "y"], attributes={"city": {"x": "rome", "y": "bern"}}), "")
    likeness = encoded[:, 1:] @ encode(other, {"city": False})[0]
    assert likeness[0] < 0.9 and likeness[1:].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,1\nb,2\n", "needs a header"),
        ("node,x\np,1\nq,2\n", "names no node"),
        ("node,x\na,1\na,2\n", "line 3: an earlier row"),
        ("node,x,x\na,1,2\n", "the same name"),
    ],
)
def test_a_bad_attribute_table_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        read_attributes(file(content), {"a", "b"})


@pytest.mark.parametrize(
    ("cells", "outcome"),
    [
        (["1,200.5", "21,000"], [1200.5, 21000]),
        (["1.200,5", "21.000"], [1200.5, 21000]),
        (["1\u202f200,5", "-3"], [1200.5, -3]),
        (["1,200", "21,000"], "decimals or thousands"),
        (["1", "2", "about 3"], "mixes numbers with text"),
    ],
)
def test_a_column_decides_its_decimal_mark_or_is_refused(cells, outcome):
    columns = select({"x": dict(zip("abc", cells, strict=False))}, None, "")
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            numeric_columns(columns, [])
        assert numeric_columns(columns, ["X"]) == {"x": False}
    else:
        graph = Graph.build(RawGraph(["a", "b"], attributes=columns), "")
        logs = encode(graph, numeric_columns(columns, []))[:, 0]
        np.testing.assert_allclose(np.sign(logs) * np.expm1(abs(logs)), outcome)


def test_truth_follows_its_header(file):
    rows_of = [{"a": 0, "b": 1, "c": 2}, {"x": 0, "y": 1}]
    path = file("Known pairs\nother,RIGHT.csv,left\n1,y,a\n2,x,b\n2,x,b\n3,,c\n4,gone,c\n")
    truth = read_truth(path, ["left", "right"], rows_of)
    assert truth.tolist() == [[0, 1], [1, 0], [2, ABSENT], [2, UNKNOWN]]
    assert read_truth(file("a y\nb x\n"), ["left", "right"], rows_of).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(InputError, match="not nodes of left"):
        read_truth(file("y a\nx b\n"), ["left", "right"], rows_of)
    with pytest.raises(InputError, match="must name these graphs: left, right"):
        read_truth(file("left,wrong\na,y\n"), ["left", "right"], rows_of)


def said(path, header=None):
    return " ".join(read_graph(path, header).notes)


@pytest.mark.parametrize("names", [NUMBERS, WORDS, [*"01234"], [*"12345"]])
@pytest.mark.parametrize("form", ["{} {}", "{}\t{}\t0.5"])
@pytest.mark.parametrize("top", ["5 6", "6\t5", "5 5 6", "% sizes\n5 12", "Our links\n5 6", "5"])
def test_a_count_line_is_no_edge(file, names, form, top):
    path = file(f"{top}\n".replace(" 5 ", "\t5\t") + lines(names, form))
    assert edges_in(path) == expected(names)
    assert "line" in said(path)


def test_counts_that_do_not_fit_are_pointed_out_and_an_edge_is_not(file):
    assert "line 1 is read as an edge" in said(file("5 70\n" + lines(NUMBERS)))
    assert frozenset("56") in edges_in(file("5 6\n" + lines(NUMBERS)), header=False)
    for seed in range(50):
        edges = np.random.default_rng(seed).permutation(nx.gnm_random_graph(30, 90, seed).edges)
        raw = read_graph(file("".join(f"{u} {v}\n" for u, v in edges)))
        assert (len(raw.ends), raw.notes) == (180, [])


@pytest.mark.parametrize("names", [NUMBERS, WORDS])
@pytest.mark.parametrize("end", ["Total,6", "Grand Total,,9.5", "(6 rows)", "Edges: 6\nNodes,5"])
def test_totals_below_the_edges_are_left_out_with_a_note(file, names, end):
    path = file(lines(names, "{},{}") + end)
    assert edges_in(path) == expected(names)
    assert "the edges end at line 6" in said(path)


@pytest.mark.parametrize(
    ("content", "names", "note"),
    [
        ("0,1\n" + lines(WORDS, "{},{}"), WORDS, "start at line 2"),
        (",0,1\n" + lines(NUMBERS, "7,{},{}"), NUMBERS, "start at line 2"),
        (2 * ("from,to\n" + lines(WORDS, "{},{}")), WORDS, "line 8 is left out"),
        (lines(WORDS, "{} {}\t0.5"), WORDS, "tabs and spaces"),
        (lines(NUMBERS, "{}\t{} 2"), NUMBERS, "tabs and spaces"),
        (lines(WORDS, "{}\t{}\t1").replace("\t", " ", 1), WORDS, "as in line 1"),
        (lines(WORDS) + "#tag ann\n", WORDS, "line 7 is left out as comments"),
        (
            "from to\n" + "".join(f"{n} {e}\n" for n, e in enumerate(lines(WORDS).splitlines(), 1)),
            WORDS,
            "counts the lines",
        ),
    ],
)
def test_other_lines_that_are_no_edges_get_a_note(file, content, names, note):
    assert edges_in(path := file(content)) == expected(names)
    assert note in said(path)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("0,1\n" + lines(NUMBERS, "{},{}"), "line 1 is read as an edge"),
        (lines(NUMBERS, "{},{}") + "Subtotal,6\n" + lines(NUMBERS, "{},{}"), "line 7 is unlike"),
        (lines(WORDS, "{},{}") + "Exported,today\n", "line 7 is unlike"),
        ("0,a,b\n1,b,c\n2,c,d\n3,d,a\n", "first column counts the lines"),
    ],
)
def test_a_doubtful_line_is_kept_with_a_note(file, content, note):
    assert note in said(file(content, "graph.csv"))


@pytest.mark.parametrize("version", ["1.1draft", "1.2draft", "1.3"])
def test_gexf_has_its_labels_as_names(file, version):
    graph = nx.Graph(EDGES)
    nx.set_node_attributes(graph, dict(enumerate(PHRASES)), "label")
    graph.add_node(9, label="Zoë", age=31, viz={"size": 2.0})
    graph.add_edge(9, 0, weight=0.0)
    text = "\n".join(nx.generate_gexf(graph)).replace("1.2draft", version)
    path = file(f'<?xml version="1.0" encoding="UTF-8"?>\n{text}'.encode("utf-16"))
    assert edges_in(path) == expected(PHRASES)
    assert read_graph(path).attributes == {"age": {"Zoë": "31"}}


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("form", [np.array, coo_array])
def test_matrix_market_numbers_nodes_from_one_and_keeps_lone_ones(tmp_path, symmetry, form):
    matrix = np.zeros((6, 6))
    matrix[tuple(np.transpose(EDGES))] = 0.5
    mmwrite(path := tmp_path / "graph.mtx", form(matrix + matrix.T), symmetry=symmetry)
    assert edges_in(path) == expected("12345")
    assert Graph.build(read_graph(path), path).names == [*"123456"]


MATRIX = "%%MatrixMarket matrix coordinate real general\n"
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{10 * f"&e{n};"}">' for n in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MATRIX + "3 4 1\n1 2 1\n", "3 rows and 4 columns"),
        (MATRIX + "3000000 3000000 1\n1 2 1\n", "limit of 2,000,000 nodes"),
        (MATRIX + "3 3 99999999999\n1 2 1\n", "fewer entries"),
        (MATRIX + "3 3 2\n1 2 1\n", "not valid Matrix Market"),
        (MATRIX + "3 3 1\n1 2 1\n2 3 1\n", "not valid Matrix Market"),
        (MATRIX + "3 3 1\n1 2 0,5\n", "near line 3"),
        (f'<!DOCTYPE g [<!ENTITY e0 "a">{ENTITIES}]><gexf>&e9;</gexf>', "not valid GEXF"),
        ('<!DOCTYPE g [<!ENTITY e SYSTEM "other.txt">]><gexf>&e;</gexf>', "not valid GEXF"),
        ("c a graph\np edge 3 2\ne 1 2\ne 2 3\n", "DIMACS"),
        ("4 6\n2 3 4\n1 3 4\n1 2 4\n1 2 3\n", "METIS"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_file_that_is_no_plain_graph_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        read_graph(file(content))


def test_titles_and_totals_of_an_attribute_table_are_no_nodes(file):
    path, notes = file("People\nnode,age\na,1\nnode,age\nb,2\nTotal,3\n"), []
    assert read_attributes(path, {"a", "b"}, notes) == (["a", "b"], {"age": {"a": "1", "b": "2"}})
    assert [re.findall(r"line \d", note) for note in notes] == [["line 2"], ["line 4"], ["line 6"]]


@pytest.mark.parametrize(
    ("top", "end"), [("0,1\n", ""), ("3\n", ""), ("ours,theirs\n", ""), ("", "Total,3\n")]
)
def test_a_header_or_total_of_the_truth_is_no_pair(file, top, end):
    rows_of, notes = 2 * [{str(n): n for n in range(4)}], []
    truth = read_truth(file(f"{top}0,2\n1,3\n3,1\n{end}"), ["left", "right"], rows_of, notes)
    assert truth.tolist() == [[0, 2], [1, 3], [3, 1]]
    assert len(notes) == 1 and "left out" in notes[0]
