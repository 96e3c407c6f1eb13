"""train.function and evaluation.function, against fedlab's own trainer."""

from copy import deepcopy

import loops
import pytest
import torch
from kit import SMALL, assert_same_models, model_bytes
from sites import scaffold

import fedlab
from fedlab.core import InputError, RunError

ALL = SMALL, "clients.per_round=6"


def own(function, **more):
    return {"train": {"function": function, **more}}


@pytest.mark.parametrize("loop", [loops.one_pass, loops.with_epochs, loops.bare, loops.by_closure])
@pytest.mark.parametrize("change", ["model.dropout=0.3", "train.epochs=1 train.steps=3"])
def test_a_plain_loop_gives_fedlabs_own_weights(run, loop, change):
    ours, theirs = run(SMALL, *change.split()), run(SMALL, *change.split(), own(loop))
    assert_same_models(ours, theirs, 1e-5)
    if loop in (loops.one_pass, loops.with_epochs):
        assert theirs.metrics["train_loss"] == pytest.approx(ours.metrics["train_loss"], abs=1e-5)
    else:
        assert "train_loss" not in theirs.metrics


@pytest.mark.parametrize("loop", [loops.one_pass, loops.by_closure])
@pytest.mark.parametrize(
    "change",
    [
        *(f"strategy.name={name}" for name in ("fedprox", "scaffold", "fednova", "feddyn")),
        *(f"strategy.name={name}" for name in ("ditto", "fedrep", "fedavg-ft", "lsgd-pfl-mixture")),
        "train.optimizer=adam train.keep_optimizer=true train.clip_norm=0.1",
    ],
)
def test_the_optimizer_carries_the_strategys_correction(run, loop, change):
    ours, theirs = run(SMALL, *change.split()), run(SMALL, *change.split(), own(loop))
    assert_same_models(ours, theirs, 1e-5)
    assert theirs.metrics["test_loss"] == pytest.approx(ours.metrics["test_loss"], abs=1e-5)


def test_scaffold_counts_the_steps_that_the_loop_really_took(run):
    def twice(model, loader, optimizer):
        for _ in range(2):
            loops.one_pass(model, loader, optimizer)

    full = SMALL, "strategy.name=scaffold", "train.batch_size=0"
    assert_same_models(run(*full, "train.epochs=2"), run(*full, "train.epochs=1", own(twice)), 1e-5)


def test_each_pass_has_every_row_in_a_new_order(run):
    seen = []

    def look(model, loader, optimizer):
        seen.append([torch.cat([x for x, _ in loader]) for _ in range(3)])
        seen[-1].append(torch.stack([x for x, _ in loader.dataset]))
        loops.one_pass(model, loader, optimizer)

    run(SMALL, "rounds=1", "train.epochs=1", own(look))
    first, second, third, listed = max(seen, key=lambda passes: len(passes[0]))
    assert not torch.equal(first, second) and not torch.equal(second, third)
    for rows in (first, second, third):
        assert sorted(rows.tolist()) == sorted(listed.tolist())


@pytest.mark.parametrize(
    "change",
    [
        "server_optimizer.name=adam",
        "aggregator.name=median",
        "compression.name=quantize",
        "privacy.noise_multiplier=0.1",
        "secure_aggregation.name=bonawitz",
        "sampler.name=independent sampler.probabilities=[0.9,0.5]",
        "clock.speed_spread=1",
    ],
)
def test_transforms_treat_its_change_as_any_update(run, change):
    settings = *ALL, *change.split()
    assert_same_models(run(*settings), run(*settings, own(loops.bare)), 1e-4)


def test_its_state_and_draws_survive_a_resume_and_other_workers(run):
    settings = SMALL, {"clients.per_round": None}, own(loops.remembering, arguments={"noise": 0.02})
    whole = run(*settings, "rounds=4")
    resumed = fedlab.resume(run(*settings, "rounds=2").folder, "rounds=4", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole) and resumed.history[-1] == whole.history[-1]
    assert whole.metrics["train_visits"] == whole.metrics["train_round"] == 4
    assert_same_models(whole, run(*settings, "rounds=4", workers=3), 1e-4)
    private = run(*settings, "privacy.noise_multiplier=0.1")
    assert not any(name.startswith("train_") for name in private.metrics)


def test_it_runs_on_real_sites(run, sites):
    functions = {"train.function": "loops:one_pass", "evaluation.function": "loops:score"}
    real, plain = sites.run(scaffold(sites.data), functions), run(scaffold(sites.data))
    assert_same_models(real, plain, 1e-5)
    assert real.metrics["test_loss"] == pytest.approx(plain.metrics["test_loss"], abs=1e-5)


@pytest.mark.parametrize("strategy", ["fedavg", "ditto"])
def test_own_scoring_gives_fedlabs_own_means(run, strategy):
    settings = "supervised", "rounds=2", "data.validation_fraction=0.2", f"strategy.name={strategy}"
    ours, theirs = run(*settings), run(*settings, {"evaluation.function": loops.score})
    assert {"test_accuracy", "validation_loss", "client_mean_test_loss"} <= theirs.metrics.keys()
    assert theirs.metrics == pytest.approx({name: ours.metrics[name] for name in theirs.metrics})


def test_early_stopping_watches_what_own_scoring_returns(run):
    settings = "supervised", "data.validation_fraction=0.2", "early_stopping.patience=2"
    rising = {"evaluation.function": lambda model, loader, round: {"loss": round}}
    assert run(*settings, rising).summary["rounds"] == 3
    with pytest.raises(RunError, match="returns no 'dice'"):
        run(*settings, rising, "early_stopping.metric=dice")


def test_an_exception_names_the_users_line_and_costs_only_that_client(run):
    results = run(SMALL, {"clients.per_round": None}, "rounds=1", own(loops.unlucky))
    line = loops.unlucky.__code__.co_firstlineno + 2
    note = f"Round 1: dropped client 1: KeyError: 'weight' (loops.py, line {line})"
    assert note in results.summary["notes"] and results.history[0]["dropped_clients"] == 1


def test_it_says_what_has_no_effect(run):
    def on_a_copy(model, loader):
        loops.bare(deepcopy(model), loader)

    notes = " ".join(run(SMALL, own(on_a_copy, momentum=0.9, lr=0.3)).summary["notes"])
    assert "train.momentum has no effect" in notes and "train.lr has no effect" in notes
    assert "left a model unchanged" in notes


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (loops.bare, "strategy.name=fedprox", "corrects the local steps.*argument `optimizer`"),
        (loops.with_epochs, "strategy.name=scaffold", "corrects the local steps"),
        (loops.bare, "strategy.name=fednova", "an optimizer of its own"),
        (loops.one_pass, "strategy.name=moon", "its own loss"),
        (loops.one_pass, "privacy.name=dp-sgd privacy.epsilon=1", "its own loss and gradients"),
        (loops.one_pass, "train.arguments.nois=1", "has no argument 'nois'"),
        (lambda model: 0, "", r"must be a function of \(model, loader\)"),
        (lambda model, loader, epoch: 0, "", "needs 'epoch', but fedlab fills in only"),
        (lambda model, loader, optimizer: 0, "", "never called its step"),
        (lambda model, loader: model, "", "train the model in place"),
        (lambda model, loader, state: state.update(m=model), "", "state .* cannot be kept"),
        (lambda model, loader, client: {f"n{client}": 1}, "", "for only some clients"),
    ],
)
def test_what_cannot_work_is_refused(run, function, change, message):
    with pytest.raises((InputError, RunError), match=message):
        run(SMALL, own(function), *change.split())
