"""PyTorch data sets: in memory, lazy, and one for each client."""

import gc
import json
import random
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import assert_same_models, model_bytes
from processes import call
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fedlab
from fedlab.core import InputError, Node, generator, seeded_torch
from fedlab.data.census import agree_on_schema
from fedlab.datasets.items import Layout, collate
from fedlab.protocol.config import load_experiment
from fedlab.report.partition import count_classes
from fedlab.results.evaluation import evaluate

with seeded_torch(0, "items"):
    X, IDS = torch.randn(60, 4), torch.randint(1, 12, (60, 6))
Y = (X[:, 0] > 0).long()
QUIET_DP = {"name": "dp-sgd", "noise_multiplier": 1e-4, "clip": 9.0, "batch_fraction": 0.5}
BRIEF = {"rounds": 2, "clients.count": 3, "train.batch_size": 8, "model.name": "linear"}


def opened(data, count=2, node=None, shards=1, **clients):
    experiment = load_experiment({"data": data, "clients": {"count": count, **clients}})
    found = experiment.data.open(experiment.clients, 0, node or Node({}, True))
    schema = agree_on_schema([found.census(range(n, count, shards)) for n in range(shards)])
    found.prepare(schema)
    return found, schema


def batch_of(pool):
    return pool.rows.take(torch.from_numpy(pool.row_numbers()))


def notes(results):
    return " ".join(results.summary["notes"])


class Noisy(Dataset):
    """Each of the three generators draws one input."""

    def __init__(self, client=0, size=20):
        self.client, self.size = client, size

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        return torch.tensor([i % 2 + self.client / 9, *draws]), i % 2


def noisy(client):
    return Noisy(client, 20 + client), Noisy(client, 5)


@pytest.mark.parametrize(
    "data", [{"clients": noisy}, {"dataset": Noisy, "lazy": True}], ids=["by-client", "lazy"]
)
def test_draws_repeat_on_resume_and_on_other_workers(run, data):
    whole = run({"data": data}, BRIEF)
    resumed = fedlab.resume(run({"data": data}, BRIEF, "rounds=1").folder, "rounds=2", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole) and resumed.metrics == whole.metrics
    spread = run({"data": data}, BRIEF, workers=2)
    assert_same_models(whole, spread, 1e-6)
    assert spread.metrics["test_loss"] == pytest.approx(whole.metrics["test_loss"], rel=1e-6)
    assert "frozen" not in notes(whole) and "repeated" not in notes(whole)


def test_real_sites_give_what_the_simulation_gives(run, sites):
    experiment = {"data": {"clients": "loops:load"}}, BRIEF
    real, simulated = sites.run(*experiment), run(*experiment)
    assert_same_models(real, simulated, 1e-6)
    assert real.metrics["test_loss"] == pytest.approx(simulated.metrics["test_loss"], abs=1e-6)


def test_an_attack_and_early_stopping_work_on_lazy_rows(run):
    settings = {"data": {"clients": noisy, "validation_fraction": 0.2}}, BRIEF, "train.lr=1"
    honest = run(*settings, "early_stopping.metric=accuracy")
    flipped = run(*settings, {"attack": {"name": "label-flip", "clients": [0, 1, 2]}})
    assert honest.metrics["test_accuracy"] > 0.8 > 0.2 > flipped.metrics["test_accuracy"]


def test_training_draws_anew_and_evaluation_does_not(run):
    tested, marks = [], []

    def train(model, loader):
        marks.append([row for x, _ in loader for row in x.tolist()])
        model(torch.ones(1, 4)).sum().backward()

    def test(model, loader):
        tested.append([row for x, _ in loader for row in x.tolist()])
        return 0.0

    settings = {"train.function": train, "evaluation.function": test, "train.epochs": 2}
    run({"data": {"clients": noisy}}, BRIEF, settings, "clients.count=1")
    draws = np.array(marks)[..., 1:]
    assert draws.shape == (2, 40, 3) and len(np.unique(draws)) == draws.size
    assert len(tested) > 1 and all(rows == tested[0] for rows in tested)


def test_a_frozen_transform_and_an_own_generator_are_told():
    class Own(Noisy):
        def __getitem__(self, i):
            return np.random.default_rng().random(2), i % 2

    for data, word in (
        ({"dataset": Noisy}, "frozen"),
        ({"dataset": Own, "lazy": True}, "cannot be repeated"),
    ):
        opened(data, node=(node := Node({}, True)))
        assert len(node.notes) == 1 and word in node.notes[0]
    opened({"dataset": TensorDataset(X, Y)}, node=(node := Node({}, True)))
    assert not node.notes


