"""The operator knows who counted: in the final scores, and in a run among some of the sites."""

import json

import pytest
from kit import assert_same_models
from sites import ROWS, scaffold

import fedlab
from fedlab.deploy import membership
from fedlab.progress import Lines

HELD_OUT = {name: rows // 5 for name, rows in ROWS.items()}


def dies(sites, name, request):
    sites.offline.add(name)
    return []


def shown(results, capsys):
    """What the terminal and the report say at the end."""
    lines = Lines()
    lines._headline = ()
    lines.on_end(results.folder)
    return capsys.readouterr().out, (results.folder / "report.html").read_text()


def test_a_whole_run_says_so_without_a_warning(sites, run, capsys):
    real, simulated = sites.run(scaffold(sites.data)), run(scaffold(sites.data))
    whole = {"counted": 3, "of": 3, "rows": sum(HELD_OUT.values()), "missing": {}}
    assert real.summary["scored"] == whole | {"unit": "site"}
    assert simulated.summary["scored"] == whole | {"unit": "client"}
    for text in shown(real, capsys):
        assert "Scored at 3 of 3 sites, on 40 held-out rows." in text
        assert "cannot be compared" not in text


@pytest.mark.parametrize("pooled", ["last", "never"])
def test_a_lost_site_stands_beside_every_final_score(sites, capsys, pooled):
    sites.faults["west", 3] = dies
    results = sites.run(scaffold(sites.data), f"evaluation.pooled={pooled}")
    scored = results.summary["scored"]
    assert (scored["counted"], scored["rows"]) == (2, HELD_OUT["east"] + HELD_OUT["north"])
    assert scored["missing"] == {"west": "its node is offline"}
    assert results.caveat("test_accuracy") == " (2 of 3 sites)"
    for text in shown(results, capsys):
        assert "Scored at 2 of 3 sites, on 20 held-out rows." in text
        assert "Left out: site west: its node is offline." in text


def test_the_rows_are_those_of_the_exchange_that_gave_the_scores(sites):
    """Two rounds, then the validation rows with the test rows, and then the test rows again."""
    sites.faults["west", 4] = dies
    settings = "rounds=2", "evaluate_every=3", "data.validation_fraction=0.1"
    results = sites.run(scaffold(sites.data), *settings, "evaluation.pooled=last")
    assert results.summary["scored"]["counted"] == 2
    assert results.summary["scored"]["rows"] == HELD_OUT["east"] + HELD_OUT["north"]


def test_a_site_with_too_few_rows_to_score_is_missing_too(sites):
    sites.configure("east", min_count=HELD_OUT["east"] + 1)
    missing = sites.run(scaffold(sites.data)).summary["scored"]["missing"]
    assert missing == {"east": "it reports on no held-out rows"}


def test_a_site_that_is_revoked_in_a_run_is_called_revoked(sites):
    def is_revoked(sites, name, request):
        membership.revoke(sites.server, name)
        return dies(sites, name, request)

    sites.faults["north", 2] = is_revoked
    summary = sites.run(scaffold(sites.data)).summary
    assert summary["scored"]["missing"] == {"north": "it is revoked"}
    assert "Round 2: dropped client 1 (north): it is revoked" in summary["notes"]
    with pytest.raises(fedlab.InputError, match="'north' is revoked"):
        sites.server.chosen(["east,north"])
    with pytest.raises(fedlab.InputError, match="'north' is already revoked"):
        membership.revoke(sites.server, "north")


@pytest.mark.parametrize("masked", [[], ["secure_aggregation.name=bonawitz"]])
def test_a_run_among_some_sites_equals_the_simulation_of_their_files(sites, run, masked):
    settings = scaffold(sites.data) | {"clients": {"count": 2}, "strategy": {}}
    sites.run(settings, "rounds=2", *masked, among=["west, north"])
    real = sites.resume("rounds=4")
    (sites.data / "east.csv").unlink()
    assert_same_models(real, run(settings), 1e-4)
    assert not sites.requests["east"]
    assert json.loads((real.folder / "sites.json").read_text())["sites"] == ["north", "west"]
    assert "This run is among north, west, without east." in real.summary["notes"]
    assert real.summary["scored"]["of"] == 2


def test_a_misspelt_site_is_refused(sites):
    with pytest.raises(fedlab.InputError, match=r"no site 'nort'\. Did you mean 'north'"):
        sites.server.chosen(["east", "nort"])


@pytest.mark.parametrize(
    "workload",
    [
        {"workload": "trees", "rounds": 1, "data": {"label": "outcome"}},
        {"workload": "glm", "glm": {"formula": "u ~ v"}, "data": {"test_fraction": 0.2}},
    ],
)
def test_workloads_on_whole_tables_say_who_counted(sites, workload):
    sites.configure("east", min_count=HELD_OUT["east"] + 1)
    scored = sites.run(workload, f"data.path={sites.data}").summary["scored"]
    assert (scored["counted"], scored["rows"]) == (2, HELD_OUT["north"] + HELD_OUT["west"])
    assert [*scored["missing"]] == ["east"]
