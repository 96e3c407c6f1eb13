"""The figures of docs/methods/meta-stackelberg.md."""

import tempfile
from itertools import product

import numpy as np
import torch
from _common import header, over_seeds, row, spread
from torch import Tensor

import fedlab
from fedlab.core import Scene, Schema
from fedlab.core.network import Network
from fedlab.protocol.config import load_experiment, to_raw
from fedlab.strategies.aggregators.stackelberg import meta
from fedlab.strategies.aggregators.stackelberg.game import Game
from fedlab.testing.runs import last_checkpoint

EXPERIMENT = load_experiment("meta-stackelberg")
FIXED = [(*own, 0.0, 0.0, 0.0) for own in product((0.0, 0.1), (0.0, 0.3, 0.5), (0.0, 0.5, 1.0))]
ATTACKS = [(*own, 0, 0, 0) for own in product((0.0, 0.1, 0.3, 1.0), (0.0, 0.3, 1.0), (0.0, 0.5))]


def pretrained() -> tuple[Tensor, Game]:
    with tempfile.TemporaryDirectory() as out:
        results = fedlab.run("meta-stackelberg", "rounds=1", out=out, quiet=True)
        state = last_checkpoint(results).state["transforms"]["aggregator"]
        schema = Schema.load(results.folder)
    network = Network(EXPERIMENT.model, schema, EXPERIMENT.strategy, EXPERIMENT.seed)
    return state["theta"], EXPERIMENT.aggregator.game(Scene(EXPERIMENT, schema, network), state)


def losses(theta: Tensor, kind: str, phi: Tensor, game: Game, seed: int = 0) -> Tensor:
    """Each episode's mean loss over its rounds, without exploration."""
    return meta.outcomes(theta, kind, phi, game, np.random.default_rng(seed)).defender


def worst_loss(theta: Tensor, game: Game, steps: int = 0) -> float:
    """Against the best attack of a grid, which then takes this many steps of REINFORCE."""
    grid = torch.stack([meta.constant(*attack) for attack in ATTACKS])
    tried, rng = [grid[losses(theta, "learned", grid, game).argmax()]], np.random.default_rng(1)
    for _ in range(steps):
        tried.append(
            tried[-1] + 0.05 * meta.attacker_gradient(theta, "learned", tried[-1], game, rng)
        )
    return float(losses(theta, "learned", torch.stack(tried), game).max())


def against_a_best_response(theta: Tensor, game: Game) -> None:
    best = min(FIXED, key=lambda actions: worst_loss(meta.constant(*actions), game))
    header("Defender", "Mean loss against its best-responding attacker")
    row("Pretrained policy", f"{worst_loss(theta, game, 15):.3f}")
    row(f"Best fixed action {best}", f"{worst_loss(meta.constant(*best), game, 15):.3f}")


def adaptation(theta: Tensor, game: Game) -> None:
    header("Mean loss under sign flip, after steps of adaptation", 0, 1, 2, 3, 4, 5)
    phi = meta.first_attacker()
    for title in ("From the pretrained policy", "From random policies"):
        curves = []
        for seed in range(3):
            rng = np.random.default_rng(seed)
            random = torch.from_numpy(rng.normal(0, 0.1, theta.shape)).float()
            random += meta.constant(*rng.random(len(theta)).tolist())
            own = theta if "pretrained" in title else random
            curves.append([float(losses(own, "sign-flip", phi, game))])
            for _ in range(5):
                own = own + 0.05 * meta.defender_gradient(own, "sign-flip", phi, game, rng)
                curves[-1].append(float(losses(own, "sign-flip", phi, game)))
        row(title, *(f"{loss:.3f}" for loss in np.mean(curves, 0)))


def real_runs(theta: Tensor) -> None:
    base = to_raw(EXPERIMENT) | {"evaluate_every": 30}
    attack, defence = base.pop("attack"), base.pop("aggregator") | {"pretrain": {}}
    attacks = {"none": {}, "sign-flip × 4": {"attack": attack}, "ipm": {"attack.name": "ipm"}}
    header("test_accuracy", *attacks)
    for title, changes in {
        "FedAvg": {},
        "Median": {"aggregator.name": "median"},
        "Untrained policy": {"aggregator": defence},
        "Pretrained policy": {"aggregator": defence | {"policy": theta.tolist()}},
    }.items():
        runs = (over_seeds(base, changes, one, seeds=range(3)) for one in attacks.values())
        row(title, *(spread(results, "test_accuracy") for results in runs))


if __name__ == "__main__":
    torch.set_num_threads(1)
    policy, simulator = pretrained()
    print(policy)
    real_runs(policy)
    against_a_best_response(policy, simulator)
    adaptation(policy, simulator)
