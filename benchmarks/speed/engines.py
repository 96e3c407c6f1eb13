"""Simulators, engines and populations, by the wall clock. fedlab's evaluation is on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import networks
from cases import MODELS
from contenders import ROOT, in_turns, whole_run, with_flwr_run, with_stock_flower
from copying import work_of
from matplotlib.figure import Figure
from table import Table
from work import Outcome

from fedlab.core import SupervisedExperiment
from fedlab.protocol.config import load_experiment

BASE = {
    "rounds": 100,
    "device": "cpu",
    "data": {"name": "synthetic", "features": 64, "classes": 10, "samples_per_client": 50},
    "clients": {"count": 1000, "per_round": 100},
    "model": {"name": "mlp", "hidden": [128]},
    "train": {"lr": 0.1, "batch_size": 10, "epochs": 1},
}


def experiment(*changes: str) -> SupervisedExperiment:
    return load_experiment(BASE, changes)


def fastest(*contenders: Callable[[], Outcome], turns: int = 3) -> list[Outcome]:
    """They take turns, and each keeps its best: other load on the machine only ever slows."""
    outcomes = [[contender() for contender in contenders] for _ in range(turns)]
    return [max(own, key=lambda outcome: outcome.speed) for own in zip(*outcomes, strict=True)]


def simulators(table: Table) -> None:
    base = experiment()
    work = work_of(base, partial(networks.perceptron, 64, 128, 10))
    (local,) = fastest(partial(whole_run, base))
    loop, pfl = in_turns(base, work, "loop", "pfl", wall=True)
    table.comparison("Base", local, "plain loop", loop, work)
    table.comparison("Base", local, "pfl", pfl, work)
    stock, under_flower = with_stock_flower(work), with_flwr_run(base)
    on_ray = whole_run(base, engine="ray", workers=2)
    table.comparison("Base", local, "stock Flower, 2 cores", stock, work)
    table.comparison(
        "Base, `flwr run`, 2 cores", under_flower, "stock Flower, 2 cores", stock, work
    )
    table.comparison("Base, `ray`, 2 workers", on_ray, "`local`", local, work)
    plot(
        {
            "fedlab, ray (2 cores)": on_ray,
            "fedlab, local": local,
            "fedlab, flwr run (2 cores)": under_flower,
            "plain PyTorch loop": loop,
            "pfl 0.6.0": pfl,
            "stock Flower (2 cores)": stock,
        }
    )


def strategies(table: Table) -> None:
    runs = (partial(whole_run, experiment(f"strategy.name={n}")) for n in ("scaffold", "fedavg"))
    scaffold, fedavg = fastest(*runs)
    table.comparison("SCAFFOLD", scaffold, "fedlab's FedAvg", fedavg, None)


def workers(table: Table) -> None:
    case = replace(MODELS["lenet"], rounds=10, clients=200, per_round=100, lr=0.005)
    with TemporaryDirectory() as folder:
        lenet = case.experiment(Path(folder))
        two, one = fastest(*(partial(whole_run, lenet, engine="ray", workers=n) for n in (2, 1)))
        table.comparison("LeNet, `ray`, 2 workers", two, "1 worker", one, work_of(lenet, case.twin))


def scale(table: Table) -> None:
    base, million = experiment(), experiment("clients.count=1000000")
    wide = experiment("clients.count=1000000", "clients.per_round=1000", "rounds=20")
    large, cohort, small = fastest(*(partial(whole_run, one) for one in (million, wide, base)))
    table.comparison("1,000,000 clients", large, "1,000 clients", small, None)
    table.comparison("1,000,000 clients, 1,000 a round", cohort, "100 a round", large, None)
    peaks = [in_turns(one, None, "fedlab", wall=True)[0].peak_mb for one in (million, base)]
    print("\nPeak memory: {:.0f} MB with 1,000,000 clients, {:.0f} MB with 1,000.".format(*peaks))


def plot(outcomes: dict[str, Outcome]) -> None:
    ranked = sorted(outcomes.items(), key=lambda pair: pair[1].speed)
    names, speeds = [name for name, _ in ranked], [outcome.speed for _, outcome in ranked]
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if name.startswith("fedlab") else "#9ca3af" for name in names]
    axes.bar_label(axes.barh(names, speeds, color=colours), fmt="{:,.0f}", padding=3)
    axes.set(xlabel="client updates per second", xlim=(0, 1.12 * speeds[-1]))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/performance.png", dpi=110)
