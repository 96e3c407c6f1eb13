"""The ground of workloads on whole tables, by way of a small one that adds up its columns."""

import numpy as np
import pandas as pd
import pytest
from sites import NAMES

import fedlab
from fedlab.clients.tabular.half import TabularClients, summed
from fedlab.core import InputError, RunError
from fedlab.plugins import registry
from fedlab.protocol.findings import ResultFigure, ResultTable, write_findings
from fedlab.protocol.tables import Bold
from fedlab.secure_aggregation.digits import from_digits, to_digits
from fedlab.server.tabular.half import TabularServer
from fedlab.workloads.tabular.experiment import TabularExperiment

MASKED = {"secure_aggregation.name": "bonawitz"}


class AddingClients(TabularClients):
    @summed
    def add(self, client):
        values = self.table(client.id).values
        client.state = (client.state or 0) + 1
        return {"sums": np.nansum(values, 0) * client.payload, "asked": client.state}


class AddingServer(TabularServer):
    def start(self):
        return {}

    def round(self, state, federation):
        shapes = {"sums": [len(self.columns)], "asked": []}
        self.sum(federation, "add", shapes, 1.0)
        return self.sum(federation, "add", shapes, 1e-9), {}

    def finish(self, state, federation, folder):
        sums = dict(
            zip((column.name for column in self.columns), state["sums"].tolist(), strict=True)
        )
        cells = [["column", "sum"], *([Bold(name), f"{own:.3g}"] for name, own in sums.items())]
        write_findings(
            folder,
            [
                ResultTable("sums", "Sums <all>", [sums], cells, ["A remark."], main=True),
                ResultFigure("bars", "Bars", lambda figure: figure.subplots().bar(0, 1), (1, 1)),
            ],
        )
        return sums | {"asked": float(state["asked"])}


class Adding(TabularExperiment):
    server_half, client_half = AddingServer, AddingClients


@pytest.fixture
def frame(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"big": rng.normal(0, 1e15, 60), "small": rng.normal(0, 1e-3, 60)})
    rows["site"], rows["last"] = [*"abc"] * 20, np.where(np.arange(60) % 3, 2.0, np.nan)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    return rows


def adding(path, **more):
    return {"workload": Adding, "rounds": 1, "data": {"path": str(path)}, **more}


@pytest.mark.parametrize("masks", [{}, MASKED])
def test_sums_take_every_row_in_full_precision(frame, tmp_path, masks):
    experiment = adding(tmp_path / "rows.csv", clients={"column": "site"})
    found = fedlab.run(experiment, masks, out=tmp_path / "run", quiet=True).metrics
    assert found.pop("asked") == 6
    assert found == pytest.approx(dict(frame.drop(columns="site").sum() * 1e-9), rel=1e-11, abs=0)


def test_a_label_deals_the_rows_and_stays_a_number(frame, tmp_path):
    frame.assign(last=np.arange(60) % 3 * 5).to_csv(tmp_path / "rows.csv", index=False)
    experiment = adding(tmp_path / "rows.csv", clients={"partition": "dirichlet", "count": 3})
    found = fedlab.run(experiment, "data.label=last", out=tmp_path / "run", quiet=True)
    assert found.metrics["last"] == pytest.approx(300e-9)


def test_findings_reach_the_files_the_report_and_the_terminal(frame, tmp_path, capsys):
    found = fedlab.run(adding(tmp_path / "rows.csv"), out=tmp_path / "run")
    page = (found.folder / "report.html").read_text()
    assert "Sums &lt;all&gt;" in page and "<b>big</b>" in page and "data:image/png" in page
    assert pd.read_csv(found.folder / "sums.csv")["last"][0] == pytest.approx(80e-9)
    assert all((found.folder / name).exists() for name in ("sums.md", "sums.tex", "bars.pdf"))
    assert "Sums <all>\ncolumn" in capsys.readouterr().out


@pytest.mark.parametrize("masks", [{}, MASKED])
def test_a_sum_never_lacks_a_site(sites, masks, monkeypatch):
    monkeypatch.setitem(registry._in_memory, "tests:Adding", Adding)  # a site runs no test file
    experiment = adding(sites.data, clients={"count": len(NAMES)}) | {"workload": "tests:Adding"}
    sites.faults["north", 1] = lambda sites, name, _: sites.offline.add(name) or []
    with pytest.raises(RunError):
        sites.run(experiment, masks, "deadline_seconds=0.5")
    sites.offline.clear()
    pooled = pd.concat(map(pd.read_csv, sites.data.iterdir()))
    assert sites.resume("deadline_seconds=60").metrics["u"] == pytest.approx(
        pooled["u"].sum() * 1e-9
    )


@pytest.mark.parametrize("clients", [{"partition": "shared"}, {"per_round": 2}])
def test_every_row_must_count_once(frame, tmp_path, clients):
    with pytest.raises(InputError, match="clients"):
        fedlab.run(adding(tmp_path / "rows.csv", clients=clients), out=tmp_path / "run")


def test_digits_hold_a_number_whole_or_refuse_it():
    values = np.random.default_rng(0).normal(size=200) * np.logspace(-6, 22, 200)
    np.testing.assert_allclose(from_digits(to_digits(values)), values, rtol=0, atol=2.0**-80)
    for bad in (2.0**80, np.nan):
        with pytest.raises(OverflowError):
            to_digits(np.array([bad]))
