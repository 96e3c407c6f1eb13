import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import SMALL, model_bytes

import fedlab
from fedlab.clients.store import BufferedStore, DiskStore
from fedlab.protocol import checkpoint
from fedlab.protocol.engine import LostState


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), max_size=25),
    st.sampled_from([0, 30, 10**6]),
)
def test_accepted_state_and_two_checkpoints_survive_any_history(events, budget):
    with tempfile.TemporaryDirectory() as folder:
        disk = DiskStore(Path(folder))
        store, accepted, checkpoints = BufferedStore(disk, budget), {}, []
        for version, (client, accept, is_saved) in enumerate(events, 1):
            if client in accepted:
                assert store.get(client, accepted[client]) == [client, accepted[client]]
            keep = {held[client] for held in (accepted, *checkpoints) if client in held}
            store.put(client, version, [client, version], keep)
            if accept:
                accepted[client] = version
            if is_saved:
                store.persist(accepted)
                checkpoints = [dict(accepted), *checkpoints][:2]
                disk.keep_only(checkpoints)
        after_a_kill = DiskStore(Path(folder))
        for client, version in (pair for held in checkpoints for pair in held.items()):
            assert after_a_kill.get(client, version) == [client, version]
        disk.close()
        after_a_kill.close()


def test_a_version_that_was_never_stored_is_an_error(tmp_path):
    store = DiskStore(tmp_path)
    store.put(1, 5, "five", keep=())
    with pytest.raises(LostState, match="client 1"):
        store.get(1, 4)


def test_spilling_changes_no_result_and_only_what_two_checkpoints_name_stays(run):
    settings = SMALL, "strategy.name=scaffold", "rounds=30", "checkpoint_seconds=0"
    spilled = run(*settings, "state_memory_mb=0")
    assert model_bytes(spilled) == model_bytes(run(*settings))
    folder = spilled.folder / "checkpoint"
    named = {pair for _, found in checkpoint.load_all(folder) for pair in found.versions.items()}
    with closing(sqlite3.connect(folder / "clients.sqlite")) as database:
        assert {*database.execute("SELECT client, version FROM states WHERE client >= 0")} == named


def test_a_finished_run_gives_the_room_back_and_still_replays_from_its_older_checkpoint(run):
    wide = "model.hidden=[4000]", "clients.per_round=6", "train.lr=0.001"
    first = run(SMALL, *wide, "strategy.name=scaffold", "rounds=4", "checkpoint_seconds=0")
    folder, model = first.folder / "checkpoint", model_bytes(first)
    assert 2 < (folder / "clients.sqlite").stat().st_size / (6 * len(model)) < 2.3
    checkpoint.files(folder)[0].write_bytes(b"damaged")
    resumed = fedlab.resume(first.folder, quiet=True)
    assert model_bytes(resumed) == model
    assert not any("Starting again" in note for note in resumed.summary["notes"])
