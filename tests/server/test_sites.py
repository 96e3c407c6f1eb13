"""Deadlines, quorums, crashes and resuming on real sites, in one process."""

import shutil

import pytest
from kit import assert_same_models, model_bytes
from sites import NAMES, assert_c_is_the_mean, scaffold

import fedlab
from fedlab.deploy import membership
from fedlab.protocol import checkpoint, wire


def late(sites, name, request):
    sites.answer(name, request)
    return []


def restarts(sites, name, request):
    sites.answer(name, request)
    sites.restart(name)
    return []


def dies(sites, name, request):
    sites.offline.add(name)
    return []


def sends_nan(sites, name, request):
    tree = wire.read(sites.answer(name, request))
    next(iter(tree["body"][-1]["total"].values())).fill_(float("nan"))
    return [wire.reply(tree, request)]


def sends_nonsense(sites, name, request):
    return [wire.reply({"body": "no", "notes": []}, request)]


def claims_bad_input(sites, name, request):
    return [wire.refusal(wire.BAD_INPUT, "it has second\x1bthoughts", request)]


def repeats_its_last_reply(sites, name, request):
    return [sites.replies[name][-1]]


def test_sites_match_the_simulation_of_their_files(sites, run):
    simulated = run(scaffold(sites.data))
    real = sites.run(scaffold(sites.folder / "not on the server"))
    assert_same_models(real, simulated, 1e-6)
    assert real.metrics == pytest.approx(simulated.metrics, abs=1e-5)
    assert_c_is_the_mean(real, sites.kits)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (late, "did not answer within 0.5 s"),
        (repeats_its_last_reply, "did not answer within 0.5 s"),
        (restarts, "its node restarted"),
        (sends_nan, "not finite"),
        (sends_nonsense, ""),
        (claims_bad_input, "second thoughts"),
    ],
)
def test_a_site_is_dropped_named_and_tried_again(sites, fault, reason):
    sites.faults["north", 2] = fault
    deadline = ["deadline_seconds=0.5"] * ("0.5" in reason)
    results = sites.run(scaffold(sites.data), "quorum=2", *deadline)
    (note,) = [text for text in results.summary["notes"] if text.startswith("Round")]
    assert note.startswith("Round 2: dropped client 1 (north): ") and reason in note
    assert [line["client_updates"] for line in results.history] == [3, 5, 8, 11]
    assert_c_is_the_mean(results, sites.kits)


@pytest.mark.parametrize("fault", [restarts, dies])
def test_a_site_that_restarts_while_it_prepares_is_asked_again(sites, fault):
    def describes(sites, name, request):
        sites.faults[name, None] = fault
        return [sites.answer(name, request)]

    sites.faults["north", None] = describes
    if fault is dies:
        with pytest.raises(fedlab.RunError, match="north': its node is offline"):
            sites.run(scaffold(sites.data))
    else:
        assert sites.run(scaffold(sites.data), "rounds=1").summary["client_updates"] == 3
        kinds = [request.metadata.message_type for request in sites.requests["north"]]
        assert kinds[:3] == [wire.DESCRIBE, wire.PREPARE, wire.PREPARE]


def test_a_duplicate_counts_once_and_a_stale_request_is_refused(sites):
    orderly = sites.run(scaffold(sites.data))

    def twice(sites, name, request):
        reply = sites.answer(name, request)
        for again in (request, sites.requests[name][-2]):
            assert "already served" in sites.answer(name, again).error.reason
        return [reply, reply]

    sites.faults = {(name, 3): twice for name in NAMES}
    results = sites.run(scaffold(sites.data))
    assert not sites.faults and model_bytes(results) == model_bytes(orderly)
    assert results.history == orderly.history


def test_below_the_quorum_the_run_stops_and_resumes_as_if_nothing_had_happened(sites):
    whole = sites.run(scaffold(sites.data))
    sites.faults["west", 3] = dies
    with pytest.raises(fedlab.RunError, match=r"Round 3 has 2 valid .* 2 \(west\): .* offline"):
        sites.run(scaffold(sites.data), "quorum=3")
    assert fedlab.load(sites.out).summary["rounds"] == 2
    with pytest.raises(fedlab.RunError, match="west did not connect"):
        sites.resume()
    sites.offline.clear()
    for name in NAMES:
        sites.restart(name)
    resumed = sites.resume()
    assert (model_bytes(resumed), resumed.history) == (model_bytes(whole), whole.history)


