"""TinyTrain against autograd on whole layers, plain loops, and measurements of real steps."""

from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import SMALL, assert_same_models, client_states, model_bytes
from papers import plain_loop
from safetensors.torch import load_file, save_file
from tiny_models import text_experiment, tiny
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils.flop_counter import FlopCounterMode

import fedlab
from fedlab.adapters.tinytrain import channels, costs
from fedlab.adapters.tinytrain.adapter import TinyTrain
from fedlab.adapters.tinytrain.fisher import Importance, importances
from fedlab.clients.training.plain import PlainTrainer
from fedlab.core import InputError, Model, RunError
from fedlab.protocol.config import load_experiment
from fedlab.protocol.run_folder import RunFolder
from fedlab.results.trained import TrainedModel


class Conv1D(nn.Module):
    """As in GPT-2."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(5, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, 5), self.weight).view(*x.shape[:-1], 6)


class Padding(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), weight=self.weight, stride=2)


class Net(Model):
    """For digits: four convolutions and two linear layers."""

    def build(self, shape, outputs):
        layers = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
        for _ in range(3):
            layers += [nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()]
        last = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 16), nn.Tanh()]
        return nn.Sequential(*layers, *last, nn.Linear(16, outputs))


DIGITS = {
    "rounds": 2,
    "data": {"name": "digits", "limit": 48},
    "clients": {"count": 3},
    "model": {"name": Net},
    "adapter": {"name": "tinytrain", "compute": 0.4},
    "train": {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1, "batch_size": 8},
}
CHAIN = SMALL | {"model": {"name": "mlp", "hidden": [8, 8, 8]}}
CHAIN["adapter"] = {"name": "tinytrain", "compute": 0.5}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def start(tmp_path):
    """A pretrained `Net`, and the setting that names its file."""
    module = Net().build((1, 8, 8), 10)
    module(torch.randn(16, 1, 8, 8))
    save_file(module.state_dict(), tmp_path / "net.safetensors")
    return module, f"model.weights={tmp_path / 'net.safetensors'}"


def choices(results):
    return {client: own["loop"]["choice"] for client, own in client_states(results).items()}


def notes(results):
    return " ".join(RunFolder(results.folder).read_summary()["notes"])


def changed_rows(before, after):
    return (before != after).reshape(len(before), -1).any(1).nonzero().flatten().tolist()


# The mechanism


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(5, 6), (3, 5)),
        (lambda: nn.Linear(5, 6, bias=False), (3, 2, 5)),
        (Conv1D, (3, 2, 5)),
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding="valid"), (3, 4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"), (3, 4, 5, 5)),
        (lambda: nn.Conv2d(6, 6, 3, groups=6, stride=2, padding=1), (3, 6, 6, 6)),
        (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2)), (3, 4, 5, 6)),
        (lambda: nn.Conv3d(2, 6, 2), (2, 3, 3, 3)),
        (lambda: Padding(4, 6, 3, bias=False), (3, 4, 6, 6)),
    ],
)
def test_channels_get_their_part_of_the_whole_gradient(make, shape):
    module, chosen = nn.Sequential(make(), nn.ReLU(inplace=True)), torch.tensor([0, 4, 5])
    x = torch.randn(shape, requires_grad=True)
    expected = torch.autograd.grad(module(x).square().sum(), [x, *module.parameters()])
    with channels.frozen(module, ["0"]), channels.training(module, {"0": chosen}) as parts:
        values = [part.values for part in parts.values()]
        found = torch.autograd.grad(module(x).square().sum(), [x, *values])
    weight = expected[1][:, chosen] if make is Conv1D else expected[1][chosen]
    torch.testing.assert_close(found, (expected[0], weight, *(g[chosen] for g in expected[2:])))


@pytest.mark.parametrize("rows_first", [True, False])
def test_fisher_information_is_the_formula_row_by_row(rows_first):
    module = nn.ModuleDict({"conv": nn.Conv1d(2, 3, 2), "linear": nn.Linear(3, 4)})
    x, y = torch.randn(7, 2, 6), torch.randint(4, (7,))

    def forward(rows):
        a = module.conv(x[rows])
        b = module.linear(a.tanh().mT if rows_first else a.tanh().permute(2, 0, 1))
        return a, b, F.cross_entropy(b.mean(int(rows_first)), y[rows])

    expected = [torch.zeros(3), torch.zeros(4)]
    for row in range(7):
        a, b, loss = forward([row])
        ga, gb = torch.autograd.grad(loss, [a, b])
        expected[0] += (a * ga).sum((0, 2)) ** 2 / 14
        expected[1] += (b * gb).sum((0, 1)) ** 2 / 14
    found = importances(module, [*module], lambda rows: forward(rows)[2], torch.arange(7), 3)
    torch.testing.assert_close([one.fisher.float() for one in found.values()], expected)
    costs = [(one.weights, one.multiplications) for one in found.values()]
    assert costs == [(12, 7 * 5 * 12), (12, 7 * 5 * 12)]


def test_layers_are_taken_by_score_while_they_fit_and_channels_by_fisher():
    fisher = torch.tensor([1.0, 4, 2, 3])
    layers = {
        "large": Importance(5 * fisher, 10, 1),
        "slow": Importance(4 * fisher, 1, 10),
        "best": Importance(fisher.flip(0), 1, 1),
        "last": Importance(fisher / 10, 1, 1),
    }
    prices = {"large": 2, "slow": 2, "best": 2, "last": 1}

    def choose(**settings):
        fits = lambda choice: sum(prices[name] for name in choice) <= 5  # noqa: E731
        choice = TinyTrain(channels=0.5, **settings).choose(layers, fits, np.random.default_rng(0))
        return {name: own.tolist() for name, own in choice.items()}

    assert choose() == {"best": [0, 2], "large": [1, 3], "last": [1, 3]}
    drawn = choose(channels_by="random")
    assert drawn.keys() == choose().keys() and drawn != choose()


def test_one_client_equals_a_plain_loop_that_puts_the_other_channels_back(run, start):
    module, weights = start
    settings = weights, "clients.count=1", "train.keep_optimizer=true"
    results, experiment = run(DIGITS, *settings), load_experiment(DIGITS, settings)
    choice, before = choices(results)[0], deepcopy(module.state_dict())
    assert len(choice) > 1
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1)

    def put_back(*_):
        for name, tensor in module.state_dict().items():
            if tensor.ndim and (layer := name.partition(".")[0]) != "13":
                chosen = choice.get(layer, [])
                before[name][chosen] = tensor[chosen]
                tensor.copy_(before[name])

    optimizer.register_step_post_hook(put_back)
    model = TrainedModel(RunFolder(results.folder), experiment)
    with prepared(experiment, model.schema):
        plain_loop(experiment, module.eval(), optimizer, F.cross_entropy)
    model.load(None)
    experiment.adapter.merge(model.network.module)
    merged = model.network.module.state_dict()
    torch.testing.assert_close(merged, module.state_dict(), rtol=0, atol=1e-5)


@contextmanager
def prepared(experiment, schema):
    """`plain_loop` opens the data itself, and a table must then be encoded."""
    kind = type(experiment.data)
    plain = kind.open

    def opened(*arguments):
        data = plain(*arguments)
        data.prepare(schema)
        return data

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "open", opened)
        yield


# The budgets


@pytest.fixture
def measured(monkeypatch):
    """For each descent: what PyTorch's own hooks and counter see of the real steps."""
    descents, take_steps = [], PlainTrainer._take_steps

    def watching(self, chunk, *arguments):
        module, saved = self._network.module, {}
        seen = SimpleNamespace(client=chunk.clients[0], memory=0, compute=0, forward=0, total=0)
        model = {t.untyped_storage().data_ptr() for t in (*module.parameters(), *module.buffers())}

        def save(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in model:
                saved[storage.data_ptr()] = storage
            return tensor.detach()

        def before_step(optimizer, *_):
            assert all(p.grad is None for p in optimizer.param_groups[0]["params"])

        def after_forward(*_):
            seen.forward = counter.get_total_flops() - seen.total

        def after_step(optimizer, *_):
            tensors = [p for group in optimizer.param_groups for p in group["params"]]
            state = [t for own in optimizer.state.values() for t in own.values()]
            held = sum(2 * p.nbytes for p in tensors) + sum(t.nbytes for t in state)
            seen.memory = max(seen.memory, (held + sum(s.nbytes() for s in saved.values())) / 1e6)
            backward = counter.get_total_flops() - seen.total - seen.forward
            seen.compute = max(seen.compute, backward / (2 * seen.forward))
            seen.total, seen.weights = counter.get_total_flops(), sum(p.numel() for p in tensors)
            saved.clear()

        with (
            torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
            FlopCounterMode(display=False) as counter,
            module.register_forward_hook(after_forward),
            before_each_step(before_step),
            after_each_step(after_step),
        ):
            descents.append(seen)
            return take_steps(self, chunk, *arguments)

    monkeypatch.setattr(PlainTrainer, "_take_steps", watching)
    return descents


def test_each_client_keeps_its_own_budgets_in_real_steps(run, measured):
    memory, compute = [0.04, 10, 10], [1, 0.2, 1]
    results = run(DIGITS, {"rounds": 1, "adapter.memory": memory, "adapter.compute": compute})
    states, chosen = client_states(results), choices(results)
    for seen in measured:
        assert seen.memory <= memory[seen.client] and seen.compute <= compute[seen.client]
        told = states[seen.client]["loop"]["metrics"]
        assert (seen.memory, seen.compute) == pytest.approx((told["memory"], told["compute"]))
    unbounded = next(seen for seen in measured if seen.client == 2)
    assert unbounded.memory > memory[0] and unbounded.compute > compute[1]
    assert chosen[0].keys() == {"11"} and chosen[1].keys() == {"7", "11"} and len(chosen[2]) == 5


def test_a_step_costs_what_its_closed_form_says(run, measured):
    """6 → 8 → 8 → 8 → 3, of which two channels of the middle layer and the head train."""
    settings = "train.optimizer=adam", "clients.per_round=1", "rounds=1", "data.size_spread=0"
    run(CHAIN, *settings, {"adapter.targets": "2"})
    (seen,) = measured
    assert seen.weights == 2 * 9 + 3 * 9
    backward = 2 * 8 + 8 * 8 + 2 * 8 * 3  # its gradient, the way back, and both for the head
    assert seen.compute == pytest.approx(backward / (2 * (6 * 8 + 64 + 64 + 8 * 3)))
    saved = 5 * (3 * 8 * 4 + 3 * 4 + 8)  # three activations, the loss's input and the targets
    assert seen.memory * 1e6 == pytest.approx(4 * 4 * seen.weights + 4 * 4 + saved)


def test_operations_of_grouped_convolutions_and_attention_count_as_in_plain_products():
    def operations(function, *shapes):
        tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with costs.counter() as counter:
            function(*tensors).sum().backward()
        return counter.get_total_flops()

    grouped = operations(lambda x, w: F.conv2d(x, w, groups=2), (3, 4, 5, 5), (6, 2, 3, 3))
    assert grouped == 2 * operations(F.conv2d, (3, 2, 5, 5), (3, 2, 3, 3))
    shapes = [(2, 3, 5, 4)] * 3
    plain = operations(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *shapes)
    assert operations(F.scaled_dot_product_attention, *shapes) == plain * 7 / 6  # one is redone


def test_layers_that_no_budget_reaches_are_neither_sent_nor_stored(run):
    def layers(*settings):
        results = run(DIGITS, "rounds=1", *settings)
        weights = results.state_dict()
        assert results.history[0]["bytes_up"] < 3 * sum(t.nbytes for t in weights.values()) + 300
        return {name.partition(".")[0] for name in weights}

    assert layers("adapter.compute=0.25") == {"5", "7", "11", "13"}
    wide = "model.name=mlp", "model.hidden=[512,8,8]", "adapter.compute=1"
    assert layers(*wide, "adapter.memory=0.05") == {"2", "4", "6"}


def test_budgets_that_are_too_small_are_refused_or_told(run):
    with pytest.raises(InputError, match=r"no layer fits the budgets\. '11' needs at least"):
        run(DIGITS, "adapter.compute=0.001")
    with pytest.raises(InputError, match=r"adapter\.memory: the head alone needs over 0\.0027"):
        run(DIGITS, "adapter.memory=[1,0.001]")
    with pytest.raises(RunError, match=r"the head alone needs 0\.0036.* lower train\.batch_size"):
        run(DIGITS, "adapter.memory=[1,0.003]")
    results = run(DIGITS, "adapter.memory=[1,0.005]", "rounds=1")
    assert "only the head, as no layer that the loss depends on fits in" in notes(results)
    assert [bool(choice) for choice in choices(results).values()] == [True, False, True]


# In a federation


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold", "feddyn"])
def test_entries_that_no_client_chose_keep_their_bits(run, start, strategy):
    module, weights = start
    results = run(DIGITS, weights, f"strategy.name={strategy}", "adapter.compute=[0.4,0.2]")
    for name, tensor in results.state_dict().items():
        layer = name.partition(".")[0]
        chosen = {int(c) for choice in choices(results).values() for c in choice.get(layer, [])}
        expected = range(10) if layer == "13" else sorted(chosen)
        assert changed_rows(module.state_dict()[name], tensor) == [*expected]


def test_the_server_counts_a_channel_that_a_client_left_alone_as_no_change(run, start):
    module, weights = start
    settings = weights, "rounds=1", "adapter.channels_by=random"
    together, apart = run(DIGITS, *settings), run(DIGITS, *settings, "strategy.name=local")
    own = [state["model"] for state in client_states(apart).values()]
    for model, choice in zip(own, choices(apart).values(), strict=True):
        assert changed_rows(module[11].weight, model["11.weight"]) == choice["11"].tolist()
    assert len({tuple(choice["11"].tolist()) for choice in choices(apart).values()}) == 3
    mean = (own[0] + own[1] + own[2]) / 3
    torch.testing.assert_close(together.state_dict(), dict(mean))


@pytest.mark.parametrize(
    "settings",
    [
        "strategy.name=scaffold train.clip_norm=0.5 train.accumulate=2",
        "strategy.name=fedprox strategy.mu=1 train.momentum=0.5",
        "strategy.name=ditto",
        "strategy.name=fedrep",
        "strategy.name=fedbabu",
    ],
)
def test_without_limits_it_is_full_fine_tuning(run, settings):
    full = run({key: CHAIN[key] for key in SMALL}, *settings.split())
    sparse = run(CHAIN, *settings.split(), "adapter.channels=1", "adapter.compute=1")
    torch.testing.assert_close(sparse.state_dict(), full.state_dict())
    assert sparse.metrics["test_loss"] == pytest.approx(full.metrics["test_loss"], abs=1e-5)


def test_it_resumes_exactly_and_chooses_once_after_the_head_has_trained(run):
    settings = "adapter.head_rounds=1", "train.keep_optimizer=true", "adapter.channels_by=random"
    whole, part = run(DIGITS, *settings, "rounds=3"), run(DIGITS, *settings, "rounds=1")
    assert "only the head trains" in notes(part)
    assert all(state["loop"] is None for state in client_states(part).values())
    first = choices(fedlab.resume(part.folder, "rounds=2", quiet=True))
    assert model_bytes(fedlab.resume(part.folder, "rounds=3", quiet=True)) == model_bytes(whole)
    torch.testing.assert_close(first, choices(whole))


def test_a_model_without_a_head_trains_its_layers_alone(run):
    results = run(CHAIN, "adapter.head=[]", "rounds=1")
    assert all(choices(results).values())


def test_secure_aggregation_gives_the_plain_mean(run):
    masked = run(CHAIN, "rounds=1", "secure_aggregation.name=bonawitz")
    assert_same_models(masked, run(CHAIN, "rounds=1"), 1e-3)


def test_client_level_privacy_withholds_the_costs(run):
    results = run(CHAIN, "privacy.name=central", "privacy.noise_multiplier=1", "privacy.clip=1")
    assert "epsilon" in results.metrics and "train_memory" not in results.metrics


def own_loop(model, loader):
    raise AssertionError("it must be refused")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"privacy": {"name": "dp-sgd", "noise_multiplier": 1, "clip": 1}},
            "reads all of a client's rows",
        ),
        ({"train.function": own_loop}, "computes its own loss"),
        ({"train.optimizer": "lbfgs"}, "as LBFGS does"),
        ({"model.layerdrop": 0.5}, "which blocks run"),
        ({"strategy.name": "fedsam"}, "one gradient of the task's loss"),
        ({"strategy.name": "fedala"}, "only the local steps"),
        ({"model": {"name": "mlp", "hidden": []}}, "no linear layer or convolution outside"),
        ({"adapter.targets": "1"}, "among adapter.targets"),
        ({"adapter.head": [], "adapter.head_rounds": 1}, "no head that trains"),
    ],
)
def test_what_cannot_keep_the_budgets_is_refused(run, changes, reason):
    with pytest.raises(InputError, match=reason):
        run(CHAIN, changes)


