"""The table of docs/methods/baselines.md. Names after the data folder pick some of its rows."""

import math
import sys
from typing import Any

from _common import header, over_seeds, row

from fedlab.core import Diverged, registry

ROUNDS = 30
PROBLEM = {
    "rounds": ROUNDS,
    "evaluate_every": ROUNDS,
    "data": {"name": "fashion-mnist", "limit": 4000, "validation_fraction": 0.1},
    "clients": {"partition": "dirichlet", "alpha": 0.1, "count": 20, "per_round": 10},
    "model": {"name": "mlp", "hidden": [64]},
    "train": {"batch_size": 32},
    "evaluation": {"pooled": "never", "by_client": "none"},
}
RATES = 0.03, 0.1, 0.3
OTHER_VALUES: dict[str, tuple[str, Any, Any]] = {
    "fedavgm": ("server_optimizer.momentum", 0.3, 0.6),
    "fedadagrad": ("server_optimizer.lr", 0.003, 0.03),
    "fedadam": ("server_optimizer.lr", 0.003, 0.03),
    "fedyogi": ("server_optimizer.lr", 0.003, 0.03),
    "fedprox": ("strategy.mu", 0.1, 1.0),
    "feddyn": ("strategy.alpha", 0.1, 1.0),
    "moon": ("strategy.mu", 0.1, 5.0),
    "fedsam": ("strategy.rho", 0.01, 0.2),
    "fedlc": ("strategy.tau", 0.1, 0.3),
    "fedntd": ("strategy.beta", 0.3, 3.0),
    "mime": ("strategy.momentum", 0.0, 0.5),
    "fedexp": ("strategy.epsilon", 0.01, 0.1),
    "qffl": ("strategy.q", 0.01, 1.0),
    "afl": ("strategy.mixture_lr", 0.001, 0.1),
    "ditto": ("strategy.pull", 0.01, 1.0),
    "fedrep": ("strategy.head_work", 1, 3),
    "fedavg-ft": ("strategy.tuning_work", 3, 10),
    "fedbabu": ("strategy.tuning_work", 3, 10),
    "apfl": ("strategy.alpha", 0.25, 0.75),
    "pfedme": ("strategy.pull", 1.0, 5.0),
    "per-fedavg": ("strategy.alpha", 0.01, 0.2),
    "fedala": ("strategy.mixing_lr", 0.1, 10.0),
    "fedproto": ("strategy.pull", 0.1, 10.0),
    "ifca": ("strategy.clusters", 3, 5),
    "lsgd-pfl": ("strategy.private_lr", 0.003, 0.3),
    "lsgd-pfl-mixture": ("strategy.penalty", 0.01, 1.0),
    "power-of-choice": ("sampler.candidates", 12, 15),
}
"""Each method's main setting, with the two values that are tried beside its default."""
METHODS: dict[str, dict[str, Any]] = {n: {"strategy.name": n} for n in registry.names("strategy")}
METHODS["power-of-choice"] = {"sampler.name": "power-of-choice"}
NO_GLOBAL_MODEL = "fedrep", "fedper", "fedproto", "lsgd-pfl", "local"

Trial = tuple[dict[str, Any], dict[str, float]]


def trial(method: str, point: dict[str, Any]) -> Trial:
    try:
        return point, over_seeds(PROBLEM, METHODS[method], point, seeds=[0])[0].metrics
    except Diverged:
        return point, {}


def best(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda one: one[1].get("validation_accuracy", -math.inf))


def tuned(method: str) -> Trial:
    """First the rate at the method's defaults, and then its main setting at that rate."""
    chosen = best([trial(method, {"train.lr": rate}) for rate in RATES])
    if method not in OTHER_VALUES:
        return chosen
    key, *values = OTHER_VALUES[method]
    return best([chosen, *(trial(method, chosen[0] | {key: value}) for value in values)])


def accuracies(metrics: dict[str, float], method: str) -> list[str]:
    """The global model's, and that of the model which each client uses."""
    if "test_accuracy" not in metrics:
        return ["diverged"] * 2
    own = metrics["test_accuracy"]
    shared = metrics.get("global_test_accuracy", None if method in NO_GLOBAL_MODEL else own)
    return ["" if shared is None else f"{shared:.1%}", f"{own:.1%}"]


if __name__ == "__main__":
    header("Method", "Rate", "Main setting", "Global accuracy", "Personal accuracy")
    for name in sys.argv[2:] or METHODS:
        point, metrics = tuned(name)
        rate, usual = point.pop("train.lr"), "its default" * (name in OTHER_VALUES)
        setting = ", ".join(f"`{key}={value}`" for key, value in point.items()) or usual
        row(f"`{name}`", rate, setting, *accuracies(metrics, name))
