"""model.weights, and the scaling of inputs under trained weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from kit import ROOT, SMALL
from safetensors.torch import save_file
from sites import scaffold, write_tables
from torch import nn

import fedlab
from fedlab import InputError

STILL = "rounds=1", "train.lr=1e-12", "strategy.name=fedavg"


@pytest.fixture
def first(run, tmp_path):
    return run(scaffold(write_tables(tmp_path / "first")))


def newcomer(tmp_path, change=lambda frame: frame):
    """Other means, fewer categories, and the columns in another order."""
    frame = pd.read_csv(tmp_path / "first/east.csv")[["outcome", "ward", "v", "u"]]
    change(frame.assign(u=frame.u + 3)).to_csv(tmp_path / "new.csv", index=False)
    return scaffold(tmp_path / "new.csv")


def test_new_data_is_encoded_as_the_earlier_run_did(run, first, tmp_path):
    second = run(newcomer(tmp_path), *STILL, f"model.weights={first.folder}")
    rows = tmp_path / "first/west.csv"
    before, after = (fedlab.predict(results.folder, rows) for results in (first, second))
    pd.testing.assert_frame_equal(before, after, atol=1e-6)
    assert fedlab.resume(second.folder, "rounds=2", quiet=True).status == "finished"


@pytest.mark.parametrize(
    ("change", "setting", "message"),
    [
        (lambda f: f.drop(columns="v"), "seed=0", "lacks the input 'v'"),
        (lambda f: f.assign(w=f.u), "seed=0", "had no input 'w'"),
        (lambda f: f.assign(u=f.ward), "seed=0", "'u' holds text"),
        (lambda f: f.replace("ill", "gone"), "seed=0", "no output for 'gone'"),
        (lambda f: f, "model.hidden=[9]", r"has the shape \(8, 5\), and the model's \(9, 5\)"),
    ],
)
def test_a_mismatch_is_refused_with_its_cause(run, first, tmp_path, change, setting, message):
    with pytest.raises(InputError, match=message):
        run(newcomer(tmp_path, change), setting, f"model.weights={first.folder}")


def test_a_site_joins_as_the_refusals_advise(run, first, tmp_path):
    (tmp_path / "first/south.csv").write_bytes((tmp_path / "first/east.csv").read_bytes())
    for extra in ([], ["clients.count=4"]):
        with pytest.raises(InputError, match=r"model\.weights="):
            fedlab.resume(first.folder, "rounds=5", *extra, quiet=True)
    joined = run(first.folder / "config.toml", "clients.count=4", f"model.weights={first.folder}")
    assert joined.history[0]["train_loss"] < first.history[0]["train_loss"]


def frozen(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 4).requires_grad_(False), nn.Linear(4, outputs))


def test_sites_get_even_frozen_weights_from_the_server(run, sites, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # where a site looks for the run's code
    weights = frozen(5, 2).state_dict()
    save_file(weights, path := tmp_path / "start.safetensors")
    settings = scaffold(sites.data) | {"model": {"name": frozen, "weights": str(path)}}
    real, simulated = sites.run(settings, *STILL), run(settings, *STILL)
    path.unlink()
    torch.testing.assert_close(real.model().module.state_dict(), weights)
    assert real.metrics["test_loss"] == pytest.approx(simulated.metrics["test_loss"], rel=1e-5)
    assert "data.standardize=false" in " ".join(real.summary["notes"])


def test_epsilon_is_said_not_to_cover_the_starting_weights(run, first, tmp_path):
    settings = newcomer(tmp_path), *STILL, f"model.weights={first.folder}"
    for more, told in (([], False), (["privacy.epsilon=8"], True)):
        assert ("ε does not cover what" in " ".join(run(*settings, *more).summary["notes"])) == told


def filled(inputs, outputs, weights="none"):
    layer = nn.Linear(inputs, outputs)
    nn.init.constant_(layer.weight, len(weights))
    return layer


@pytest.mark.parametrize(
    "model", [filled, lambda inputs, outputs, **k: filled(inputs, outputs, **k)]
)
def test_a_model_keeps_its_own_argument_weights(run, tmp_path, model):
    own = {"model": {"name": model, "weights": "DEFAULT"}}
    first = run(SMALL, *STILL, own)
    assert np.allclose(first.state_dict()["weight"], 7)
    second = run(SMALL, *STILL, {"model": {"name": model, "weights_": str(first.folder)}})
    assert np.allclose(second.state_dict()["weight"], 7)


def test_only_weights_that_were_loaded_get_a_note_on_scaling(run):
    trained = nn.Linear(64, 10)

    def loaded():
        layer = nn.Linear(64, 10)
        layer.load_state_dict(trained.state_dict())
        return layer

    def warns(model, *more):
        results = run("supervised", "rounds=1", {"model": model}, *more)
        return "data.standardize=false" in " ".join(results.summary["notes"])

    assert warns(trained) and warns(loaded)
    assert not warns(frozen) and not warns(trained, "data.standardize=false")