# Pretrained models


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_texts_of_any_length_stay_within_the_memory(run, tmp_path, measured, kind):
    changes = {"adapter.name": "tinytrain", "adapter.compute": 0.25, "adapter.memory": 0.2}
    results = run(text_experiment(tmp_path, kind, rounds=1, **changes))
    states = client_states(results)
    for seen in measured:
        told = states[seen.client]["loop"]["metrics"]["memory"]
        assert told / 2 < seen.memory <= told <= 0.2
    assert all(choices(results).values())
    early = "0.attention.self", "0.attn.c_attn", "embeddings", "wte"
    assert not any(part in name for name in results.state_dict() for part in early)
    exported = fedlab.export(results.folder, tmp_path / "merged", merge=True)
    merged, trained = load_file(exported / "model.safetensors"), results.state_dict()
    torch.testing.assert_close({name: merged[name] for name in trained}, dict(trained))


def test_the_built_in_experiment_changes_only_chosen_channels_of_a_timm_model(run):
    results = run("tinytrain", f"model.id={tiny('timm')}", "rounds=2", "data.limit=40")
    base, chosen = load_file(f"{tiny('timm')}/model.safetensors"), choices(results).values()
    assert all(chosen)
    for name, tensor in results.state_dict().items():
        if not name.startswith("fc."):
            layer = name.rpartition(".")[0]
            allowed = {int(c) for choice in chosen for c in choice.get(layer, [])}
            assert changed_rows(base[name], tensor) == sorted(allowed)