def test_a_round_is_what_a_plain_loop_gives(run):
    def load(client):
        return TensorDataset(X[:20], Y[:20]) if client else TensorDataset(X[20:], Y[20:])

    with seeded_torch(0, "net"):
        net = nn.Linear(4, 2)
    data = {"clients": load, "test_fraction": 0.0}
    settings = {"rounds": 1, "clients.count": 2, "train.batch_size": 0, "train.lr": 0.5}
    found = run({"data": data, "model": {"name": net}}, settings).state_dict()
    F.cross_entropy(net(X), Y).backward()
    torch.testing.assert_close(found["weight"], (net.weight - 0.5 * net.weight.grad).detach())


def test_memory_follows_the_batch_and_not_the_clients(run):
    alive, most, widths = weakref.WeakSet(), [], []

    def load(client):
        alive.add(dataset := Noisy(client, 8))
        most.append(len(alive))
        return dataset

    def join(items):
        widths.append(len(items))
        return torch.utils.data.default_collate(items)

    gc.collect()
    data = {"clients": load, "collate": join, "test_fraction": 0.7}
    run({"data": data}, BRIEF, "rounds=1", "clients.count=40", "train.batch_size=4")
    assert len(most) >= 40 and max(most) <= 17 and max(widths) == 4


@pytest.mark.parametrize("lazy", [False, True])
def test_dicts_are_read_by_key(lazy):
    items = [{"label": int(y), "path": f"{n}.png", "x": X[n]} for n, y in enumerate(Y)]
    data = {"dataset": lambda: items, "lazy": lazy, "standardize": False, "test_fraction": 0.0}
    found, schema = opened(data)
    batch = batch_of(found.train([0, 1]))
    assert (schema.task, schema.shape) == ("classification", (4,))
    assert sorted(batch.inputs.tolist()) == sorted(X.tolist())
    assert batch.targets.tolist() == (batch.inputs[:, 0] > 0).long().tolist()


