"""A site's table of keys, as people write it."""

from types import SimpleNamespace

import pytest

from fedlab.clients.matching.known import read_keys


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node,number\n1,1004.0\n2,\n3,1007.0\n", {b"1004": 1, b"1007": 3}),
        ("node,mail\n1,-\n2,None\n3,Unknown\n4,A@example.org\n", {b"a@example.org": 4}),
        ("student,id\n1,2\n2,3\n3,4\n", {b"2": 1, b"3": 2, b"4": 3}),
        ("number,node\n2,1\n3,2\n4,3\n", {b"2": 1, b"3": 2, b"4": 3}),
        ("mail,id\na@example.org,1\nb@example.org,2\n", {b"a@example.org": 1, b"b@example.org": 2}),
        ("node,mail\n1,\n2,\n", {}),
    ],
    ids=["floats", "placeholders", "id is the key", "node is second", "id is the node", "empty"],
)
def test_each_key_leads_to_its_node(tmp_path, text, expected):
    (path := tmp_path / "keys.csv").write_text(text)
    notes = []
    assert read_keys(path, SimpleNamespace(names=[*"01234"]), notes) == expected
    assert ("no node has a key." in notes) == (not expected)
