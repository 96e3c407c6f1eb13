"""The supervised contrastive loss, against its formula and a plain training loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from contracts import sound
from kit import SMALL, assert_same_models, federation, model_bytes
from tiny_models import text_experiment
from torch import nn

from fedlab.core import InputError, Rows, seeded_torch
from fedlab.losses.supervised_contrastive import SupervisedContrastive

ON = {"penalty.name": "supervised-contrastive"}


def by_formula(vectors, labels, temperature):
    z, total = [vector / vector.norm() for vector in vectors], 0
    for i, label in enumerate(labels):
        others = [k for k in range(len(z)) if k != i]
        partners = [j for j in others if labels[j] == label]
        below = sum((z[i] @ z[k] / temperature).exp() for k in others)
        for j in partners:
            total -= ((z[i] @ z[j] / temperature).exp() / below).log() / len(partners)
    return total / len(z)


def value_and_slope(vectors, labels, temperature=0.3):
    vectors = vectors.clone().requires_grad_()
    loss = SupervisedContrastive(temperature=temperature)
    value = loss.value(vectors, Rows(vectors, torch.tensor(labels)), {})
    return value.detach(), torch.autograd.grad(value, vectors)[0]


def drawn(*shape):
    with seeded_torch(0, "vectors"):
        return torch.randn(shape)


@pytest.mark.parametrize("labels", [[0, 1, 0, 2, 1, 0, 0], [0, 0, 1], [1, 1, 1, 1]])
@pytest.mark.parametrize("temperature", [0.1, 0.7])
def test_it_is_the_formula(labels, temperature):
    vectors = drawn(len(labels), 5)
    slope, value = torch.func.grad_and_value(by_formula)(vectors.double(), labels, temperature)
    found = value_and_slope(vectors, labels, temperature)
    torch.testing.assert_close(found, (value.float(), slope.float()))


def test_two_classes_at_opposite_poles():
    vectors = torch.tensor([[2.0, 0], [5, 0], [-1, 0], [-3, 0]])
    value = value_and_slope(vectors, [0, 0, 1, 1], 0.5)[0]
    assert value.item() == pytest.approx(math.log(1 + 2 * math.exp(-4)), rel=1e-4)


@pytest.mark.parametrize("labels", [[0], [0, 0], [0, 1], [0, 1, 2]])
def test_a_batch_with_nothing_to_contrast_adds_nothing(labels):
    value, slope = value_and_slope(drawn(len(labels), 5), labels)
    assert value == 0 and not slope.any()


def test_a_zero_vector_and_a_low_temperature_stay_finite():
    vectors = drawn(4, 5) * torch.tensor([[0.0], [1], [1], [1]])
    assert all(part.isfinite().all() for part in value_and_slope(vectors, [0, 0, 1, 1], 1e-4))


def test_mixed_precision_does_not_round_the_similarities():
    with torch.autocast("cpu", torch.bfloat16):
        mixed = value_and_slope(drawn(4, 5), [0, 0, 1, 1])[0]
    assert mixed == value_and_slope(drawn(4, 5), [0, 0, 1, 1])[0]


class HeadFirst(nn.Module):
    """The layer that is defined last is not the one that is called last."""

    def __init__(self, frozen: bool = False):
        super().__init__()
        with seeded_torch(1, "weights"):
            self.head, self.body = nn.Linear(4, 3), nn.Linear(2, 4).requires_grad_(not frozen)
        self.spare = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.head(self.body(x).tanh())


X, Y = drawn(12, 2), torch.tensor([0, 1, 2, 0, 0, 1, 2, 2, 1, 0, 1, 1])


def on_rows(*sizes):
    rows = torch.cat([X, Y[:, None]], 1).split(sizes)
    train = {"lr": 0.5, "batch_size": 0, "steps": 2}
    experiment = federation(*(part.tolist() for part in rows), model=HeadFirst)
    experiment["data"]["task"] = "classification"
    return experiment | {"rounds": 1, "train": train}


def plain_loop(x, y):
    net = HeadFirst()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        contrast = by_formula(net.body(x).tanh(), y.tolist(), 0.3)
        (F.cross_entropy(net(x), y) + 2 * contrast).backward()
        optimizer.step()
    return net.state_dict()


@pytest.mark.parametrize("sizes", [(12,), (7, 4, 1)])
def test_each_client_is_a_plain_loop(run, sizes):
    found = run(on_rows(*sizes), ON, "penalty.strength=2").state_dict()
    own = [*map(plain_loop, X.split(sizes), Y.split(sizes))]
    for name, tensor in found.items():
        mean = sum(size / 12 * one[name] for size, one in zip(sizes, own, strict=True))
        torch.testing.assert_close(tensor, mean)


@pytest.mark.parametrize("strategy", ["moon", "fedntd"])
def test_a_strategy_that_runs_other_weights_does_not_replace_the_representation(run, strategy):
    off = {"moon": "strategy.mu=0", "fedntd": "strategy.beta=0"}[strategy]
    assert_same_models(run(SMALL, ON), run(SMALL, ON, f"strategy.name={strategy}", off), 1e-5)


def test_it_sends_nothing_more_and_so_works_under_masks(run):
    plain, penalized = run(SMALL), run(SMALL, ON)
    for key in ("bytes_up", "bytes_down"):
        assert [line[key] for line in plain.history] == [line[key] for line in penalized.history]
    assert_same_models(penalized, run(SMALL, ON, "secure_aggregation.name=bonawitz"), 1e-3)


def test_it_works_under_client_level_privacy_at_the_same_epsilon(run):
    private = SMALL, {"privacy": {"name": "central", "clip": 1.0, "noise_multiplier": 1.0}}
    plain, penalized = run(*private), sound(run(*private, ON))
    assert penalized.metrics["epsilon"] == plain.metrics["epsilon"]
    assert model_bytes(penalized) != model_bytes(plain)


def test_it_trains_a_cnn(run):
    images = SMALL, "data.features=16", {"model": {"name": "cnn", "channels": [2], "hidden": []}}
    assert model_bytes(sound(run(*images, ON))) != model_bytes(run(*images, "train.trainer=plain"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (
            (SMALL, {"privacy": {"name": "dp-sgd", "noise_multiplier": 1.0}}),
            "clips the task's gradients",
        ),
        ((on_rows(12), "data.task=regression", "model.name=mlp"), "regression"),
        ((on_rows(12), "model.frozen=true"), "nothing before that layer trains"),
        ((on_rows(12), "model.name=linear"), "nothing before that layer trains"),
        ((on_rows(12), "model.name=rslvq"), "the model calls none"),
        ((SMALL, "penalty.scope=global"), "penalty.scope"),
    ],
)
def test_it_is_refused_where_it_cannot_work(run, settings, reason):
    with pytest.raises(InputError, match=reason):
        run(*settings, ON)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_it_trains_an_adapter_but_is_refused_for_a_head_alone(run, tmp_path, kind):
    lora = text_experiment(tmp_path, kind, rounds=1)
    assert model_bytes(sound(run(lora, ON))) != model_bytes(run(lora))
    with pytest.raises(InputError, match="nothing before that layer trains"):
        run(lora, ON, "adapter.name=head")
