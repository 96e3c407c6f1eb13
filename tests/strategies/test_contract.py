"""What every registered strategy must do, and that the suite catches one that does not."""

import pytest
import torch

from fedlab.core import InputError, Strategy
from fedlab.plugins import registry
from fedlab.testing import check_strategy
from fedlab.testing.contract import CHECKS

BASELINES = "fedsam fedlc fedntd mime fedexp qffl afl fedbn fedper fedbabu apfl pfedme per-fedavg "
BASELINES += "fedala fedproto ifca moon"
"""The quick suite gives these the short checks, and the long one all."""
NAMES = [*registry.names("strategy"), "flwr.serverapp.strategy:FedAvgM"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n in BASELINES.split())) for n in NAMES]
)
def test_it_keeps_the_contract(name):
    check_strategy(name)


@pytest.mark.parametrize("name", BASELINES.split())
def test_a_baseline_resumes_and_copes_with_any_model(name):
    check_strategy(name, skip=CHECKS.keys() - {"resume", "models"})


NOT_FOR_LINEAR_BANDITS = {
    "moon": "no trained layer before",
    **dict.fromkeys(["fedavg-ft", "per-fedavg", "ifca", "mime"], "no table of labelled rows"),
    "fedbabu": "no table of labelled rows|no trained layer before",
    **dict.fromkeys(["fedlc", "fedntd", "fedproto"], "no table of labelled rows"),
}


@pytest.mark.parametrize("name", registry.names("strategy"))
def test_it_trains_a_bandit_with_its_default_rates(run, name):
    if name in NOT_FOR_LINEAR_BANDITS:
        with pytest.raises(InputError, match=NOT_FOR_LINEAR_BANDITS[name]):
            run("bandit", {"strategy.name": name})
    else:
        results = run("bandit", {"strategy.name": name})
        assert results.metrics["mean_reward"] > 0.55  # a uniform policy earns 0.1


class Ascends(Strategy):
    def combine(self, mean, server, share):
        return mean["delta"] * -0.01


class MixesClients(Strategy):
    def gradient(self, g, local):
        return g.map(lambda tensor: tensor / (1 + tensor.norm()))


class Unseeded(Strategy):
    def combine(self, mean, server, share):
        return mean["delta"].map(lambda tensor: tensor + 1e-3 * torch.randn_like(tensor))


class KnowsOneModel(Strategy):
    def begin(self, local):
        local.y["0.weight"]


@pytest.mark.parametrize(
    ("strategy", "check"),
    [
        (Ascends, "learns"),
        (MixesClients, "batching"),
        (Unseeded, "workers"),
        (Unseeded, "resume"),
        (KnowsOneModel, "models"),
    ],
)
def test_each_check_catches_its_fault(strategy, check):
    with pytest.raises(AssertionError, match=f"- {check}: "):
        check_strategy(strategy, skip=CHECKS.keys() - {check})
