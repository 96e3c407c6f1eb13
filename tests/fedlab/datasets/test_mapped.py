import numpy as np
import pytest

import fedlab


def settings(folder):
    return {"data": {"name": "mapped", "path": str(folder)}, "model": {"name": "linear"}}


@pytest.mark.parametrize("kind", ["classes", "labels", "values"])
def test_it_learns_each_kind_of_target_on_the_batched_path(run, tmp_path, kind):
    x = np.random.default_rng(0).normal(size=(500, 3))
    np.save(tmp_path / "inputs.npy", x)
    np.save(
        tmp_path / "targets.npy", {"classes": x.argmax(1), "labels": x > 0, "values": x[:, 0]}[kind]
    )
    results = run(settings(tmp_path), "rounds=60", "train.lr=0.3")
    assert results.summary["notes"] == []
    if kind == "values":
        assert results.state_dict()["weight"][0].tolist() == pytest.approx([1, 0, 0], abs=1e-3)
    else:
        assert results.metrics["test_accuracy"] > 0.93


def test_a_population_of_a_hundred_gigabytes(run, tmp_path):
    # The file is sparse, so it takes no disk. Reading it whole would not fit in memory.
    np.lib.format.open_memmap(tmp_path / "inputs.npy", "w+", np.float32, (250_000, 100_000))
    np.save(tmp_path / "targets.npy", np.arange(250_000) % 2)
    changes = "clients.count=50000", "clients.per_round=4", "data.test_fraction=0.0001", "rounds=2"
    assert run(settings(tmp_path), *changes).summary["client_updates"] == 8
    (tmp_path / "inputs.npy").unlink()


def test_files_that_do_not_fit_are_named(run, tmp_path):
    np.save(tmp_path / "inputs.npy", np.zeros((5, 2)))
    with pytest.raises(fedlab.InputError, match=r"targets\.npy"):
        run(settings(tmp_path))
    np.save(tmp_path / "targets.npy", np.zeros(4))
    with pytest.raises(fedlab.InputError, match="one row for every example"):
        run(settings(tmp_path))
