import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import SMALL, model_bytes

from fedlab.clients.store import BufferedStore, DiskStore
from fedlab.protocol.engine import LostState


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), max_size=25),
    st.sampled_from([0, 30, 10**6]),
)
def test_accepted_state_and_two_checkpoints_survive_any_history(events, budget):
    with tempfile.TemporaryDirectory() as folder:
        disk = DiskStore(Path(folder))
        store, accepted, checkpoints = BufferedStore(disk, budget), {}, []
        for version, (client, accept, checkpoint) in enumerate(events, 1):
            if client in accepted:
                assert store.get(client, accepted[client]) == [client, accepted[client]]
            keep = {held[client] for held in (accepted, *checkpoints) if client in held}
            store.put(client, version, [client, version], keep)
            if accept:
                accepted[client] = version
            if checkpoint:
                store.persist(accepted)
                checkpoints = [dict(accepted), *checkpoints][:2]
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


def test_spilling_changes_no_result_and_old_versions_are_deleted(run):
    settings = SMALL, "strategy.name=scaffold", "rounds=30", "checkpoint_seconds=0"
    spilled = run(*settings, "state_memory_mb=0")
    assert model_bytes(spilled) == model_bytes(run(*settings))
    database = sqlite3.connect(spilled.folder / "checkpoint/clients.sqlite")
    assert max(n for (n,) in database.execute("SELECT count(*) FROM states GROUP BY client")) <= 3
