"""The meta-Stackelberg defence. Its comparisons are in benchmarks/reproduce."""

import math
from functools import partial
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import SMALL, assert_same_models, federation, last_checkpoint, model_bytes, quadratic

import fedlab
from fedlab.core import InputError, Scene, Schema, Tensors
from fedlab.core.network import Network
from fedlab.protocol.config import load_experiment
from fedlab.strategies.aggregators.stackelberg import meta, reward
from fedlab.strategies.aggregators.stackelberg.actions import defend
from fedlab.strategies.aggregators.stackelberg.attackers import Attack, Attacker
from fedlab.strategies.aggregators.stackelberg.game import Game, Trigger
from fedlab.strategies.aggregators.stackelberg.meta import constant
from fedlab.strategies.aggregators.stackelberg.policy import Player
from fedlab.strategies.aggregators.stackelberg.repair import repaired
from fedlab.strategies.patches import patch
from fedlab.strategies.vectors import as_vector

CORNER = Trigger(patch((1, 4, 4), 2, "top-left"), 2)


def scene_of(shape, model, **train):
    experiment = load_experiment({"model": model, "train": {"lr": 0.5, "steps": 1} | train})
    schema = Schema("classification", ["a", "b", "c"], shape)
    return Scene(experiment, schema, Network(experiment.model, schema, experiment.strategy, 0))


