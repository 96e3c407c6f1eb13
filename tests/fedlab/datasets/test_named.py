import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from kit import shared
from tables import opened

from fedlab import InputError
from fedlab.datasets import downloads
from fedlab.datasets.downloads import fetch
from fedlab.datasets.named import FashionMNIST

CONTENT = b"some rows\n" * 100
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server's folder and address. The cache is tmp_path/cache."""
    monkeypatch.setenv("FEDLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    (folder := tmp_path / "served").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_a_file_is_downloaded_once_with_a_progress_bar(server, tmp_path, capsys):
    folder, address = server
    (folder / "a.txt").write_bytes(CONTENT)
    assert fetch(f"{address}/a.txt", SHA256, [tmp_path / "cache"]).read_bytes() == CONTENT
    assert "1.00k/1.00k" in capsys.readouterr().err
    (folder / "a.txt").unlink()
    assert fetch(f"{address}/a.txt", SHA256, [tmp_path / "cache"]) == tmp_path / "cache/a.txt"


@pytest.mark.parametrize(
    ("served", "message"), [(None, "404"), (b"other", "wrong checksum"), (CONTENT * 9, "larger")]
)
def test_a_failed_download_leaves_nothing(server, tmp_path, monkeypatch, served, message):
    folder, address = server
    monkeypatch.setattr(downloads, "MAX_BYTES", 2000)
    if served:
        (folder / "a.txt").write_bytes(served)
    with pytest.raises(InputError, match=f"{message}.* save it as .*cache/a.txt"):
        fetch(f"{address}/a.txt", SHA256, [tmp_path / "cache"])
    assert not list((tmp_path / "cache").iterdir())


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FEDLAB_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert downloads.cache_folder() == tmp_path / ".cache/fedlab"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "all"))
    assert downloads.cache_folder() == tmp_path / "all/fedlab"
    monkeypatch.setenv("FEDLAB_CACHE", "~/own")
    assert downloads.cache_folder() == tmp_path / "own"


def test_the_cache_can_be_filled_by_hand_and_is_checked(server, tmp_path):
    (copy := tmp_path / "a.txt.gz").write_bytes(gzip.compress(CONTENT))
    assert fetch(f"{server[1]}/a.txt", SHA256, [tmp_path]) == copy
    copy.write_bytes(gzip.compress(CONTENT[1:]))
    with pytest.raises(InputError, match=r"wrong checksum. Delete it"):
        fetch(f"{server[1]}/a.txt", SHA256, [tmp_path])


@pytest.mark.parametrize(
    ("name", "sizes"), [("bibtex", (4880, 2515, 1836, 159)), ("delicious", (12920, 3185, 500, 983))]
)
def test_mulan_data_by_name(server, name, sizes):
    folder, address = server
    for path in shared(f"data/{name}").iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (folder / path.name.removesuffix(".gz")).write_bytes(content)
    data, schema = opened({"name": name, "mirror": address})
    assert (schema.rows, data.test([0]).sizes[0], *schema.shape, len(schema.outputs)) == sizes


@pytest.mark.skipif(not FashionMNIST.installed[0].exists(), reason="needs dataset-fashion-mnist")
def test_fashion_mnist_from_the_system_package(server):
    data, schema = opened({"name": "fashion-mnist", "mirror": server[1]})
    assert (schema.shape, schema.class_counts) == ((1, 28, 28), [6000] * 10)
    assert (schema.outputs[9], data.test([0]).sizes[0]) == ("Ankle boot", 10_000)
    # The widely published statistics, for pixels from 0 to 1.
    assert [schema.mean[0] / 255, schema.scale[0] / 255] == pytest.approx([0.286, 0.353], abs=1e-3)
