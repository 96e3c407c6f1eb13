import pytest

from fedlab import InputError
from fedlab.base.text import read_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WESTERN = [
    "",
    "a\n",
    "Zoë\n",
    "µg\tµg\n",
    "a,b\n™\n?\n",
    "price;unit\n€5;½ °C\n",
    "# coding: cp1252\ngröße\n",
    "1,2\n" * 5000 + "é,3\n" + "1,2\n" * 99,
]


def read(folder, content):
    (folder / "file").write_bytes(content)
    return read_text(folder / "file")


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_western_text_comes_back(tmp_path, encoding):
    assert [read(tmp_path, text.encode(encoding)) for text in WESTERN] == WESTERN


@pytest.mark.parametrize("encoding", UNICODE)
def test_text_that_looks_like_no_prose_comes_back(tmp_path, encoding):
    text = "a,b\n12.5\tŁódź\tŁódź\t\x1b[0m\n北京,😀→\n"
    assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    "content", [b"name,age\nAnn,\x0030\n", b"name,age\nAnn,41\nBo,\x0030\nCy,152\n", b"\x81"]
)
def test_what_is_no_text_is_refused(tmp_path, content):
    with pytest.raises(InputError, match="not a text file"):
        read(tmp_path, content)
