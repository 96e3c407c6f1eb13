"""train.clip_norm, accumulate and warmup, and ReduceLROnPlateau, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from kit import SMALL, assert_same_models, federation, model_bytes, quadratic, weight
from torch import nn

import fedlab
from fedlab.core import InputError


def clipping(model, loader, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "fedrep"])
@pytest.mark.parametrize("trainer", ["auto", "plain"])
def test_clipping_is_pytorchs(run, strategy, trainer):
    settings = SMALL, f"strategy.name={strategy}"
    clipped = run(*settings, "train.clip_norm=0.2", f"train.trainer={trainer}")
    assert_same_models(clipped, run(*settings, {"train.function": clipping}), 1e-5)
    assert abs(clipped.metrics["test_loss"] - run(*settings).metrics["test_loss"]) > 0.01


class Narrow(nn.Linear):
    def forward(self, x):
        assert len(x) <= 4 or not self.training
        return super().forward(x)


@pytest.mark.parametrize("work", ["train.epochs=2", "train.epochs=1 train.steps=3"])
def test_accumulated_batches_are_one_large_batch(run, work):
    settings = SMALL, "strategy.name=scaffold", *work.split()
    small = run(*settings, {"model": Narrow}, "train.batch_size=4", "train.accumulate=3")
    large = run(*settings, {"model": nn.Linear}, "train.batch_size=12")
    assert_same_models(small, large, 1e-5)
    assert small.metrics["train_loss"] == pytest.approx(large.metrics["train_loss"])


ONE = federation([quadratic(1, 1.0)]), {"train": {"lr": 0.5, "batch_size": 0}}


def test_warmup_multiplies_the_schedule(run):
    schedule = {"schedule": "ExponentialLR", "schedule_options": {"gamma": 0.9}, "warmup": 3}
    w = 0.0
    for round in range(1, 6):
        w += 0.5 * min(round / 3, 1) * 0.9 ** (round - 1) * (1 - w)
    assert weight(run(*ONE, "rounds=5", {"train": schedule})) == pytest.approx(w)


def test_the_plateau_schedule_follows_pytorchs_and_resumes(run):
    options = {"patience": 1, "factor": 0.5}
    plateau = {"train": {"lr": 2.2, "schedule": "ReduceLROnPlateau", "schedule_options": options}}
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.2)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    w, rates = 0.0, []
    for _ in range(6):
        rates.append(optimizer.param_groups[0]["lr"])
        loss, w = (w - 1) ** 2 / 2, w + rates[-1] * (1 - w)
        scheduler.step(loss)
    whole = run(*ONE, plateau, "rounds=6")
    assert [line["lr"] for line in whole.history] == rates and len({*rates}) > 1
    assert weight(whole) == pytest.approx(w, abs=1e-5)
    resumed = fedlab.resume(run(*ONE, plateau, "rounds=2").folder, "rounds=6", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole)


def test_a_plateau_schedule_without_a_loss_to_watch_warns(run):
    def warns(*more):
        notes = run(SMALL, "train.schedule=ReduceLROnPlateau", *more).summary["notes"]
        return "without a train_loss" in " ".join(notes)

    assert warns({"train.function": clipping}) and not warns()


@pytest.mark.parametrize(
    ("experiment", "change", "message"),
    [
        ("vertical", "train.clip_norm=1", "acts in fedlab's trainer"),
        ("vertical", "train.schedule=ReduceLROnPlateau", "take their steps together"),
        ("vertical", "data.limit=50", "data.limit does not apply"),
        ("supervised", "train.schedule=ReduceLROnPlateau aggregator.name=fltrust", "the length"),
        ("fedpop", "train.schedule=ReduceLROnPlateau", "gives each client its rate"),
        ("bandit", "train.schedule=ReduceLROnPlateau", "no table of labelled rows"),
        ("supervised", "train.schedule=ReduceLROnPlateau privacy.epsilon=1", "ε would not count"),
        ("supervised", "train.clip_norm=1 privacy.name=dp-sgd privacy.epsilon=1", "whole batches"),
    ],
)
def test_where_they_would_have_no_effect_they_are_refused(run, experiment, change, message):
    with pytest.raises(InputError, match=message):
        run(experiment, *change.split())
