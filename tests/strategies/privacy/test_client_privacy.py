"""Client-level privacy, against Opacus's accountant and the noise that really arrives."""

import math

import numpy as np
import pytest
import torch
from kit import SMALL, client_states, federation, last_checkpoint, model_bytes, variables
from opacus.accountants import RDPAccountant

import fedlab
from fedlab.base.noise import Secret
from fedlab.core import InputError, Tensors, accounting
from fedlab.testing.problems import Awkward

WIDTH = 4000
# The gradient at w = 0 is 0, so that all that moves the model is noise.
STILL = federation(*[[[1.0] * WIDTH + [0.0]]] * 4) | {"rounds": 1, "train": {"lr": 1e-12}}


def opacus_epsilon(multiplier, rate, steps, delta=1e-5):
    accountant = RDPAccountant()
    accountant.history = [(multiplier, rate, steps)]
    return accountant.get_epsilon(delta)


def column(results, name):
    return [line[name] for line in results.history]


def uploads(messages):
    """The answers to training calls."""
    for request, reply in messages:
        for place, call in enumerate((request["body"] or {}).get("calls", [])):
            if call["step"] in ("train", "play"):
                yield call, reply["body"][place]


@pytest.mark.parametrize(
    ("multiplier", "rate", "steps"), [(1.1, 0.01, 3000), (2, 0.1, 100), (5, 1, 10), (0.8, 0.02, 1)]
)
def test_epsilon_agrees_with_opacus(multiplier, rate, steps):
    ours = accounting.epsilon(multiplier, rate, steps, 1e-5)
    assert ours == pytest.approx(opacus_epsilon(multiplier, rate, steps), rel=0.02)


@pytest.mark.parametrize(
    ("tables", "sensitivity", "rate"),
    [
        ({"privacy.name": "central"}, 1, 1 / 3),
        ({"privacy.name": "central", "privacy.quantile": 0.5}, 1, 1 / 3),
        ({"privacy.name": "central", "secure_aggregation.name": "bonawitz"}, 1, 1),
        ({"privacy.name": "local"}, 2, 1),
    ],
)
def test_every_round_reports_the_epsilon_of_what_ran(run, tables, sensitivity, rate):
    result = run(SMALL, tables, "clients.per_round=2", "privacy.noise_multiplier=4.0")
    expected = [opacus_epsilon(4 / sensitivity, rate, rounds) for rounds in (1, 2, 3)]
    assert column(result, "epsilon") == pytest.approx(expected, rel=0.02)
    assert "train_loss" not in result.metrics


@pytest.mark.parametrize(
    ("privacy", "per_round", "deviation"),
    [
        ({"name": "central"}, 4, 1.5 / 4),
        ({"name": "central"}, 1, 1.5),
        ({"name": "central", "quantile": 0.5, "quantile_share": 0.36}, 4, 1.5 / 0.8 / 4),
        ({"name": "local"}, 4, 1.5 / 2),
    ],
)
def test_a_zero_update_gets_noise_of_the_stated_variance(run, privacy, per_round, deviation):
    privacy = privacy | {"noise_multiplier": 3.0, "clip": 0.5}
    w = run(STILL, {"privacy": privacy, "clients.per_round": per_round}).state_dict()["weight"]
    assert w.std().item() == pytest.approx(deviation, rel=0.04)
    assert abs(w.mean()) < 4 * deviation / math.sqrt(WIDTH)


@pytest.mark.parametrize("simulated", [True, False])
def test_noise_is_normal_and_repeats_only_in_simulation(simulated):
    from scipy.stats import kstest

    like = Tensors(a=torch.zeros(2, 30_000), b=torch.zeros(2, 3, 2))
    first, again = (Secret(0, [4, 5], 1, simulated).normal("x", like)["a"] for _ in range(2))
    assert kstest(first.flatten(), "norm").pvalue > 1e-6
    assert abs(np.corrcoef(first)[0, 1]) < 0.04
    assert torch.equal(first, again) == simulated


def test_poisson_cohorts_vary_and_an_empty_one_still_gets_noise(run):
    tables = {"privacy.noise_multiplier": 1.0, "clients.per_round": 1, "rounds": 200}
    result = run(STILL, tables)
    sizes = np.diff([0, *column(result, "client_updates")])
    assert sizes.mean() == pytest.approx(1, abs=0.2) and sizes.var() == pytest.approx(
        0.75, abs=0.25
    )
    assert (sizes == 0).sum() > 40
    assert result.state_dict()["weight"].std().item() == pytest.approx(math.sqrt(200), rel=0.04)


def test_all_that_a_client_uploads_is_clipped_together_or_withheld(run, messages):
    tables = {"model": {"name": Awkward}, "strategy.name": "scaffold", "clients.per_round": 1}
    small = {key: value for key, value in SMALL.items() if key != "model"}
    run(small, tables, {"privacy": {"name": "local", "noise_multiplier": 0.0, "clip": 0.01}})
    answers = [answer for _, answer in uploads(messages)]
    assert len(answers) == 3
    for answer in answers:
        sent = answer["total"]
        assert {name.split("/")[0] for name in sent} == {"delta", "c", "buffers"}
        assert math.sqrt(sum(t.square().sum() for t in sent.values())) == pytest.approx(0.01)
        assert sent["buffers/norm.num_batches_tracked"] == 0
        assert (answer["weight"], answer["metrics"]) == (1, {})


