"""Boosted trees on real sites: restarts, absences, and the sites' thresholds."""

import numpy as np
import pytest
from kit import model_bytes
from patients import boosting, patients
from sites import NAMES

from fedlab.core import RunError
from fedlab.protocol import wire


@pytest.fixture
def experiment(sites):
    for seed, name in enumerate(NAMES):
        patients(150 + 100 * seed, seed).to_csv(sites.data / f"{name}.csv", index=False)
    return boosting(sites.data, rounds=3, trees={"depth": 3})


def calls_to(sites, name):
    bodies = (wire.read(request)["body"] or {} for request in sites.requests[name])
    return {body["exchange"]: body["calls"][-1] for body in bodies if "calls" in body}


def within_the_last_tree(sites):
    calls = calls_to(sites, "north")
    return max(exchange for exchange, call in calls.items() if call["step"] == "histograms")


@pytest.mark.parametrize("min_count", [1, 5])
def test_a_site_that_restarts_before_every_exchange_changes_no_bit(
    sites, experiment, run, min_count
):
    for name in NAMES:
        sites.configure(name, min_count=min_count)
    steady = sites.run(experiment)

    def restarted(sites, name, request):
        sites.restart(name)
        return [sites.answer(name, request)]

    sites.faults = {("north", exchange): restarted for exchange in calls_to(sites, "north")}
    assert model_bytes(sites.run(experiment)) == model_bytes(steady) and not sites.faults
    assert (model_bytes(run(experiment)) == model_bytes(steady)) == (min_count == 1)


def test_a_site_that_leaves_within_a_tree_stops_the_run_until_it_is_resumed(sites, experiment):
    steady = sites.run(experiment)
    leaving = "north", within_the_last_tree(sites)
    sites.faults[leaving] = lambda sites, name, _: sites.offline.add(name) or []
    with pytest.raises(RunError, match="Round 3"):
        sites.run(experiment, "deadline_seconds=0.5")
    sites.offline.clear()
    assert model_bytes(sites.resume("deadline_seconds=60")) == model_bytes(steady)


def test_margins_are_not_applied_to_rows_in_another_order(sites, experiment):
    sites.run(experiment)

    def reordered(sites, name, request):
        patients(250, 1)[::-1].to_csv(sites.data / "north.csv", index=False)
        sites.restart(name)
        return [sites.answer(name, request)]

    sites.faults["north", within_the_last_tree(sites)] = reordered
    with pytest.raises(RunError, match="have changed since the run began"):
        sites.run(experiment)


def test_masks_change_no_bit_on_sites(sites, experiment):
    small = experiment, "rounds=2", "trees.depth=2"
    assert model_bytes(sites.run(*small, "secure_aggregation={}")) == model_bytes(sites.run(*small))


def test_under_a_threshold_no_bin_is_small_and_the_model_stays_useful(sites, experiment, run):
    for name in NAMES:
        sites.configure(name, min_count=5)
    found, exact = sites.run(experiment, "rounds=20"), run(experiment, "rounds=20")
    assert found.metrics["test_loss"] < exact.metrics["test_loss"] + 0.02
    bodies = [wire.read(reply)["body"] for own in sites.replies.values() for reply in own]
    totals = [body[-1]["total"] for body in bodies if isinstance(body, list)]
    for key, count in (("counts", np.ravel), ("histograms", lambda sent: sent[..., 0].ravel())):
        counts = np.concatenate([count(own[key].numpy()) for own in totals if key in own])
        assert counts[counts > 0].min() == 5


def test_a_threshold_counts_people(sites, experiment):
    for seed, name in enumerate(NAMES):
        visits = patients(100, seed).rename_axis("who").loc[np.arange(100).repeat(4)]
        visits.to_csv(sites.data / f"{name}.csv")
        sites.configure(name, min_count=5, person='"who"')
    sites.run(experiment)
    bodies = [wire.read(reply)["body"] for reply in sites.replies["east"]]
    totals = [body[-1]["total"] for body in bodies if isinstance(body, list)]
    rows = np.concatenate(
        [own["histograms"][..., 0].ravel() for own in totals if "histograms" in own]
    )
    assert rows[rows > 0].min() == 5 * 4
