"""What every registered optimizer must do, on clients and on the server."""

import pytest
import torch
from contracts import BRIEF, check_resume, check_runs
from kit import SMALL, Slope, federation

from fedlab.core import Groups, InputError, ServerOptimizer, Tensors, find
from fedlab.plugins import registry
from fedlab.protocol.config import load_experiment

ROWS = torch.tensor([[1, 2, 0.5], [-1, 0.3, 1.5], [0.2, -2, 2.5], [3, 1, -0.5]])
UNFIT = {"sparseadam": "takes only sparse gradients"}
"""PyTorch's optimizers that cannot train a dense model."""


def loss_of(weight):
    return (ROWS[:, :2] @ weight.T - ROWS[:, 2:]).square().mean()


def check_on_clients(run, name):
    """Two rounds of two steps, with or without a stop, are four steps of a plain loop."""
    train = {"optimizer": name, "lr": 0.05, "steps": 2, "batch_size": 0, "keep_optimizer": True}
    results = check_resume(run, federation(ROWS.tolist()), {"train": train})
    weight = Slope().build((2,), 1).weight
    kind = find("optimizer", name) if isinstance(name, str) else name
    # train.weight_decay is 0, whatever the optimizer's own default.
    decay = {"weight_decay": 0} if "weight_decay" in kind([weight]).defaults else {}
    optimizer = kind([weight], lr=0.05, **decay)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(weight)).backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    torch.testing.assert_close(results.state_dict()["weight"], weight.detach())
    assert loss_of(weight) < loss_of(0 * weight), "It does not descend."


@pytest.mark.parametrize("name", registry.names("optimizer"))
def test_a_local_optimizer_keeps_the_contract(run, name):
    if name in UNFIT:
        with pytest.raises(InputError, match=UNFIT[name]):
            check_on_clients(run, name)
    else:
        check_on_clients(run, name)


def check_steps(name):
    """It descends, keeps shapes and types, and leaves what it is given as it was."""
    table = {"server_optimizer": {"name": name, "lr": 0.05}}
    optimizer = load_experiment(SMALL, [table]).server_optimizer
    x = Tensors({"weight": torch.zeros(1, 2), "still": torch.ones(3).double()})
    state = Groups(optimizer.start(x))
    for _ in range(4):
        slope = torch.func.grad(loss_of)(x["weight"])
        delta = Tensors({"weight": -slope, "still": 0 * x["still"]})
        given = x, delta, state.flat()
        copies = tuple(own.map(torch.clone) for own in given)
        x = Tensors(optimizer.step(x, delta, state))
        torch.testing.assert_close(given, copies, rtol=0, atol=0)
    torch.testing.assert_close(x["still"], torch.ones(3).double())
    assert x["weight"].shape == (1, 2) and x["weight"].dtype == torch.float32
    assert loss_of(x["weight"]) < loss_of(torch.zeros(1, 2)), "It does not descend."


@pytest.mark.parametrize("name", registry.names("server_optimizer"))
def test_a_server_optimizer_keeps_the_contract(run, name):
    check_steps(name)
    check_runs(run, SMALL, BRIEF, {"server_optimizer": {"name": name, "lr": 0.01}})


class Forgetful(torch.optim.SGD):
    steps = 0  # outside its state, so that no checkpoint holds it

    def step(self, closure=None):
        Forgetful.steps += 1
        self.param_groups[0]["lr"] = 0.05 / Forgetful.steps
        return super().step(closure)


class Ascends(ServerOptimizer):
    lr: float = 1.0

    def step(self, x, delta, state):
        return x - delta * self.lr


class InPlace(Ascends):
    def step(self, x, delta, state):
        return Tensors({name: x[name].add_(delta[name], alpha=self.lr) for name in x})


def test_a_faulty_local_optimizer_is_caught(run):
    with pytest.raises(AssertionError, match="other bits"):
        check_on_clients(run, Forgetful)


@pytest.mark.parametrize("optimizer", [Ascends, InPlace])
def test_a_faulty_server_optimizer_is_caught(optimizer):
    with pytest.raises(AssertionError):
        check_steps(optimizer)