def test_noise_leaves_buffers_usable(run):
    small = SMALL | {"model": {"name": Awkward}}
    weights = run(small, "privacy.noise_multiplier=20.0").state_dict()
    assert (weights["norm.running_var"] > 0).all() and weights["norm.running_mean"].abs().max() > 1
    assert weights["norm.num_batches_tracked"].dtype == torch.int64


@pytest.mark.parametrize("privacy", [{"noise_multiplier": 0.0}, {"name": "local", "epsilon": 50.0}])
def test_scaffolds_c_stays_the_mean_of_what_clients_hold(run, privacy):
    result = run(SMALL, {"privacy": privacy | {"clip": 0.1}, "strategy.name": "scaffold"})
    c = variables(last_checkpoint(result).state["server"], "c")
    total = sum(variables(own["strategy"], "c") for own in client_states(result).values())
    torch.testing.assert_close(dict(c), dict(total / 6), rtol=0, atol=1e-6)


def test_an_update_that_is_not_finite_becomes_zero():
    rows = Tensors(a=torch.tensor([[3.0, 4], [torch.nan, 1], [torch.inf, 1], [0, 0], [0.3, 0]]))
    expected = torch.tensor([[0.6, 0.8], [0, 0], [0, 0], [0, 0], [0.3, 0]])
    torch.testing.assert_close(rows.clipped(1.0)[0]["a"], expected)


def test_the_clipping_norm_follows_the_quantile(run):
    # With the model held still, client k's update has the norm k.
    steady = federation(*[[[1.0, k / 2]] for k in range(1, 41)]) | {"train": {"lr": 1.0}}
    privacy = {"noise_multiplier": 0.3, "clip": 0.1, "quantile": 0.75, "quantile_lr": 0.5}
    result = run(steady, {"privacy": privacy, "server_optimizer.lr": 1e-9, "rounds": 50})
    assert result.metrics["clip"] == pytest.approx(30, abs=1.5)


def test_a_target_is_spent_in_the_planned_rounds_and_not_exceeded_on_resume(run):
    result = run(SMALL, "privacy.epsilon=3.0", "clients.per_round=6")
    assert 2.99 < result.metrics["epsilon"] <= 3
    longer = fedlab.resume(result.folder, "rounds=9", quiet=True)
    assert longer.summary["rounds"] == 3 and longer.metrics["epsilon"] == result.metrics["epsilon"]


def test_a_run_stops_at_its_budget(run):
    level = "privacy.noise_multiplier=4.0", "privacy.epsilon=2.4", "clients.per_round=6"
    result = run(SMALL, *level, "rounds=50")
    rounds = result.summary["rounds"]
    assert opacus_epsilon(4, 1, rounds) <= 2.4 < opacus_epsilon(4, 1, rounds + 1)
    assert result.summary["status"] == "finished"
    assert any("budget" in note for note in result.summary["notes"])


@pytest.mark.parametrize(
    ("strategy", "privacy"),
    [
        ("scaffold", {"quantile": 0.5}),
        ("fedadam", {"name": "local"}),
        ("scaffold", {"name": "dicesgd"}),
    ],
)
def test_a_resumed_run_has_the_same_bits_and_epsilon(run, strategy, privacy):
    tables = {"strategy.name": strategy, "privacy": privacy | {"noise_multiplier": 0.5}}
    whole = run(SMALL, tables, "rounds=6")
    resumed = fedlab.resume(run(SMALL, tables).folder, "rounds=6", quiet=True)
    assert model_bytes(whole) == model_bytes(resumed)
    assert column(whole, "epsilon") == column(resumed, "epsilon")


def test_the_bandits_exploration_does_not_depend_on_who_took_part(run, messages):
    private = "privacy.noise_multiplier=0.1", "clients.count=8", "clients.per_round=6"
    gammas = []
    for seed in (0, 1):
        messages.clear()
        result = run("bandit", "bandit.horizon=30", f"seed={seed}", *private)
        gammas.append([call["payload"]["gamma"] for call, _ in uploads(messages)])
    assert gammas[0] == gammas[1] and gammas[0][-1] > 0
    assert {"mean_reward", "epsilon"} <= result.metrics.keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy.name=central"], "set privacy.epsilon"),
        (["privacy.epsilon=1.0", "privacy.noise_multiplier=0.0"], "without noise"),
        (["privacy.epsilon=0.1", "privacy.noise_multiplier=0.5"], "one round spends"),
        (["privacy.epsilon=1.0", "sampler.name=uniform"], "computed for Poisson"),
        (["privacy.epsilon=1.0", "strategy.weighting=samples"], "count of rows"),
        (["privacy.epsilon=1.0", "early_stopping.patience=2"], "exact scores"),
        (["privacy.noise_multiplier=1.0", "strategy.name=fednova"], "uploads work/a"),
        (
            ["privacy.epsilon=1.0", "strategy.name=flwr.serverapp.strategy:FedMedian"],
            "only in a sum",
        ),
    ],
)
def test_what_epsilon_would_not_cover_is_refused(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, *overrides)
