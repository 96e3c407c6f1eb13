"""What a reported ε covers, and that a run says what it does not."""

import pytest
import torch
from kit import SMALL, model_bytes
from sites import scaffold
from torch import nn

import fedlab
from fedlab.core import InputError

SEEDED = "the seed gives the noise away"
LINUCB = "linucb", "linucb.horizon=50", "linucb.silos=2"
DP_SGD = {"privacy": {"name": "dp-sgd", "epsilon": 5.0, "batch_fraction": 0.5}}


def private(name):
    return LINUCB if name == "linucb" else (SMALL, f"privacy.name={name}", "privacy.epsilon=5")


def said(results, words):
    return any(words in note for note in results.summary["notes"])


@pytest.mark.parametrize("name", ["central", "local", "dp-sgd", "linucb"])
def test_only_secret_noise_does_not_follow_from_the_seed(run, name):
    seeded = [run(*private(name)) for _ in range(2)]
    secret = [run(*private(name), "privacy.secret=true") for _ in range(2)]
    assert model_bytes(seeded[0]) == model_bytes(seeded[1])
    assert model_bytes(secret[0]) != model_bytes(secret[1])
    assert secret[0].metrics["epsilon"] == seeded[0].metrics["epsilon"]
    for results, warned in ((seeded[0], True), (secret[0], False)):
        assert said(results, "subtract the noise") == warned
        assert (SEEDED in (results.folder / "report.html").read_text()) == warned
        assert (SEEDED in repr(fedlab.load_study(results.folder))) == warned


def test_secret_cohorts_do_not_follow_from_the_seed(run):
    settings = *private("central"), "privacy.secret=true", "rounds=20", "clients.per_round=3"
    first, second = ([line["client_updates"] for line in run(*settings).history] for _ in range(2))
    assert first != second


def test_the_terminal_says_it_beside_epsilon(run, capsys):
    run(*private("central"), quiet=False)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("  eps"))
    assert SEEDED in line


def test_real_sites_need_no_such_warning(sites):
    results = sites.run(scaffold(sites.data), DP_SGD, "rounds=1")
    assert not results.caveat("epsilon") and not said(results, "seed")


@pytest.mark.parametrize(
    ("settings", "replayed"),
    [
        (["bandit", "bandit.horizon=3", "train.steps=1"], True),
        (["logs", "rounds=1", "train.steps=1", "logger.repeats=2"], True),
        (["supervised", "rounds=1", "clients.partition=shared", "clients.count=2"], True),
        (["logs", "rounds=1", "train.steps=1", "logger.repeats=1"], False),
        ([{"workload": "bandit", "environment.name": "linear", "bandit.horizon": 3}], False),
        ([SMALL], False),
    ],
)
def test_a_run_says_when_a_row_becomes_several(run, settings, replayed):
    assert said(run(*settings, DP_SGD), "does not cover a row") == replayed


def test_a_site_with_max_epsilon_refuses_replayed_rows(sites):
    bandit = {"workload": "bandit", "data": scaffold(sites.data)["data"], "bandit.horizon": 3}
    sites.configure("north", max_epsilon=8.0)
    with pytest.raises(InputError, match=r"site 'north'.* with replacement"):
        sites.run(bandit, DP_SGD)
    assert sites.run(bandit, "privacy.name=local", "privacy.epsilon=5").status == "finished"


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(torch.dropout(x, 0.5, self.training))


def test_a_model_that_mixes_rows_refuses_dp_sgd(run):
    with pytest.raises(InputError, match="depends on the other rows"):
        run(SMALL, DP_SGD, {"model": Centred})
    assert run(SMALL, DP_SGD, {"model": Dropping}).status == "finished"
    with pytest.raises(InputError, match="gradients of its neighbours"):
        run("gwnn", "workload=supervised", "train.keep_optimizer=false", DP_SGD)


@pytest.mark.parametrize("weighting", ["samples", "uniform"])
def test_flowers_noise_needs_uniform_weights(run, weighting):
    strategy = {
        "name": "flwr.serverapp.strategy:DifferentialPrivacyServerSideFixedClipping",
        "noise_multiplier": 0.5,
        "clipping_norm": 1.0,
        "num_sampled_clients": 4,
        "weighting": weighting,
        "strategy": {"name": "flwr.serverapp.strategy:FedAvg"},
    }
    assert said(run(SMALL, {"strategy": strategy}), "count alike") == (weighting == "samples")
