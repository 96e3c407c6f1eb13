"""The speed benchmark's check passes on equal work, and fails on any other."""

import copy
import importlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from kit import ROOT

MODULES = "agreement", "cases", "contenders", "copying", "loop", "table", "with_fedlab"


@pytest.fixture(scope="module")
def bench():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks/speed")
        return SimpleNamespace(**{name: importlib.import_module(name) for name in MODULES})


def trained(bench, case, folder):
    """The rivals' work, and the weights that fedlab reaches."""
    experiment, rounds = case.experiment(folder), []
    source = bench.contenders.experiment_file(experiment, folder)
    weights = bench.with_fedlab.train(source, rounds.append)
    assert rounds == [case.per_round] * case.rounds
    return bench.copying.work_of(experiment, case.twin), weights


def passes(bench, work, ours, change=None, backward=None):
    own, table = copy.deepcopy(work), bench.table.Table()
    if change:
        change(own)
    theirs = bench.loop.federate(own, lambda updates: None, backward or bench.loop.plain_backward)
    table.checked("row", bench.agreement.distance(work, ours, theirs))
    return not table.disagreements


@pytest.fixture(scope="module")
def with_dropout(bench, tmp_path_factory):
    case = bench.cases.MODELS["dropout"]
    case = replace(case, data=replace(case.data, spread=1.0), rounds=2, clients=5, per_round=3)
    return trained(bench, case, tmp_path_factory.mktemp("rows"))


def test_equal_work_passes(bench, with_dropout):
    assert passes(bench, *with_dropout)


def another_rate(work):
    work.lr *= 1.05


def one_skipped_step(work):
    update = max(work.rounds[0], key=lambda update: update.weight)
    update.rows = slice(update.rows.start + work.batch_size, update.rows.stop)


def other_masks(work):
    for update in work.rounds[1]:
        update.seed //= 2


def equal_weights(work):
    for update in work.rounds[0]:
        update.weight = 1


def no_training(work):
    work.rounds = []


def divergence(work):
    work.inputs[0] = torch.nan


@pytest.mark.parametrize(
    "change", [another_rate, one_skipped_step, other_masks, equal_weights, no_training, divergence]
)
def test_other_work_fails(bench, with_dropout, change):
    assert not passes(bench, *with_dropout, change)


def test_dp_sgd_passes_only_with_the_same_clipping(bench, tmp_path):
    case = replace(bench.cases.MLP, more=bench.cases.PRIVATE.more).without_noise()
    work, ours = trained(bench, case, tmp_path)
    assert passes(bench, work, ours, backward=bench.loop.clipped_backward)
    assert not passes(bench, replace(work, clip=1.1), ours, backward=bench.loop.clipped_backward)
    assert not passes(bench, work, ours)
