"""The table and the plot of docs/performance.md. Arguments pick groups; none runs them all."""

import sys
from collections.abc import Callable
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from adapters import against_peft
from contenders import (
    ROOT,
    peak_memory_mb,
    with_fedlab,
    with_flwr_run,
    with_pfl,
    with_stock_flower,
    work_of,
)
from matplotlib.figure import Figure
from work import Outcome, plain_loop

from fedlab.base.process import tune_process
from fedlab.protocol.config import load_experiment

BASE = {
    "rounds": 100,
    "data": {"name": "synthetic", "features": 64, "classes": 10, "samples_per_client": 50},
    "clients": {"count": 1000, "per_round": 100},
    "model": {"name": "mlp", "hidden": [128]},
    "train": {"lr": 0.1, "batch_size": 10, "epochs": 1},
}
LENET = "data.name=fashion-mnist", "model.name=cnn", "model.hidden=[120, 84]", "train.lr=0.05"
LENET_ROUNDS = "rounds=20", "evaluate_every=20"
ACCURACY_TOLERANCE = 0.03  # cohorts and batches differ between programs

disagreements: list[str] = []


def experiment(*changes: str) -> Any:
    return load_experiment(BASE, changes)


def fastest(*contenders: Callable[[], Outcome], turns: int = 3) -> list[Outcome]:
    """They take turns, and each keeps its best: other load on the machine only ever slows."""
    outcomes = [[contender() for contender in contenders] for _ in range(turns)]
    return [max(own, key=lambda outcome: outcome.speed) for own in zip(*outcomes, strict=True)]


def row(title: str, ours: Outcome, against: str, theirs: Outcome, same_work: bool = True) -> None:
    accuracies = f"{ours.accuracy:.3f} / {theirs.accuracy:.3f}" if same_work else ""
    if same_work and abs(ours.accuracy - theirs.accuracy) > ACCURACY_TOLERANCE:
        disagreements.append(f"{title} against {against}")
    digits = 0 if theirs.speed > 10 else 2
    speeds = f"{ours.speed:,.{digits}f} | {against} | {theirs.speed:,.{digits}f}"
    print(
        f"| {title} | {speeds} | **{ours.speed / theirs.speed:.2f}** | {accuracies} |", flush=True
    )


def against_loop(title: str, *changes: str, turns: int = 2, learns: bool = True) -> None:
    chosen = experiment(*changes)
    loop = partial(plain_loop, work_of(chosen), chosen.rounds)
    ours, theirs = fastest(partial(with_fedlab, chosen), loop, turns=turns)
    row(title, ours, "plain loop", theirs, same_work=learns)


def simulators() -> None:
    base = experiment()
    work = work_of(base)
    local, loop, pfl = fastest(
        partial(with_fedlab, base),
        partial(plain_loop, work, 100),
        partial(with_pfl, work, 100),
        turns=2,
    )
    row("Base", local, "plain loop", loop)
    row("Base", local, "pfl", pfl)
    stock, under_flower = with_stock_flower(work, 100), with_flwr_run(base)
    on_ray = with_fedlab(base, engine="ray", workers=2)
    row("Base", local, "stock Flower, 2 cores", stock)
    row("Base, `flwr run`, 2 cores", under_flower, "stock Flower, 2 cores", stock)
    row("Base, `ray`, 2 workers", on_ray, "`local`", local)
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


def variants() -> None:
    against_loop("Log-normal client sizes (σ = 1)", "data.size_spread=1", "rounds=60")
    scaffold, fedavg = fastest(
        *(
            partial(with_fedlab, experiment(f"strategy.name={name}"))
            for name in ("scaffold", "fedavg")
        )
    )
    row("SCAFFOLD", scaffold, "fedlab's FedAvg", fedavg)


def models() -> None:
    against_loop("Linear", "model.name=linear", "rounds=40")
    wide = "data.features=784", "data.separation=8", "model.hidden=[200, 200]"
    against_loop("MLP 784-200-200-10", *wide, "rounds=20")
    against_loop("LeNet on Fashion-MNIST", *LENET, *LENET_ROUNDS, turns=1)
    for name in ("gmlvq", "lgmlvq", "rslvq"):
        against_loop(name.upper(), f"model.name={name}", "rounds=8", learns=False)
    few = "clients.per_round=8", "rounds=2", "evaluate_every=2", "data.test_fraction=0.02"
    digits = "data.name=digits", "clients.count=12"
    against_loop("ResNet-18 on digits", "model.name=resnet", *digits, *few, learns=False)
    with NamedTemporaryFile("w", suffix=".txt") as play:
        lines = "".join(f"{'to be or not to be ' * 4}\n" for _ in range(50))
        print(*(f"{speaker}:\n{lines}" for speaker in "ABCDEFGH"), sep="\n", file=play, flush=True)
        speeches = "data.name=shakespeare", f"data.path={play.name}", "clients.count=8"
        against_loop("Character LSTM", "model.name=lstm", *speeches, *few, learns=False)


def workers() -> None:
    lenet = experiment(*LENET, *LENET_ROUNDS)
    two, one = fastest(*(partial(with_fedlab, lenet, engine="ray", workers=n) for n in (2, 1)))
    row("LeNet, `ray`, 2 workers", two, "1 worker", one)


def scale() -> None:
    base, million = experiment(), experiment("clients.count=1000000")
    wide = experiment("clients.count=1000000", "clients.per_round=1000", "rounds=20")
    large, cohort, small = fastest(*(partial(with_fedlab, one) for one in (million, wide, base)))
    row("1,000,000 clients", large, "1,000 clients", small)
    row("1,000,000 clients, 1,000 a round", cohort, "100 a round", large, same_work=False)
    peaks = [peak_memory_mb(one) for one in (million, base)]
    print("\nPeak memory: {:.0f} MB with 1,000,000 clients, {:.0f} MB with 1,000.".format(*peaks))


def adapters() -> None:
    against_peft()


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


if __name__ == "__main__":
    tune_process(threads=1)  # the plain loop gets the same allocator settings as fedlab
    torch.manual_seed(0)
    print("| Work | fedlab | Against | Its speed | Ratio | Accuracies |\n" + "|---" * 6 + "|")
    for group in (simulators, variants, models, workers, scale, adapters):
        if group.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            group()
    if disagreements:
        sys.exit(f"These did not learn the same thing: {'; '.join(disagreements)}")