def test_every_round_has_its_checkpoint_before_the_next_begins(sites):
    def look(sites, name, request):
        seen.append(checkpoint.files(sites.out / "checkpoint")[0].name)
        return [sites.answer(name, request)]

    seen, sites.faults = [], {("east", exchange): look for exchange in (2, 3, 4)}
    sites.run(scaffold(sites.data), "checkpoint_seconds=1000")
    assert seen == [f"round-00000000{round}.ckpt" for round in (1, 2, 3)]


def test_a_run_resumes_without_a_revoked_site_and_renumbers_nobody(sites):
    sites.run(scaffold(sites.data), "rounds=2")
    membership.revoke(sites.server, "east")
    sites.offline.add("east")
    results = sites.resume("rounds=4")
    assert "Round 4: dropped client 0 (east): it is revoked" in results.summary["notes"]
    assert_c_is_the_mean(results, sites.kits)
    assert sites.run(scaffold(sites.data), "clients.count=2").summary["client_updates"] == 2 * 4


def test_a_new_run_needs_every_site_and_leaves_nothing_if_one_is_missing(sites):
    sites.offline.add("north")
    with pytest.raises(fedlab.RunError, match="north did not connect"):
        sites.run(scaffold(sites.data))
    assert not sites.out.exists()


def test_a_damaged_checkpoint_falls_back_one_round(sites):
    whole = sites.run(scaffold(sites.data))
    sites.run(scaffold(sites.data), "rounds=3")
    checkpoint.files(sites.out / "checkpoint")[0].write_bytes(b"damaged")
    resumed = sites.resume("rounds=4")
    assert model_bytes(resumed) == model_bytes(whole)
    assert any("Cannot resume from round-000000003" in n for n in resumed.summary["notes"])


@pytest.mark.parametrize("lost", ["site", "server"])
def test_real_sites_never_start_again_from_round_0(sites, lost):
    before = sites.run(scaffold(sites.data))
    shutil.rmtree(sites.kits["west"].state if lost == "site" else sites.out / "checkpoint")
    sites.restart("west")
    with pytest.raises(fedlab.RunError, match="no checkpoint of this run can be used"):
        sites.resume("rounds=6")
    assert fedlab.load(sites.out).history == before.history


def test_a_real_run_and_a_simulation_do_not_continue_each_other(sites, run):
    sites.run(scaffold(sites.data))
    with pytest.raises(fedlab.InputError, match="fedlab deploy resume"):
        fedlab.resume(sites.out, "rounds=6", quiet=True)
    sites.out = run(scaffold(sites.data)).folder
    with pytest.raises(fedlab.InputError, match="was a simulation"):
        sites.resume()


def test_changed_data_at_a_site_is_noticed_on_resume(sites):
    sites.run(scaffold(sites.data))
    with (sites.data / "east.csv").open("a") as file:
        file.write("9,9,a,ill\n" * 5)
    with pytest.raises(fedlab.InputError, match="not what this run started with"):
        sites.resume("rounds=6")


def test_a_site_that_does_not_fit_is_named(sites):
    path = sites.data / "north.csv"
    path.write_text(path.read_text().replace("u,v,", "u,w,"))
    with pytest.raises(fedlab.InputError, match="north"):
        sites.run(scaffold(sites.data))


def test_a_quorum_holds_in_simulation_too_and_must_fit_a_round(run, tmp_path):
    from kit import SMALL

    with pytest.raises(fedlab.InputError, match="quorum is 5, but a round has only 4"):
        run(SMALL, "quorum=5")
    assert run(SMALL, "quorum=4").status == "finished"


def test_a_message_lives_longer_than_the_deadline(sites):
    sites.run(scaffold(sites.data), "rounds=1", "deadline_seconds=200000")
    assert sites.requests["east"][-1].metadata.ttl > 200_000
