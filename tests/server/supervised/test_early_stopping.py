import pytest
import torch
from kit import model_bytes

import fedlab
from fedlab.results.predictor import Trained

# Few rows and a large step: the validation loss turns up again within a few rounds.
OVERFITS = {
    "rounds": 60,
    "data": {"name": "digits", "validation_fraction": 0.3, "test_fraction": 0.6},
    "clients": {"count": 4, "per_round": 2},
    "model": {"name": "mlp", "hidden": [32]},
    "train": {"lr": 0.5, "batch_size": 10, "epochs": 2},
    "strategy": {"name": "scaffold"},
}
STOP = "early_stopping.patience=3"


def first_stop(merits, patience):
    """The best round and the last one, by a plain loop."""
    best = 0
    for now in range(len(merits)):
        best = now if merits[now] > merits[best] else best
        if now - best >= patience:
            return best + 1, now + 1
    raise AssertionError("it never stops")


@pytest.mark.parametrize(("metric", "sign"), [("loss", -1), ("accuracy", 1), ("f1", 1)])
def test_it_stops_on_time_and_leaves_the_best_model(run, metric, sign):
    whole = run(OVERFITS, "rounds=30", "evaluation.pooled=always")
    best, last = first_stop([sign * line[f"validation_{metric}"] for line in whole.history], 3)
    stopped = run(OVERFITS, STOP, f"early_stopping.metric={metric}")
    assert (stopped.metrics["best_round"], stopped.summary["rounds"]) == (best, last)
    shorter = run(OVERFITS, f"rounds={best}")
    assert model_bytes(stopped) == model_bytes(shorter) and stopped.clients == shorter.clients
    for name in ("test_loss", "test_auroc", "validation_loss"):
        assert stopped.metrics[name] == shorter.metrics[name]


@pytest.mark.parametrize(("every", "cut"), [(1, 2), (1, 60), (2, 3)])
def test_it_resumes_to_the_same_result(run, every, cut):
    whole = run(OVERFITS, STOP, f"evaluate_every={every}")
    part = run(OVERFITS, STOP, f"evaluate_every={every}", f"rounds={cut}")
    resumed = fedlab.resume(part.folder, "rounds=60", quiet=True)
    assert whole.summary["rounds"] < 60 and model_bytes(resumed) == model_bytes(whole)
    assert resumed.history == whole.history


@pytest.mark.parametrize(
    ("strategy", "more"),
    [
        ("local", {}),
        ("ditto", {"clock": {"buffer": 1, "speed_spread": 1.0}}),
        ("ifca", {"evaluate_every": 2}),
    ],
)
def test_clients_keep_their_models_of_the_best_round(run, strategy, more):
    settings = OVERFITS, {"strategy.name": strategy, "train.lr": 0.8}, more
    stopped = run(*settings, STOP)
    best = int(stopped.metrics["best_round"])
    assert best < stopped.summary["rounds"] < 60
    shorter = run(*settings, f"rounds={best}")
    resumed = fedlab.resume(
        run(*settings, STOP, f"rounds={best + 1}").folder, "rounds=60", quiet=True
    )
    assert stopped.clients == shorter.clients == resumed.clients
    assert stopped.history == resumed.history
    rows = torch.rand(5, *Trained(stopped.folder).schema.shape)
    for client in range(4):
        found = [Trained(one.folder).outputs(rows, client) for one in (stopped, shorter, resumed)]
        assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_small_gains_use_up_the_patience_but_still_count_as_best(run):
    results = run(OVERFITS, "train.lr=0.01", STOP, "early_stopping.min_delta=100")
    assert results.summary["rounds"] == results.metrics["best_round"] == 4


def test_validation_counts_as_neither_updates_nor_bytes(run):
    validated, rarely = run(OVERFITS, "rounds=3"), run(OVERFITS, "rounds=3", "evaluate_every=9")
    assert validated.summary["client_updates"] == 6 and validated.metrics == rarely.metrics
    assert validated.summary["bytes_down"] == rarely.summary["bytes_down"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.validation_fraction=0", "needs validation rows"),
        ("early_stopping.metric=auc", "Did you mean 'aur?p?[or]c'"),
    ],
)
def test_what_cannot_work_is_refused(run, override, message):
    with pytest.raises(fedlab.InputError, match=message):
        run(OVERFITS, STOP, override)
