"""DP-SGD and DiceSGD, against Opacus, closed forms and plain SGD."""

import math

import numpy as np
import pytest
import torch
from kit import SMALL, assert_same_models, client_states, federation, quadratic, variables, weight
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from torch import nn

from fedlab.core import InputError
from fedlab.testing.problems import Awkward, Tanh

EXACT = {"noise_multiplier": 0.0, "batch_fraction": 1.0}
SKEWED = federation([quadratic(1, centre) for centre in (-1, -1, -1, 9)])
ROWS = np.random.default_rng(0).normal(size=(9, 4)).tolist()


class Dropping(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 5), nn.Dropout(0.3), nn.Linear(5, outputs))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("model", "trainer"), [("mlp", "auto"), (Tanh, "auto"), (Tanh, "plain")])
def test_clipped_steps_equal_those_of_opacus(run, model, trainer, optimizer):
    experiment = federation(ROWS, model=model) | {"rounds": 1}
    start = run(experiment, "train.lr=1e-30").state_dict()
    privacy = EXACT | {"name": "dp-sgd", "clip": 1.5}
    train = {"lr": 0.05, "steps": 3, "trainer": trainer, "optimizer": optimizer}
    ours = run(experiment, {"privacy": privacy, "train": train}).state_dict()

    width, bend = len(start["0.bias"]), nn.ReLU() if model == "mlp" else nn.Tanh()
    module = nn.Sequential(nn.Linear(3, width), bend, nn.Linear(width, 1))
    module.load_state_dict(start)
    inner = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](module.parameters(), 0.05)
    sampled, rows = GradSampleModule(module), torch.tensor(ROWS)
    theirs = DPOptimizer(inner, noise_multiplier=0, max_grad_norm=1.5, expected_batch_size=9)
    for _ in range(3):
        theirs.zero_grad()
        (sampled(rows[:, :3].requires_grad_()) - rows[:, 3:]).square().mean().backward()
        theirs.step()
    torch.testing.assert_close(dict(ours), dict(module.state_dict()), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["dp-sgd", "dicesgd"])
def test_the_batched_and_the_plain_way_agree_with_noise_and_sampling(run, name):
    privacy = {"name": name, "noise_multiplier": 0.2, "batch_fraction": 0.3, "clip": 0.5}
    tables = {"privacy": privacy, "strategy.name": "scaffold", "train.momentum": 0.5}
    assert_same_models(run(SMALL, tables), run(SMALL, tables, "train.trainer=plain"))


@pytest.mark.parametrize(("name", "deviation"), [("dp-sgd", 1.5 / 2), ("dicesgd", 3 * (0.5 + 1))])
def test_each_step_adds_noise_of_the_stated_variance(run, name, deviation):
    still = federation([[0.0] * 4000 + [0.0]] * 4) | {"rounds": 1, "train": {"lr": 1.0, "steps": 9}}
    privacy = {"name": name, "noise_multiplier": 3.0, "clip": 0.5, "batch_fraction": 0.5}
    w = run(still, {"privacy": privacy}).state_dict()["weight"]
    assert w.std().item() == pytest.approx(3 * deviation, rel=0.04)


def test_batches_are_poisson_samples(run):
    # Each drawn row moves w by C / B, so a round's one step tells the size of its batch.
    far = federation([quadratic(1, 1e6)] * 40) | {"rounds": 60, "train": {"lr": 1.0, "steps": 1}}
    privacy = {"name": "dp-sgd", "noise_multiplier": 0.0, "batch_fraction": 0.25}
    assert weight(run(far, {"privacy": privacy})) == pytest.approx(60, rel=0.1)
    sizes = [10 * weight(run(far, {"privacy": privacy, "rounds": 1, "seed": s})) for s in range(6)]
    assert sizes == pytest.approx(np.round(sizes), abs=1e-4) and np.std(sizes) > 1


def test_epsilon_counts_every_step(run):
    privacy = {"name": "dp-sgd", "noise_multiplier": 2.0, "batch_fraction": 0.2}
    accountant = RDPAccountant()
    accountant.history = [(2.0, 0.2, 3 * 10)]  # 3 rounds of 2 epochs
    metrics = run(SMALL, {"privacy": privacy}).metrics
    assert metrics["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.02)
    assert "train_loss" not in metrics


def test_dicesgd_labels_the_papers_epsilon_as_claimed(run):
    privacy = {"name": "dicesgd", "batch_fraction": 0.1, "epsilon": 2.0, "budget": "claimed"}
    result = run(SMALL, {"privacy": privacy})
    steps, rows, batch = 60, 1e6, 1e5
    sigma = math.sqrt(32 * steps * (1 + 2 * batch**2) * math.log(1e5)) / (rows * 2.0)
    accountant = RDPAccountant()
    accountant.history = [(sigma / (2 / batch + 2), 1.0, steps)]
    assert result.summary["rounds"] == 3
    assert result.metrics["epsilon_claimed"] == pytest.approx(2)
    assert result.metrics["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.02)


@pytest.mark.parametrize(("name", "rest"), [("dicesgd", 1.5), ("dp-sgd", -2 / 3)])
def test_only_dicesgd_finds_the_optimum_of_skewed_rows(run, name, rest):
    tables = {"privacy": EXACT | {"name": name}, "train": {"lr": 0.05, "steps": 100}, "rounds": 4}
    assert weight(run(SKEWED, tables)) == pytest.approx(rest, abs=1e-3)


def test_the_residual_holds_what_was_not_stepped_and_a_step_is_bounded(run):
    steep = federation([quadratic(1e-6, 5e6)])  # a constant gradient of −5
    tables = {"privacy": EXACT | {"name": "dicesgd"}, "train": {"lr": 1.0, "steps": 2}, "rounds": 2}
    result = run(steep, tables)
    residual = variables(client_states(result)[0]["strategy"], "privacy.residual")["weight"]
    assert weight(result) == pytest.approx(1 + 2 + 2 + 2)
    assert residual.item() == pytest.approx(-5 * 4 + 7, abs=1e-3)


@pytest.mark.parametrize("name", ["dp-sgd", "dicesgd"])
def test_without_clipping_and_noise_it_is_sgd(run, name):
    private = run(SMALL, {"privacy": EXACT | {"name": name, "clip": 1e9}})
    assert_same_models(private, run(SMALL, "train.batch_size=0"), 1e-6)


def test_dropout_trains_and_batch_norm_is_refused(run):
    privacy = {"privacy": {"name": "dp-sgd", "noise_multiplier": 1.0, "batch_fraction": 0.5}}
    first, again = (run(SMALL | {"model": {"name": Dropping}}, privacy) for _ in range(2))
    assert_same_models(first, again, 0)
    with pytest.raises(InputError, match="BatchNorm"):
        run(SMALL | {"model": {"name": Awkward}}, privacy)
