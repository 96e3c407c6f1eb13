"""What every strategy must do, checked in real runs on the local engine."""

from collections.abc import Callable, Collection
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fedlab import runner
from fedlab.core import InputError, Property, seeded_torch, suggest
from fedlab.protocol.config import Override, load_experiment
from fedlab.results.loading import Results

from .problems import SMALL, Awkward, Tanh
from .runs import assert_same_models, client_states, model_bytes

Run = Callable[..., Results]


def check_strategy(strategy: Any, *overrides: Override, skip: Collection[str] = ()) -> None:
    """Run the contract suite, and raise AssertionError with each check that fails.

    `strategy` is a name, a class or an instance. Overrides are those of `fedlab.run`.
    `skip` names checks that do not apply.
    """
    if unknown := sorted({*skip} - {*CHECKS}):
        raise InputError(f"there is no check '{unknown[0]}'. {suggest(unknown[0], CHECKS)}")
    experiment, numbers = SMALL | {"strategy": {"name": strategy}}, count()
    load_experiment(experiment, overrides)
    failures: dict[str, Exception] = {}
    with TemporaryDirectory() as folder:

        def run(*changes: Override, workers: int = 1) -> Results:
            out = Path(folder, str(next(numbers)))
            results = runner.run(
                experiment, *overrides, *changes, workers=workers, out=out, quiet=True
            )
            dropped = [note for note in results.summary["notes"] if "dropped" in note]
            assert not dropped, dropped[0]
            return results

        for name, check in CHECKS.items():
            try:
                if name not in skip:
                    check(run)
            except Exception as error:  # the user's strategy may raise anything
                failures[name] = error
    if failures:
        lines = [f"- {name}: {CHECKS[name].__doc__}\n  {error}" for name, error in failures.items()]
        cause = next(iter(failures.values()))
        raise AssertionError("\n".join(["The strategy breaks its contract.", *lines])) from cause


def _learns(run: Run) -> None:
    """It must reach an accuracy of 0.8 on an easy task."""
    accuracy = run("rounds=40", "data.samples_per_client=30").metrics["test_accuracy"]
    assert accuracy > 0.8, f"It reached {accuracy:.3f}."


def _batching(run: Run) -> None:
    """A stack of clients must train as each would alone: reduce over no tensor's first axis."""
    changes: list[dict[str, Any]] = [
        {},
        {"train.momentum": 0.9, "train.weight_decay": 0.01},
        {"train.weight_decay": 0.1},
        {"model.name": Tanh},
    ]
    for change in changes:
        batched, plain = run(change), run(change, "train.trainer=plain")
        slower = [note for note in batched.summary["notes"] if "one at a time" in note]
        assert all("the strategy's" in note for note in slower), slower
        _assert_close(batched, plain)


def _workers(run: Run) -> None:
    """The number of workers must change only the rounding."""
    _assert_close(run(), run(workers=3))


def _resume(run: Run) -> None:
    """A resumed run must give the same bits: keep state in the variables, and seed every draw."""
    whole, half = run("rounds=6"), run("rounds=3")
    if load_experiment(half.folder / "config.toml").ruled_out(Property.RESUME):
        again = run("rounds=6")
    else:
        again = runner.resume(half.folder, "rounds=6", quiet=True)
    assert model_bytes(again) == model_bytes(whole), "The models differ."
    assert again.history == whole.history, "The metrics differ."


def _models(run: Run) -> None:
    """It must cope with BatchNorm, dropout, a frozen layer and tied weights."""
    results = run({"model.name": Awkward})
    with seeded_torch(results.config["seed"], "model"):
        module = Awkward(6, 3)
    frozen, trained = module.frozen.weight.clone(), results.state_dict()
    module.load_state_dict(trained, strict=True)
    assert torch.equal(trained["frozen.weight"], frozen), "A frozen weight moved."
    assert torch.equal(trained["first.weight"], trained["twin.weight"]), "Tied weights differ."
    assert trained["norm.running_var"].min() > 0, "A variance is not positive."
    variables = [name for state in client_states(results).values() for name in state["strategy"]]
    assert not any("frozen" in name or "running" in name for name in variables), variables


def _assert_close(first: Results, second: Results) -> None:
    assert_same_models(first, second)
    torch.testing.assert_close(client_states(first), client_states(second), rtol=0, atol=1e-5)
    torch.testing.assert_close(first.history[-1], second.history[-1], rtol=0, atol=1e-5)


CHECKS: dict[str, Callable[[Run], None]] = {
    "learns": _learns,
    "batching": _batching,
    "workers": _workers,
    "resume": _resume,
    "models": _models,
}
