"""What each faulty client sends or trains on."""

import numpy as np
import pytest
import torch
from kit import SMALL, federation, quadratic, weight

from fedlab.core import InputError, Scene, Schema
from fedlab.core.network import Network
from fedlab.core.transform import Uploads
from fedlab.data.rows import Pool, Rows
from fedlab.protocol.config import load_experiment

# One step of rate 1 takes each client from 0 to its centre. Client 0 is faulty.
CENTRES = federation(*([quadratic(1, c)] * n for c, n in [(1, 1), (2, 2), (4, 3), (9, 4)])) | {
    "rounds": 1,
    "train": {"lr": 1.0, "batch_size": 0},
}
HONEST = 4 + 12 + 36


@pytest.mark.parametrize(
    ("attack", "total"),
    [
        ({"name": "sign-flip", "scale": 4}, HONEST - 4),
        ({"name": "sign-flip", "clients": [3]}, 1 + 4 + 12 - 36),
        ({"name": "sign-flip", "start": 2}, HONEST + 1),
        ({"name": "sign-flip", "fraction": 0.0}, HONEST + 1),
        ({"name": "boost"}, HONEST + 10),
        ({"name": "ipm", "scale": 2}, HONEST - 2 * HONEST / 9),
        ({"name": "ipm", "scale": 2, "fraction": 1.0}, -2 * (HONEST + 1)),
        ({"name": "label-flip"}, HONEST - 1),
    ],
)
def test_an_attack_moves_the_mean_by_its_formula(run, attack, total):
    assert weight(run(CENTRES, {"attack": attack})) == pytest.approx(total / 10, rel=1e-5)


def poisoned(attack, task, targets, observed=None, client=0):
    """The rows of a faulty and an honest client, who share the same three images."""
    experiment = load_experiment(SMALL, [{"attack": attack}])
    schema = Schema(task, ["a", "b", "c"], (1, 4, 4))
    scene = Scene(experiment, schema, Network(experiment.model, schema, experiment.strategy, 0))
    rows = Rows(torch.zeros(3, 1, 4, 4), targets.clone(), observed)
    pool = Pool(rows, np.arange(3), np.array([0, 0]), np.array([3, 3]))
    altered = experiment.attack.rows(pool, Uploads(scene, [client, 5], 1, None))
    faulty, honest = (altered.rows.take(torch.arange(3) + start) for start in altered.starts)
    assert torch.equal(rows.targets, targets) and honest.targets.tolist() == targets.tolist()
    assert not honest.inputs.any() and not rows.inputs.any()
    return faulty


def test_label_flip_reverses_classes_labels_and_rewards():
    flip, labels = {"name": "label-flip"}, torch.eye(3, dtype=torch.bool)
    assert poisoned(flip, "classification", torch.tensor([0, 1, 2])).targets.tolist() == [2, 1, 0]
    assert poisoned(flip, "multilabel", labels).targets.tolist() == (~labels).tolist()
    rewards = poisoned(flip, "regression", torch.tensor([[0.0], [1], [1]]), torch.arange(3))
    assert rewards.targets.flatten().tolist() == [1, 0, 0]


def test_a_backdoor_patches_a_corner_and_sets_the_target():
    backdoor = {"name": "backdoor", "poisoned": 1.0, "target": "b"}
    rows = poisoned(backdoor, "classification", torch.tensor([0, 1, 2]))
    assert rows.targets.tolist() == [1, 1, 1]
    assert (rows.inputs[..., 2:, 2:] == 3).all() and rows.inputs.sum() == 3 * 4 * 3
    assert poisoned(backdoor, "multilabel", torch.eye(3)).targets.sum(0).tolist() == [1, 3, 1]
    log = poisoned(backdoor, "multilabel", torch.zeros(3, 1), torch.arange(3))
    assert log.observed.tolist() == log.targets.flatten().tolist() == [1, 1, 1]


def test_the_pieces_of_a_distributed_backdoor_make_up_the_patch():
    def pixels(clients):
        attack = {"name": "backdoor", "poisoned": 1.0, "pieces": 2, "clients": clients}
        return poisoned(attack, "classification", torch.arange(3), client=2).inputs[0, 0].nonzero()

    assert pixels([2, 4]).tolist() == [[2, 2], [2, 3]]
    assert pixels([0, 2]).tolist() == [[3, 2], [3, 3]]


def test_a_projected_backdoor_is_shortened_to_its_radius(run):
    def step(*changes):
        attack = "attack.name=backdoor", "attack.fraction=1", "clients.count=1", "rounds=1"
        results = run(SMALL, "clients.per_round=1", *attack, *changes)
        experiment, schema = load_experiment(SMALL), Schema.load(results.folder)
        start = Network(experiment.model, schema, experiment.strategy, 0).initial
        return torch.cat([(results.state_dict()[n] - w).flatten() for n, w in start.items()])

    free = step()
    torch.testing.assert_close(step("attack.radius=100"), free)
    torch.testing.assert_close(
        step("attack.radius=0.01", "attack.scale=5"), free / free.norm() / 100
    )


def test_the_success_rate_counts_patched_rows_of_other_classes(run):
    result = run(SMALL, "attack.name=backdoor", "attack.value=0.7", "attack.fraction=0.5")
    experiment, schema = load_experiment(SMALL), Schema.load(result.folder)
    data = experiment.data.open(experiment.clients, 0, None)
    data.prepare(schema)
    rows, model = data.whole()[1].rows, experiment.model.build(schema.shape, 3)
    model.load_state_dict(result.state_dict())
    patched = rows.inputs[rows.targets != 0].clone()
    patched[:, -4:] = 0.7
    expected = (model(patched).argmax(1) == 0).float().mean().item()
    assert result.metrics["backdoor_success"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ({"name": "boost", "clients": [6]}, "there is no client 6"),
        ({"name": "boost", "clients": [1], "fraction": 0.5}, "Set only one"),
        ({"name": "backdoor", "target": 7}, "there is no class '7'"),
        ({"name": "backdoor", "pieces": 5, "fraction": 1.0}, "too small for 5 pieces"),
        ({"name": "backdoor", "pieces": 2}, "each piece needs a faulty client"),
    ],
)
def test_bad_settings_are_refused(run, attack, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, {"attack": attack})
