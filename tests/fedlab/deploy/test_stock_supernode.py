"""Flower's own SuperNode and executor, beside two of fedlab's nodes."""

import pytest
from kit import assert_same_models
from machines import machines
from sites import NAMES, scaffold

import fedlab

pytestmark = pytest.mark.long  # the stock site imports PyTorch for each message


def test_a_stock_supernode_takes_part(tmp_path, tables, run):
    data = {name: tables / f"{name}.csv" for name in NAMES}
    with machines(tmp_path / "hosts", data, {"north": ["--stock"]}) as federation:
        federation.wait_for_the_server()
        path = federation.experiment("mixed", scaffold("absent") | {"rounds": 2, "quorum": 3})
        submitted = federation.call("server", *federation.operator("submit", path, "--out", "run"))
        assert submitted.returncode == 0, submitted.stdout + submitted.stderr
        assert "Started SuperNode" in federation.log("north")
        assert "ERROR" not in federation.log("server")
    real = fedlab.load(federation.folder / "server/run")
    assert_same_models(real, run(scaffold(tables), "rounds=2"), 1e-6)
