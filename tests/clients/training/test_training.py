import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import SMALL, AwkwardModel, assert_same_models, federation, model_bytes
from torch import nn

from fedlab.clients.training import batched
from fedlab.clients.training.schedule import plan
from fedlab.core import Model, Strategy
from fedlab.core.train import Train
from fedlab.data.rows import Pool, Rows
from fedlab.models.dense import Perceptron
from fedlab.plugins import registry


def pool_of(sizes):
    rows = sum(sizes)
    return Pool.consecutive(Rows(torch.zeros(rows, 1), torch.zeros(rows)), np.array(sizes))


def batches(schedule, place):
    rows, counts = schedule.rows[:, place], schedule.counts[:, place]
    return [row[:count].tolist() for row, count in zip(rows, counts, strict=True) if count]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(0, 12), st.integers(1, 3))
def test_each_epoch_visits_each_row_once(sizes, batch_size, epochs):
    pool, train = pool_of(sizes), Train(batch_size=batch_size, epochs=epochs)
    schedule = plan(pool, range(len(sizes)), train, 0, 1)
    for client, (start, size) in enumerate(zip(pool.starts, sizes, strict=True)):
        visited = np.concatenate(batches(schedule, client)).reshape(epochs, size)
        assert (np.sort(visited) == np.arange(start, start + size)).all()


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.sampled_from([None, 4]))
def test_a_clients_batches_do_not_depend_on_its_chunk(sizes, steps):
    pool, train = pool_of(sizes), Train(batch_size=7, steps=steps)
    together = plan(pool, range(len(sizes)), train, 0, 1)
    assert batches(together, 1) == batches(plan(pool.of([1]), [1], train, 0, 1), 0)


def test_batches_change_with_round_client_and_seed():
    keys = [(0, 0, 1), (0, 0, 2), (1, 0, 1), (0, 1, 1)]
    orders = {str(batches(plan(pool_of([20]), [c], Train(), s, r), 0)) for c, s, r in keys}
    assert len(orders) == 4


@pytest.mark.parametrize("name", ["classification", "multilabel", "regression"])
def test_closed_form_slopes_match_autograd(name):
    task, outputs = registry.find("task", name)(), torch.randn(7, 4, requires_grad=True)
    targets = torch.arange(7) % 4 if name == "classification" else torch.eye(7, 4)
    (expected,) = torch.autograd.grad(task.loss(outputs, targets).sum(), outputs)
    losses, slope = task.loss_and_slope(outputs.detach(), targets)
    torch.testing.assert_close(slope, expected)
    torch.testing.assert_close(losses, task.loss(outputs, targets).detach())


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn"])
def test_every_built_in_model_is_batched_and_equals_the_plain_trainer(run, model):
    settings = "supervised", "rounds=1", f"model.name={model}"
    results = run(*settings)
    assert all("no better than a constant" in note for note in results.summary["notes"])
    assert_same_models(results, run(*settings, "train.trainer=plain"))


def test_the_chunk_size_changes_only_rounding(run, monkeypatch):
    whole = run(SMALL, "strategy.name=scaffold")
    monkeypatch.setattr(batched, "CHUNK_BYTES", 1000)
    assert_same_models(whole, run(SMALL, "strategy.name=scaffold"))


def test_a_strategy_may_assign_in_place_of_mutating(run):
    class Summing(Strategy):
        def begin(self, local):
            local.scratch["sum"] = local.y.zeros_like()

        def gradient(self, g, local):
            local.scratch["sum"] = local.scratch["sum"] + g
            return g

        def upload(self, local):
            return {"delta": -local.train.lr * local.scratch["sum"]}

    assert_same_models(run(SMALL, {"strategy.name": Summing}), run(SMALL))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.sum() > 0 else 1)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) * self.training)


class Counting(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("module", [Branching, Centring, Noisy, Counting])
def test_a_model_that_cannot_be_batched_falls_back_and_says_so_once(run, module):
    class Custom(Model):
        def build(self, shape, outputs):
            return module(shape[0], outputs)

    results = run(SMALL, {"model.name": Custom}, workers=2)
    (note,) = results.summary["notes"]
    assert "one at a time" in note
    plain = run(SMALL, {"model.name": Custom}, "train.trainer=plain", workers=2)
    assert model_bytes(results) == model_bytes(plain)


def test_a_changed_forward_does_not_inherit_the_fast_gradient(run):
    class Doubled(Perceptron):
        takes_sparse = False

        def forward(self, x):
            return 2 * super().forward(x)

    class Custom(Model):
        def build(self, shape, outputs):
            return Doubled([shape[0], 4, outputs])

    change = {"model.name": Custom}
    assert_same_models(run(SMALL, change), run(SMALL, change, "train.trainer=plain"))


class Normalizing(Model):
    variance: float = 1.0

    def build(self, shape, outputs):
        norm = nn.BatchNorm1d(1, momentum=1.0)
        norm.running_var.fill_(self.variance)
        return nn.Sequential(norm, nn.Linear(1, 1))


def test_buffers_are_averaged_by_size_and_counters_stay_integers(run):
    # The client with one row keeps its running mean of 0: one row has no batch statistics.
    results = run(federation([[9, 0]], [[3, 0], [4, 0], [5, 0]], model=Normalizing), "rounds=1")
    trained = results.state_dict()
    assert trained["0.running_mean"].item() == pytest.approx((1 * 0 + 3 * 4) / 4)
    assert (trained["0.num_batches_tracked"].dtype, trained["0.num_batches_tracked"].shape) == (
        torch.int64,
        (),
    )
    Normalizing().build((1,), 1).load_state_dict(trained, strict=True)


def test_buffers_bypass_the_server_optimizer(run):
    rows = [[-0.1, 0], [0, 0], [0.1, 0]]
    experiment = federation(rows, rows, model=Normalizing)
    results = run(experiment, "rounds=1", "model.variance=0.05", "strategy.name=fedadam")
    assert results.state_dict()["0.running_var"].item() == pytest.approx(
        np.var([-0.1, 0, 0.1], ddof=1)
    )


@pytest.mark.parametrize("model", ["mlp", AwkwardModel])
def test_clients_smaller_than_a_batch_all_train(run, model):
    rng = np.random.default_rng(0)
    experiment = federation(*(rng.normal(size=(size, 3)) for size in (1, 3, 11, 21)), model=model)
    results = run(experiment, "rounds=2", "train.batch_size=10", "train.lr=0.01")
    assert results.summary["client_updates"] == 8


def test_a_run_leaves_the_global_generator_alone_and_ignores_it(run):
    torch.manual_seed(1)
    first = run(SMALL, {"model.name": AwkwardModel})
    after = torch.rand(1)
    torch.manual_seed(1)
    assert torch.rand(1) == after
    assert model_bytes(run(SMALL, {"model.name": AwkwardModel})) == model_bytes(first)