def small_game(rounds=5, **train):
    """Images whose top half is blank, and whose class is the brightest of three pixels."""
    inputs = torch.randn(60, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    inputs[..., :2, :] = 0
    scene = scene_of((1, 4, 4), {"name": "linear"}, **train)
    return Game(scene, inputs, inputs[:, 0, 3, :3].argmax(1), 10, 4, rounds, 8)


def fixed(*actions):
    policy = constant(*actions).tolist()
    return {"aggregator": {"name": "meta-stackelberg", "policy": policy, "adapt_every": 0}}


def test_neutral_actions_are_unweighted_fedavg(run):
    neutral = {"name": "meta-stackelberg", "policy": [[0.0] * 5] * 6, "adapt_every": 0}
    plain = run(SMALL, "strategy.weighting=uniform")
    assert_same_models(run(SMALL, {"aggregator": neutral}), plain, 1e-6)


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([0.01, 0, 0, 0], [0, 1 / 3]),  # the two that are alike go
        ([0, 0.5, 0, 0], [0.24, 0.52]),
        ([0, 0, 0.4, 0], [4 / 3, 5 / 3]),
        ([0.01, 0, 1, 0], [0, 0]),
    ],
)
def test_each_action_does_what_it_says(actions, expected):
    updates = torch.tensor([[[3.0, 4], [6, 8], [1, 0], [0, 1], [-1, 0]]])
    found = defend(updates, torch.tensor([actions]), np.random.default_rng(0))
    assert found[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_reinforce_climbs_to_the_best_action():
    theta, rng, features = constant(0.2), np.random.default_rng(0), torch.eye(5)[[0] * 8]
    for _ in range(40):
        player = Player(theta)
        costs = [(player.act(features, rng)[:, 0] - 0.7) ** 2 for _ in range(10)]
        theta = theta + 0.02 * player.gradient(torch.stack([torch.zeros(8), *costs]).cumsum(0))
    assert theta[0, 0] == pytest.approx(0.7, abs=0.07)


def test_pretraining_against_every_type_gives_a_policy_to_reuse(run):
    kinds = list(get_args(Attacker))
    pretrain = {"iterations": 1, "attackers": kinds, "rounds": 2, "attacker_steps": 1}
    defence = {"aggregator": {"name": "meta-stackelberg", "adapt_every": 0}}
    trained = run(SMALL, defence, {"aggregator.pretrain": pretrain})
    (note,) = [text for text in trained.summary["notes"] if "aggregator.policy=" in text]
    reused = run(SMALL, defence, note[note.index("aggregator.policy=") :])
    assert_same_models(trained, reused, 1e-2)
    assert trained.metrics["defence_clip"] != run(SMALL, defence).metrics["defence_clip"]


def test_small_stakes_move_a_policy_less():
    player = Player(constant(0.5))
    actions = player.act(torch.eye(5)[[0] * 64], np.random.default_rng(0)).T
    small, large, huge = (
        player.gradient(torch.cat([0 * actions, stake * actions]))[0, 0].item()
        for stake in (1e-3, 10, 1e4)
    )
    assert huge == pytest.approx(large, rel=0.05) and large < 10 * small < 0


def test_neuron_clipping_holds_each_layer_to_its_own_range():
    scene, inputs = scene_of((5,), {"hidden": [7]}), torch.ones(2, 5)
    before = scene.network.initial
    after = repaired(before, torch.tensor([0.8, 0]), inputs, scene)
    for name, weight in before.items():
        bound = 0.5 * weight.square().mean().sqrt() if name.endswith("weight") else math.inf
        torch.testing.assert_close(after[name], weight.clamp(-bound, bound))
    assert not torch.equal(after["0.weight"], before["0.weight"])


def test_pruning_replaces_the_stillest_units_by_their_means():
    scene = scene_of((5,), {"hidden": [10]})
    module, inputs = (
        scene.network.module,
        torch.randn(40, 5, generator=torch.Generator().manual_seed(0)),
    )
    units = module[0](inputs).relu().detach()
    still = units.std(0).argsort()[:3]
    units[:, still] = units.mean(0)[still]
    expected = module[2](units)
    scene.network.load(repaired(scene.network.initial, torch.tensor([0, 0.35]), inputs, scene))
    torch.testing.assert_close(module(inputs), expected)
    assert (module[2].weight == 0).all(0).nonzero()[:, 0].tolist() == sorted(still.tolist())


def test_the_repaired_model_is_scored_and_saved_while_the_raw_one_trains_on(run):
    plain, pruned = run(SMALL, fixed(*[0.0] * 6)), run(SMALL, fixed(0, 0, 0, 0, 0, 1.0))
    raw = last_checkpoint(pruned).state["model"]
    torch.testing.assert_close(dict(raw), dict(last_checkpoint(plain).state["model"]))
    *_, last = (w for w in pruned.state_dict().values() if w.ndim == 2 and len(w) == 3)
    assert not last.any()
    experiment, schema = load_experiment(SMALL), Schema.load(pruned.folder)
    data = experiment.data.open(experiment.clients, 0, None)
    data.prepare(schema)
    rows, model = data.whole()[1].rows, experiment.model.build(schema.shape, 3)
    model.load_state_dict(pruned.state_dict())
    loss = pytest.approx(F.cross_entropy(model(rows.inputs), rows.targets).item())
    assert pruned.metrics["test_loss"] == pruned.history[-1]["test_loss"] == loss
    assert plain.metrics["test_loss"] != loss


def test_pruning_removes_a_backdoor_in_blank_pixels_from_the_reward():
    game = small_game()
    game.trigger = lambda rng: CORNER
    policies = torch.stack([constant(0, 0, 0, 0, 0, share) for share in (0.0, 0.5)])
    found = meta.outcomes(policies, "backdoor", constant(0.0), game, np.random.default_rng(0))
    assert found.defender[1] < found.defender[0] - 0.2
    assert found.attacker[1] > found.attacker[0] + 0.2


def test_the_players_losses_have_their_closed_forms():
    clean, triggered = torch.tensor(0.4), torch.tensor([3.0, 0.2, 5.0])
    assert reward.defender_loss(clean, triggered) == pytest.approx(0.1)
    assert reward.defender_loss(clean, triggered + 9) == pytest.approx(0.2 - math.log(3) / 2)
    found = [float(reward.attacker_loss(clean, triggered[1], share)) for share in (0, 0.5, 1)]
    assert found == pytest.approx([-0.4, -0.05, 0.3])


def planted(kind, game, actions=(0.0,) * 6):
    """The updates of four clients that plant a backdoor, and the median honest length."""
    w = as_vector(game.scene.network.initial)[None]
    honest, rng = game.train(w, 5, np.random.default_rng(1)), np.random.default_rng(0)
    attack = Attack(kind, honest, torch.tensor([actions]), rng)
    return attack.backdoor(partial(game.train, w, 4, rng, CORNER))[0], honest.norm(dim=2).median()


def test_a_backdoor_is_a_boosted_step_on_a_half_poisoned_batch():
    game = small_game()
    rows, module = np.random.default_rng(0).integers(60, size=16), game.scene.network.module
    x, y = game.inputs[rows], game.targets[rows]
    x, y = torch.cat([x, x.masked_fill(CORNER.mask, 3.0)]), torch.cat([y, torch.full_like(y, 2)])
    slopes = torch.autograd.grad(F.cross_entropy(module(x), y), [module.weight, module.bias])
    step = -0.5 * as_vector(Tensors(zip("wb", slopes, strict=True)))
    torch.testing.assert_close(planted("backdoor", game)[0][0], 2 * step)


def test_each_client_of_a_distributed_backdoor_teaches_one_pixel():
    updates, _ = planted("distributed-backdoor", small_game())
    taught = updates[:, :48].view(4, 3, 4, 4)[:, 2, :2].flatten(1) != 0
    assert taught.nonzero().tolist() == [[0, 0], [1, 1], [2, 4], [3, 5]]


def test_a_projected_backdoor_stays_as_short_as_an_honest_update():
    game = small_game(steps=2, lr=0.05)
    (projected, length), (free, _) = (planted(k, game) for k in ("projected-backdoor", "backdoor"))
    torch.testing.assert_close(projected.norm(dim=1), length.expand(4))
    assert (free.norm(dim=1) / 2 > length).all()


def test_a_learned_backdoor_sets_its_share_and_its_length():
    game = small_game()
    updates, length = planted("learned-backdoor", game, (0, 0, 0, 0.5, 0.75, 0))
    usual = planted("backdoor", game)[0]
    torch.testing.assert_close(updates, 3 * length * F.normalize(usual))


@pytest.mark.parametrize("kind", ["learned", "learned-backdoor", "learned-mixed"])
@pytest.mark.parametrize(("tries", "steps"), [(15, 0), (0, 6)])
def test_a_learned_attacker_improves_by_search_and_by_its_gradient(kind, tries, steps):
    game, theta, phi = small_game(rounds=3), constant(*[0.0] * 6), constant(*[0.05] * 6)
    pretraining = meta.Pretraining(attacker_tries=tries, attacker_steps=steps)
    better = pretraining.response(theta, kind, phi, game, np.random.default_rng(0))
    found = meta.outcomes(theta, kind, torch.stack([phi, better]), game, np.random.default_rng(1))
    assert found.attacker[1] < found.attacker[0] - 0.05


def test_adaptation_recovers_the_planted_trigger_and_resumes(run):
    attack = {"name": "backdoor", "target": 7, "fraction": 0.3, "scale": 3}
    defence = fixed(*[0.0] * 6)["aggregator"] | {"adapt_every": 4, "recovery": {"success": 0.8}}
    settings = {"model.name": "linear", "attack": attack, "aggregator": defence}, "clients.count=6"
    whole = run(*settings, "rounds=10")
    state = last_checkpoint(whole).state["transforms"]["aggregator"]
    weight, bias = (whole.state_dict()[name] for name in ("weight", "bias"))
    (trigger,) = state["triggers"]
    assert trigger[..., 6:, 6:].mean() > 1 and whole.history[8]["suspect_classes"] == 1
    classes = F.linear((state["inputs"] + trigger).flatten(1), weight, bias).argmax(1)
    assert (classes == 7).float().mean() > 0.5  # a tenth are sevens
    resumed = fedlab.resume(run(*settings, "rounds=6").folder, "rounds=10", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole)
    unaware = run(*settings, "rounds=10", {"aggregator.recovery.success": 1.0})
    assert whole.history[:8] == [
        line | dict.fromkeys(line.keys() & {"suspect_classes"}, 1) for line in unaware.history[:8]
    ]
    assert model_bytes(unaware) != model_bytes(whole)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pretrain": {"attackers": ["learned-mixed"]}}, "a backdoor needs classes"),
        ({"recovery": {}}, "a trigger leads to a class"),
        ({"recovery": {}, "adapt_every": 0}, "Set aggregator.adapt_every"),
    ],
)
def test_bad_settings_are_refused(run, settings, message):
    regression = federation(*[[quadratic(1, 1)] * 2] * 3)
    with pytest.raises(InputError, match=message):
        run(regression, {"aggregator": {"name": "meta-stackelberg"} | settings})
