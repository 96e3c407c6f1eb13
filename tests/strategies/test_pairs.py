"""Every registered transform with every strategy, and with the other kinds of transform."""

import itertools

import pytest
import torch
from kit import SMALL, assert_same_models, client_states, last_checkpoint, variables

import fedlab
from fedlab.core import InputError
from fedlab.core.transform import ORDER
from fedlab.plugins import registry

TRANSFORMS = [(kind, name) for kind in ORDER for name in registry.names(kind)]
STRATEGIES = [*registry.names("strategy"), "flwr.serverapp.strategy:FedAvg"]
PROBLEM = SMALL | {
    "rounds": 2,
    "data": SMALL["data"] | {"features": 16},
    "clients": {"count": 8},
    "model": {"name": "mlp", "hidden": [12]},
    "train": {"batch_size": 8},
    "evaluation": {"pooled": "never", "by_client": "none"},
}
LEVELS = {"privacy": {"noise_multiplier": 0.05}, "secure_aggregation": {"neighbours": 2}}


def table(kind, name):
    fewer_steps = {"batch_fraction": 0.5} if "batch_fraction" in fields(kind, name) else {}
    return {kind: {"name": name} | LEVELS.get(kind, {}) | fewer_steps}


def fields(kind, name):
    return registry.find(kind, name).model_fields


def attempt(run, *arguments):
    """The results, or None if the pair is refused with its reason."""
    try:
        return run(*arguments)
    except InputError as error:
        assert len(str(error).partition(" cannot work together: ")[2]) > 20, error
        return None


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return {
        name: fedlab.run(
            PROBLEM, {"strategy.name": name}, out=tmp_path_factory.mktemp("plain"), quiet=True
        )
        for name in STRATEGIES
    }


def assert_sound(result, kinds):
    assert result.summary["status"] == "finished" and result.history[-1]["round"] == 2
    assert not any("dropped_clients" in line for line in result.history), result.summary["notes"]
    assert all(tensor.isfinite().all() for tensor in result.state_dict().values())
    assert ("epsilon" in result.metrics) == ("privacy" in kinds)
    assert ("train_loss" in result.metrics) == ("privacy" not in kinds)


def assert_c_is_the_mean(result):
    c = variables(last_checkpoint(result).state["server"], "c")
    total = sum(variables(own["strategy"], "c") for own in client_states(result).values())
    torch.testing.assert_close(dict(c), dict(total / 8), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("kind", "name"), TRANSFORMS)
def test_a_transform_works_with_each_strategy_or_is_refused(run, plain, kind, name):
    for strategy in STRATEGIES:
        result = attempt(run, PROBLEM, {"strategy.name": strategy}, table(kind, name))
        if result is None:
            assert strategy not in ("fedavg", "fedprox", "fedadam")
            continue
        assert_sound(result, [kind])
        before = plain[strategy]
        if kind == "secure_aggregation" or (kind, name) == ("sampler", "uniform"):
            assert_same_models(result, before, 1e-4)
        elif kind == "compression":
            assert result.summary["bytes_up"] < before.summary["bytes_up"], strategy
        elif kind == "privacy" and strategy != "local":
            assert not torch.equal(*(one.state_dict()["0.weight"] for one in (result, before)))


@pytest.mark.parametrize(("kind", "name"), TRANSFORMS)
def test_a_transform_treats_a_stack_as_it_treats_each_client(run, kind, name):
    """Under SCAFFOLD, whose c must also stay the mean of the c_i where all are honest."""
    tables = {"strategy": {"name": "scaffold", "weighting": "uniform"}} | table(kind, name)
    if (result := attempt(run, PROBLEM, tables)) is None:
        tables = table(kind, name)
        result = run(PROBLEM, tables)
    elif kind not in ("attack", "aggregator") and name != "central":
        assert_c_is_the_mean(result)
    assert_same_models(result, run(PROBLEM, tables, "train.trainer=plain"), 1e-4)


@pytest.mark.parametrize(("kind", "name"), TRANSFORMS)
def test_a_transform_works_in_the_bandit_or_is_refused(run, kind, name):
    small = "bandit", "bandit.horizon=3", "clients.count=8", "train.steps=2"
    try:
        result = run(*small, table(kind, name))
    except InputError as error:
        assert kind in ("attack", "aggregator") and name in str(error).lower(), error
    else:
        assert_sound(result, [kind])
        assert 0 <= result.metrics["mean_reward"] <= 1


@pytest.mark.parametrize(("one", "other"), [*itertools.combinations(ORDER, 2)])
def test_transforms_of_two_kinds_work_together_or_are_refused(run, one, other):
    # Every mechanism of privacy, and the first of each other kind.
    firsts, seconds = (registry.names(k)[: None if k == "privacy" else 1] for k in (one, other))
    for first, second in itertools.product(firsts, seconds):
        if result := attempt(run, PROBLEM, table(one, first), table(other, second)):
            assert_sound(result, [one, other])
            assert {one, other} != {"secure_aggregation", "aggregator"}
            assert (first, other) != ("central", "aggregator")
