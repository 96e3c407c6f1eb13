"""A simulation under kills at random moments, and on a disk that fills up."""

import errno
import multiprocessing
import random
import shutil
import sys
import time

import pytest
from kit import FEDLAB, SMALL, model_bytes
from processes import call

import fedlab
from fedlab.clients.store import DiskStore
from fedlab.protocol import checkpoint

SCAFFOLD = SMALL | {"strategy": {"name": "scaffold"}, "checkpoint_seconds": 0, "rounds": 6}


def outputs(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


@pytest.mark.long
def test_fifty_kills_at_random_moments_each_resume_to_the_same_bytes(run, tmp_path):
    # Most of such a run's time goes to writing: checkpoints, metrics, and state that spills.
    experiment = SCAFFOLD | {"rounds": 30}
    run(experiment)  # imports are over before anything is timed or forked
    started = time.perf_counter()
    expected = outputs(run(experiment, workers=2).folder)
    span, rng, stages = time.perf_counter() - started, random.Random(0), []
    for attempt in range(500):
        out = tmp_path / f"killed{attempt}"
        settings = experiment | {"state_memory_mb": attempt % 2}
        options = {"workers": 2, "out": out, "quiet": True}
        fork = multiprocessing.get_context("fork")
        (process := fork.Process(target=fedlab.run, args=[settings], kwargs=options)).start()
        process.join(rng.uniform(0, span))
        process.kill()
        process.join()
        if not (out / "config.toml").exists():  # nothing to resume, and nothing in the way
            fedlab.run(settings, **options)
        elif process.exitcode:
            stages.append(len(fedlab.load(out).history))
            fedlab.resume(out, workers=2, quiet=True)
        assert outputs(out) == expected, f"attempt {attempt}"
        if len(stages) == 50:
            break
    assert len(stages) == 50 and len(set(stages)) > 10


@pytest.mark.parametrize("where", ["checkpoint", "store", "spill"])
def test_a_full_disk_stops_the_run_and_says_where_it_resumes(run, tmp_path, monkeypatch, where):
    settings = SCAFFOLD | {"state_memory_mb": int(where != "spill")}
    whole, out = run(settings, workers=2), tmp_path / "full"
    write, database = checkpoint.write_atomically, DiskStore._database

    def is_full():
        return (out / "checkpoint/round-000000003.ckpt").exists()

    def writing(path, content):
        if is_full():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    def opening(store):
        connection = database(store)
        if (
            is_full() and sys._getframe(1).f_code.co_name != "get"
        ):  # SQLite's own error, from a file that may not grow
            connection.execute("PRAGMA max_page_count = 1")
            connection.execute("INSERT INTO states VALUES (-2, 0, 0, zeroblob(1000000))")
        return connection

    with monkeypatch.context() as patch:
        if where == "checkpoint":
            patch.setattr(checkpoint, "write_atomically", writing)
        else:
            patch.setattr(DiskStore, "_database", opening)
        with pytest.raises(fedlab.RunError, match=r"disk is full.* checkpoint, after round 3"):
            run(settings, workers=2, out=out)
    resumed = fedlab.resume(out, quiet=True)
    assert (model_bytes(resumed), resumed.history) == (model_bytes(whole), whole.history)


@pytest.mark.long
def test_a_file_system_that_really_fills_up(run, tmp_path):
    if not shutil.which("unshare") or call("unshare", "--mount", "true").returncode:
        pytest.skip("needs the right to mount")
    settings = "strategy.name=scaffold", "clients.per_round=2", "checkpoint_seconds=0", "rounds=20"
    script = 'mount -t tmpfs -o size=1m none disk && "$@"; echo "status $?"; cp -r disk/run copy'
    (tmp_path / "disk").mkdir()
    command = *FEDLAB, "run", "supervised", *settings, "--out", "disk/run"
    full = call("unshare", "--mount", "sh", "-c", script, "sh", *command, cwd=tmp_path)
    assert "status 1" in full.stdout and full.stderr.startswith("error: the disk is full")
    assert checkpoint.files(tmp_path / "copy/checkpoint")
    resumed = fedlab.resume(tmp_path / "copy", quiet=True)
    assert outputs(resumed.folder) == outputs(run("supervised", *settings).folder)
