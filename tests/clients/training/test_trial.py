"""Models, tasks and strategies as users write them."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from kit import ROOT, SMALL
from sites import scaffold
from torch import nn
from torch.utils.data import TensorDataset

from fedlab import InputError
from fedlab.core import Strategy, Task
from fedlab.core.calling import Caller

IDS = torch.randint(10, (120, 2), generator=torch.Generator().manual_seed(0))
LOW = (IDS[:, 0] < 5).long()
TOKENS = {
    "rounds": 2,
    "clients": {"count": 2},
    "data": {"dataset": TensorDataset(IDS, LOW)},
    "train": {"batch_size": 16, "lr": 0.5},
}


def notes(results):
    return " ".join(results.summary["notes"])


def assert_same(one, other, atol=1e-5):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=atol)


def reader(sparse=False):
    return nn.Sequential(nn.Embedding(10, 4, sparse=sparse), nn.Flatten(), nn.Linear(8, 2))


@pytest.mark.parametrize("kind", ["csv", "npz", "dataset"])
def test_an_embedding_gets_the_ids_as_they_are(run, tmp_path, kind):
    pd.DataFrame({"a": IDS[:, 0], "b": IDS[:, 1], "y": LOW}).to_csv(tmp_path / "i.csv", index=False)
    np.savez(tmp_path / "i.npz", x=IDS.numpy(), y=LOW.numpy())
    data = {} if kind == "dataset" else {"data": {"path": str(tmp_path / f"i.{kind}")}}
    results = run(TOKENS | data, "rounds=30", {"model": reader})
    plain = reader()
    plain.load_state_dict(results.state_dict())
    assert torch.equal(plain(IDS).argmax(1), LOW)
    assert "one at a time" not in notes(results)


@pytest.mark.parametrize(
    "change",
    [
        "strategy.name=fedprox",
        "strategy.name=scaffold",
        "train.optimizer=adam",
        "train.clip_norm=0.1",
        "train.weight_decay=0.1",
        "compression.name=quantize",
    ],
)
def test_sparse_gradients_train_as_dense_ones(run, change):
    sparse, dense = (
        run(TOKENS, change, "train.trainer=plain", {"model": {"name": reader, "sparse": sparse}})
        for sparse in (True, False)
    )
    assert_same(sparse, dense, atol=1e-4)


def test_sparseadam_needs_a_model_that_is_all_sparse(run):
    settings = "train.optimizer=sparseadam", "strategy.name=fedprox"
    with pytest.raises(InputError, match=r"that of '2\.weight' is dense"):
        run(TOKENS, *settings, {"model": {"name": reader, "sparse": True}})
    history = run(TOKENS, *settings, {"model": nn.EmbeddingBag(10, 2, sparse=True)}).history
    assert history[1]["train_loss"] < history[0]["train_loss"]


class Wrapped(nn.Linear):
    def __init__(self, form="tensor"):
        super().__init__(6, 3)
        self.form = form

    def forward(self, x):
        logits = super().forward(x)
        return {
            "tensor": logits,
            "tuple": (logits, x),
            "dict": {"features": x, "logits": logits},
            "object": SimpleNamespace(logits=logits),
            "unnamed": {"features": x, "scores": logits},
        }[self.form]


@pytest.mark.parametrize("form", ["tuple", "dict", "object"])
def test_a_built_in_task_finds_the_logits(run, form):
    assert_same(*(run(SMALL, {"model": {"name": Wrapped, "form": f}}) for f in (form, "tensor")))


def test_outputs_without_logits_are_refused_but_an_own_task_gets_them_whole(run):
    class Scores(Task):
        def loss(self, outputs: torch.Tensor, targets):
            return nn.functional.cross_entropy(outputs["scores"], targets, reduction="none")

    model = {"model": {"name": Wrapped, "form": "unnamed"}}
    with pytest.raises(InputError, match="has it as 'logits'"):
        run(SMALL, model)
    assert_same(run(SMALL, model, {"task": Scores}), run(SMALL, {"model": Wrapped}))


def test_parts_are_arguments_only_if_forward_takes_them():
    class Two(nn.Module):
        def forward(self, a, b=0):
            return a - b

    cpu, a, b = torch.device("cpu"), torch.tensor(5), torch.tensor(2)
    assert Caller(Two(), True)({"b": b, "a": a}, cpu) == Caller(Two(), True)((a, b), cpu) == 3
    assert Caller(nn.Identity(), True)({"a": a, "b": b}, cpu) == {"a": a, "b": b}


@pytest.mark.parametrize(("last", "warns"), [(nn.Softmax(1), True), (nn.LogSoftmax(1), False)])
def test_probabilities_get_a_note(run, last, warns):
    results = run(SMALL, "rounds=1", {"model": nn.Sequential(nn.Linear(6, 3), last)})
    assert ("Remove its last Softmax" in notes(results)) == warns


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_model_trains_close_to_float32_and_is_saved_in_it(run, dtype):
    half = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3)).to(dtype)
    found, full = (run(SMALL, {"model": model}) for model in (half, deepcopy(half).float()))
    assert_same(found, full, atol=0.02)
    assert not torch.equal(found.state_dict()["0.weight"], full.state_dict()["0.weight"])


class Normalized(Strategy):
    def upload(self, local):
        return {"delta": local.delta().map(lambda d: d / d.norm())}


class Bounded(Strategy):
    """The trial's rows do not reach this bound by themselves."""

    def gradient(self, g, local):
        return g.map(lambda t: t * (100 / t.norm()).clamp(max=1))


class Unstacked(Strategy):
    def upload(self, local):
        return {"delta": local.delta() / local.steps.item()}


class Centred(Task):
    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs - outputs.mean(0), targets, reduction="none")


@pytest.mark.parametrize(
    "part", [*({"strategy": one} for one in (Normalized, Bounded, Unstacked)), {"task": Centred}]
)
def test_what_mixes_clients_trains_them_one_at_a_time(run, part):
    results = run(SMALL, part)
    assert "one at a time" in notes(results)
    assert_same(results, run(SMALL, part, "train.trainer=plain"), atol=1e-4)


def test_a_strategy_with_a_norm_for_each_client_stays_stacked(run):
    class EachNormalized(Strategy):
        def upload(self, local):
            return {"delta": local.delta() / local.delta().norms()}

    assert "one at a time" not in notes(run(SMALL, {"strategy": EachNormalized}))


class Quoting(nn.Linear):
    def forward(self, x):
        raise ValueError(f"secret {x[0, 0]}")


def quoting(inputs, outputs):
    return Quoting(inputs, outputs)


def test_a_model_that_raises_is_refused_with_its_line(run):
    line = Quoting.forward.__code__.co_firstlineno + 1
    with pytest.raises(InputError, match=rf"secret .* \(test_trial\.py, line {line}\)"):
        run(SMALL, {"model": quoting})


def test_a_site_with_a_min_count_keeps_the_text_of_the_trial(sites, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # where a site looks for the run's code
    for name in ("east", "north", "west"):
        sites.configure(name, **{"min_count": 5})
    with pytest.raises(InputError, match="its own log") as raised:
        sites.run(scaffold(sites.data), {"model": quoting})
    assert "secret" not in str(raised.value)