@pytest.mark.parametrize(
    ("item", "settings", "expected"),
    [
        ({"mask": X, "image": X}, (None, None), ("mask", ("image",))),
        ({"x": X, "mask": X, "y": 1}, (None, None), ("y", ("x", "mask"))),
        ({"dose": 1.0, "spectrum": X}, (None, None), ("dose", ("spectrum",))),
        ({"a": X, "b": X, "c": X}, ("a", ["c"]), ("a", ("c",))),
        ((X, 1, 7), (1, [0]), (1, (0,))),
        ({"a": X, "b": X}, (None, None), "data.label=b"),
        ({"x": X, "y": 1, "label": 1}, (None, None), "data.label=label"),
        ((X, X, 1), (None, None), "data.label=2"),
        ({"x": X, "y": 1}, ("z", None), "no part 'z'"),
        ({"text": "a", "y": 1}, (None, None), "data.collate"),
        (X, (None, None), "pair"),
    ],
)
def test_which_part_is_the_label(item, settings, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            Layout.of(item, *settings)
    else:
        layout = Layout.of(item, *settings)
        assert (layout.label, layout.inputs) == expected


def test_sequences_are_padded_to_the_longest():
    items = [{"ids": [4] * n, "attention_mask": [1] * n, "tags": [2] * n} for n in (1, 3)]
    assert {key: part.tolist() for key, part in collate(items, "tags", 9).items()} == {
        "ids": [[4, 9, 9], [4, 4, 4]],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
        "tags": [[2, -100, -100], [2, 2, 2]],
    }


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("task", ["regression", "multilabel", "classification"])
def test_rows_without_a_label_are_left_out(task, lazy):
    labels = {"regression": X[:, 1], "multilabel": X[:, :2] > 0, "classification": Y}[task]
    labels = labels.float().clone()
    labels.view(60, -1)[::3, -1] = torch.nan
    data = {"dataset": TensorDataset(X, labels), "lazy": lazy, "test_fraction": 0.0}
    found, schema = opened(data | {"standardize": False}, node=(node := Node({}, True)))
    assert (schema.task, schema.rows) == (task, 40) and "Left out 20 rows" in " ".join(node.notes)
    batch, kept = batch_of(found.train([0, 1])), torch.arange(60) % 3 > 0
    assert batch.targets.sum() == pytest.approx(labels[kept].sum().item(), abs=1e-4)


def test_clients_agree_on_classes_and_lengths_however_they_are_sharded():
    def load(client):
        return [([1] * (client + 2), 3 * client)] * 5

    schemas = [opened({"clients": load}, 3, shards=shards)[1] for shards in (1, 3)]
    assert schemas[0] == schemas[1] and schemas[0].shape == (4,)
    assert schemas[0].class_counts == [4, 0, 0, 4, 0, 0, 4]


def test_a_lazy_data_set_is_partitioned_by_class_and_limited():
    data = {"dataset": TensorDataset(X, Y), "lazy": True, "limit": 30}
    found, schema = opened(data, partition="classes", classes_per_client=1)
    classes = [
        {*batch_of(part([c])).targets.tolist()}
        for c in (0, 1)
        for part in (found.train, found.test)
    ]
    assert schema.rows == 30 and classes in ([{0}, {0}, {1}, {1}], [{1}, {1}, {0}, {0}])


def test_the_partition_of_tags_counts_the_rows_that_have_each_class():
    data = {"clients": lambda client: [([1, 2], [0, 0]), ([3, 4, 5], [0, 2, 2 * client])]}
    experiment = load_experiment({"data": data | {"test_fraction": 0.0}, "clients": {"count": 2}})
    assert count_classes(experiment).counts.tolist() == [[2, 0, 1], [2, 0, 1]]


def test_a_lazy_regression_on_integers_finds_the_line(run):
    x = IDS[:, :2] % 3 - 1
    data = {"dataset": TensorDataset(x, x[:, 0] * 1.5 + 0.25), "lazy": True, "tokens": False}
    results = run({"data": data}, BRIEF, "train.lr=0.3", "train.epochs=10")
    assert results.metrics["test_rmse"] < 0.01


def test_a_site_loads_only_itself_and_withholds_rare_classes():
    calls = []

    def load(client, root, count):
        calls.append((client, root, count))
        return [(X[n], 2 if n == 0 else n % 2) for n in range(20)], [(X[0], 0)]

    experiment = load_experiment({"data": {"clients": load}, "clients": {"count": 3}})
    config = {"partition-id": 1, "num-partitions": 3, "data": "/scans", "min-count": 5}
    site = experiment.data.open(experiment.clients, 0, Node(config, simulated=False))
    site.prepare(schema := agree_on_schema([site.census(range(1, 3, 3))]))
    assert schema.class_counts == [9, 10] and not site.testers(range(1, 3, 3))
    with pytest.raises(InputError, match="too rare"):
        site.train([1])
    with pytest.raises(InputError, match="only its own"):
        site.train([0])
    assert calls == [(1, "/scans", 3)]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_loop_gets_what_its_own_loader_would_yield(run, lazy):
    items, seen = [{"y": X[n, 0], "x": X[n]} for n in range(20)], []

    def look(model, loader):
        seen.extend([next(iter(loader)), torch.utils.data.default_collate([loader.dataset[0]] * 8)])
        return 0.0

    data = {"dataset": lambda: items, "lazy": lazy, "standardize": False, "test_fraction": 0.5}
    functions = {"train.function": look, "evaluation.function": look}
    run({"data": data}, BRIEF, functions, "rounds=1", "clients.count=1")
    own = next(iter(DataLoader(items, 8)))
    assert len(seen) >= 4
    for batch in seen:
        assert {k: (t.shape, t.dtype) for k, t in batch.items()} == {
            k: (t.shape, t.dtype) for k, t in own.items()
        }
        assert torch.equal(batch["y"], batch["x"][:, 0])


def broken(client):
    raise KeyError("scans")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"clients": broken}, r"client 0: KeyError: 'scans' \(test_items.py, line"),
        ({"clients": lambda client: None}, "must return a data set"),
        ({"clients": lambda client, size: []}, "'size'"),
        ({"clients": lambda client: []}, "no client has a row"),
        ({"clients": lambda client: DataLoader(TensorDataset(X, Y))}, "is a DataLoader"),
        ({"clients": lambda client: TensorDataset(X, Y - 1)}, "has the class -1"),
        ({"clients": lambda client: TensorDataset(X, X if client else Y)}, "another kind"),
        ({"clients": lambda client: [(X[0], "cat")]}, "data.class_names"),
        ({"dataset": Noisy, "lazy": True, "flip": True}, "data.flip needs a table"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        opened(data)


def test_a_mask_is_drawn_with_its_image(run):
    class Flipped(Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, i):
            mask = (torch.rand(1, 4, 4) < 0.5).byte()
            image = mask * 2.0 - 1
            mask[0, 0, 0] = 255
            return image, mask

    data = {"dataset": Flipped, "ignore_label": 255}
    results = run({"data": data}, BRIEF, {"model.name": nn.Conv2d(1, 2, 1), "train.lr": 2.0})
    assert results.metrics["test_dice"] == results.metrics["test_iou"] == 1
    assert "lazily" in notes(results)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 3)

    def forward(self, input_ids, attention_mask):
        assert input_ids.dtype == torch.int64 and attention_mask[:, -1].any()
        return {"logits": self.embed(input_ids)}


