"""The private join of a split network's parties, and its predictions."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from kit import ROOT
from sites import NAMES

import fedlab
from fedlab import InputError, RunError
from fedlab.base.codec import pack
from fedlab.base.intersection import blind, match
from fedlab.protocol import wire
from fedlab.server.sites import SiteNetwork

QUICK = "vertical", "rounds=2", "split.measure=false", "model.bottom=[6]", "model.top=[5]"
LEARNS = "rounds=12", "train.lr=0.1", "evaluate_every=12", "model.top=[]"


def patients(rows=150):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 2)).round(3), columns=["age", "dose"])
    table["ward"] = rng.choice(["a", "b", "c"], rows)
    table["outcome"] = np.where(table.age + table.dose > 0, "well", "ill")
    return table.assign(id=[f"p{number}" for number in range(rows)])


def write_parties(folder, table):
    """Each party lacks ten rows of its own."""
    folder.mkdir(exist_ok=True)
    for place, own in enumerate((["age"], ["outcome"], ["dose", "ward"])):
        rows = table[["id", *own]].drop(range(10 * place, 10 * place + 10))
        rows.sample(frac=1, random_state=place).to_csv(folder / f"{NAMES[place]}.csv", index=False)
    return {"data.path": str(folder), "data.label": "outcome", "split.parties": 3}


def everything_at_the_server(sites):
    replies = [reply for own in sites.replies.values() for reply in own if not reply.has_error()]
    files = [path.read_bytes() for path in sites.out.rglob("*") if path.is_file()]
    return b"".join([*(pack(wire.read(reply)) for reply in replies), *files])


def has_hashes(content, ids=None):
    return any(
        hashlib.blake2b(i.encode(), digest_size=8).digest() in content for i in ids or patients().id
    )


def tags_of(sites, name):
    """Its third reply follows its description and its sealed lists."""
    (answer,) = wire.read(sites.replies[name][2])["body"]
    return b"".join(answer["each"][NAMES.index(name)]["values"].values())


def test_real_parties_join_the_right_rows_and_send_nothing_that_a_guess_matches(sites):
    settings = write_parties(sites.data, patients())
    first = sites.run(*QUICK, *LEARNS, settings)
    assert first.metrics["joined_rows"] == 120 and first.metrics["test_accuracy"] > 0.9
    assert not has_hashes(everything_at_the_server(sites))
    before = tags_of(sites, "north")
    sites.replies.clear()
    sites.run(*QUICK, settings)
    assert len(before) == 2 * 140 * 32 and not len(match(before, tags_of(sites, "north"))[0])


def test_a_resumed_run_finds_the_same_rows_or_refuses(sites):
    sites.run(*QUICK, write_parties(sites.data, patients()))
    for name in NAMES:
        sites.restart(name)
    assert sites.resume("rounds=3").metrics["joined_rows"] == 120
    path = sites.data / "west.csv"
    path.write_text(path.read_text().replace("p77,", "q77,"))
    with pytest.raises(InputError, match="not what this run started with"):
        sites.resume("rounds=4")


def test_a_party_blinds_no_list_that_the_server_made(sites):
    def with_guesses(sites, name, request):
        tree = wire.read(request)
        tree["body"]["calls"][0]["each"][0][1][1] = bytes(12) + blind([b"p1"], bytes(range(32)))[0]
        forged = wire.request(tree, wire.EXCHANGE, request.metadata.dst_node_id, 1)
        forged.metadata.__dict__["_message_id"] = request.metadata.message_id
        return [sites.answer(name, forged)]

    sites.faults["east", 2] = with_guesses
    with pytest.raises(RunError, match="cannot verify client 1"):
        sites.run(*QUICK, write_parties(sites.data, patients()))


def test_the_server_cannot_ask_a_new_run_for_the_join_of_release_1(sites, monkeypatch):
    describe = SiteNetwork.describe
    monkeypatch.setattr(
        SiteNetwork, "describe", lambda own: own.resume_release_1() or describe(own)
    )
    assert sites.run(*QUICK, write_parties(sites.data, patients())).metrics["joined_rows"] == 120
    assert not has_hashes(everything_at_the_server(sites))


def test_a_run_of_release_1_predicts_and_resumes_as_it_did(tmp_path):
    release = shutil.copytree(ROOT / "tests/runs/vertical", tmp_path / "vertical")
    with pytest.warns(UserWarning, match="Left out 5 rows"):
        assert len(fedlab.predict(release / "run", release / "data")) == 40
    moved = {"data.path": str(release / "data")}
    resumed = fedlab.resume(release / "run", "rounds=4", moved, quiet=True)
    assert has_hashes(
        max((release / "run/checkpoint").glob("*.ckpt")).read_bytes(), map(str, range(9))
    )
    expected = json.loads((release / "expected.json").read_text())
    assert resumed.history == [pytest.approx(line, rel=1e-4) for line in expected]


def test_predictions_give_the_runs_own_loss(run, tmp_path):
    table = patients()
    table[:100].to_csv(tmp_path / "train.csv", index=False)
    table[100:].to_csv(tmp_path / "test.csv", index=False)
    files = {"data.path": tmp_path / "train.csv", "data.test_path": tmp_path / "test.csv"}
    results = run(*QUICK, files, "data.label=outcome", "split.parties=2")
    for rows in (tmp_path / "test.csv", table[100:].iloc[:, ::-1]):
        found = fedlab.predict(results.folder, rows, keep=["outcome"])
        right = np.where(found.outcome == "ill", found["p(ill)"], found["p(well)"])
        assert -np.log(right).mean() == pytest.approx(results.metrics["test_loss"], rel=1e-4)


def test_new_rows_may_come_as_a_file_for_each_party(run, tmp_path):
    table, folder = patients().assign(outcome=lambda own: own.age * 3 + 50), tmp_path / "parties"
    trained = run(*QUICK, write_parties(folder, table)).folder
    (folder / "north.csv").unlink()  # it has only the labels
    with pytest.warns(UserWarning, match="Left out 10 rows"):
        joined = fedlab.predict(trained, folder, keep="ward").set_index("id")
    whole = fedlab.predict(trained, table, keep=["id", "ward"]).set_index("id")
    assert len(joined) == 130 and abs(joined.outcome.mean() - 50) < 2
    pd.testing.assert_frame_equal(joined, whole.loc[joined.index], rtol=1e-5)
    with pytest.raises(InputError, match="no column 'dose'"):
        fedlab.predict(trained, folder / "east.csv")
    (trained / "parties.json").write_text("[]")
    with pytest.raises(InputError, match="cannot use the parts"):
        fedlab.predict(trained, table)


def test_a_real_run_predicts_once_its_parties_hand_over_their_parts(sites):
    table = patients()
    trained = sites.run(*QUICK, *LEARNS, write_parties(sites.data, table)).folder
    with pytest.raises(InputError, match="each party of this run keeps its part"):
        fedlab.predict(trained, table)
    for name, kit in sites.kits.items():
        shutil.copytree(next(kit.state.rglob("part.safetensors")).parent, trained / "parts" / name)
    assert (fedlab.predict(trained, table).prediction == table.outcome).mean() > 0.9