@pytest.mark.parametrize("more", [{}, {"privacy": QUIET_DP}])
def test_tagging_of_dicts_of_varying_length(run, more):
    def load(client):
        lengths = generator(0, "lengths", client).integers(1, 7, 20)
        texts = [IDS[20 * client + n, :length] for n, length in enumerate(lengths)]
        return [
            {"labels": ids % 3, "input_ids": ids.tolist(), "attention_mask": [1] * len(ids)}
            for ids in texts
        ]

    results = run({"data": {"clients": load}} | more, BRIEF, {"model.name": Tagger}, "train.lr=30")
    assert results.metrics["test_accuracy"] == results.metrics["test_f1"] == 1


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 2)

    def forward(self, amounts):
        return (amounts[..., None] * self.embed(torch.arange(6))).sum(1)


def test_integers_are_tokens_for_an_embedding_and_else_amounts(run):
    seen = []

    def look(model, loader):
        seen.append(torch.cat([x for x, _ in loader]))

    bag = nn.Sequential(nn.Embedding(12, 2), nn.Flatten(), nn.Linear(12, 2))
    data = {"dataset": TensorDataset(IDS, Y), "test_fraction": 0.0}
    for model in (bag, "linear", Positions):
        settings = {"model.name": model, "train.function": look}
        run({"data": data}, BRIEF, settings, "rounds=1", "clients.count=1")
    assert seen[0].dtype == torch.int64 and sorted(seen[0].tolist()) == sorted(IDS.tolist())
    assert seen[1].mean().abs() < 1e-5 and torch.equal(seen[1], seen[2])


def test_a_faulty_client_draws_the_transforms_that_an_honest_one_would(run):
    class Noise(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(2), index % 2

    def batches(*attack):
        seen = []
        train = {"function": lambda model, loader: seen.extend(loader)}
        data = {"clients": lambda client: Noise(), "test_fraction": 0.0}
        run({"data": data, "train": train, "rounds": 2, "clients": {"count": 1}}, *attack)
        return [torch.cat(parts) for parts in zip(*seen, strict=True)]

    (x, y), (faulty_x, faulty_y) = (
        batches(),
        batches("attack.name=label-flip", "attack.clients=[0]"),
    )
    assert torch.equal(faulty_x, x) and torch.equal(faulty_y, 1 - y)


def test_evaluate_and_compare_read_tokens_as_the_run_did(run, tmp_path):
    bag = nn.Sequential(nn.Embedding(12, 2), nn.Flatten(), nn.Linear(12, 2))
    settings = {"data": {"dataset": TensorDataset(IDS, Y)}} | BRIEF | {"model.name": bag}

    def score(model, loader):
        return {"integers": all(x.dtype == torch.int64 for x, _ in loader)}

    results = run(settings, {"evaluation.function": score})
    assert evaluate(results.folder, None, None, print)[0] == {"test_integers": 1}
    assert fedlab.compare(settings, out=tmp_path / "compared", seeds=1, quiet=True).sites


LARGE = """
import json, resource, torch, fedlab

class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 8000

    def __getitem__(self, i):
        return torch.full((3, 224, 224), i % 2 - 0.5), i % 2

net = torch.nn.Sequential(torch.nn.MaxPool2d(1, 224), torch.nn.Flatten(), torch.nn.Linear(3, 2))
experiment = {"rounds": 1, "data": {"dataset": Images, "lazy": True}, "model": {"name": net}}
metrics = fedlab.run(experiment, "train.lr=0.5", out="run", quiet=True).metrics
print(json.dumps([metrics["test_accuracy"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak in Linux's unit")
def test_8000_large_images_train_in_under_one_and_a_half_gigabytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = call(sys.executable, "-c", LARGE)
    accuracy, peak_kib = json.loads(done.stdout or pytest.fail(done.stderr))
    print(f"peak: {peak_kib * 1024 / 1e9:.2f} GB")
    assert accuracy == 1 and peak_kib * 1024 < 1.5e9
