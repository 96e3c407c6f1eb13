"""LoRA, PiSSA and the head alone, on small models of plain PyTorch."""

import pytest
import safetensors.torch
import torch
from kit import last_checkpoint, model_bytes
from papers import SIMULATED
from torch import nn

import fedlab
from fedlab.adapters.lora import A, B
from fedlab.clients.training.schedule import plan
from fedlab.core import InputError, Schema
from fedlab.core.network import Network
from fedlab.protocol.config import load_experiment
from fedlab.strategies.aggregators.lora_svd import closest_factors

SCHEMA = Schema("classification", ["a", "b", "c"], (6,))
SMALL = {
    "rounds": 2,
    "data": {"name": "synthetic", "features": 6, "classes": 3, "samples_per_client": 20},
    "clients": {"count": 3},
    "model": {"name": "mlp", "hidden": [8, 8]},
    "adapter": {"name": "lora", "rank": 4},
    "train": {"batch_size": 10},
}


def network(*changes):
    return Network.of(load_experiment(SMALL, changes), SCHEMA)


def normalized(inputs, outputs):
    layers = nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, outputs)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("adapter", ["lora", "pissa"])
def test_outputs_are_unchanged_at_the_start(adapter):
    plain = Network(load_experiment(SMALL).model, SCHEMA, load_experiment(SMALL).strategy, 0)
    rows = torch.randn(5, 6)
    adapted = network(f"adapter.name={adapter}", "adapter.alpha=7")
    torch.testing.assert_close(adapted(rows), plain(rows))


def test_pissa_starts_from_the_largest_singular_components():
    weight = (
        Network(load_experiment(SMALL).model, SCHEMA, load_experiment(SMALL).strategy, 0)
        .module[2]
        .weight
    )
    first = network("adapter.name=pissa").initial
    u, s, v = torch.linalg.svd(weight.detach())
    torch.testing.assert_close(first["2" + B] @ first["2" + A], u[:, :4] * s[:4] @ v[:4])
    torch.testing.assert_close(first["2" + A].norm(dim=1), s[:4].sqrt())


def test_a_process_holds_the_base_once():
    one, other = network(), network()
    for a, b in zip(one.module.parameters(), other.module.parameters(), strict=True):
        assert (a.data_ptr() == b.data_ptr()) == (not a.requires_grad)


def test_only_what_trains_is_sent_and_stored(run):
    results = run(SMALL)
    names = {"0" + A, "0" + B, "2" + A, "2" + B, "4.weight", "4.bias"}
    assert results.state_dict().keys() == last_checkpoint(results).state["model"].keys() == names
    weights = 4 * (6 + 8) + 4 * (8 + 8) + 3 * 9
    assert results.summary["bytes_up"] == 2 * 3 * 4 * weights


def test_under_ffa_a_stays_and_the_mean_is_exact(run):
    changes = "rounds=1", "adapter.aggregate=ffa"
    results, experiment = run(SMALL, *changes), load_experiment(SMALL, changes)
    assert not any(name.endswith(A) for name in results.state_dict())
    products = [trained_alone(experiment, results.folder, client, 4)[0] for client in range(3)]
    found = results.model().module[2].get_delta_weight("default")
    torch.testing.assert_close(found, sum(products) / 3, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("ranks", [[4], [1, 4, 2]])
def test_svd_gives_the_best_low_rank_mean_of_the_products(run, ranks):
    changes = "rounds=1", "adapter.aggregate=svd", f"adapter.ranks={ranks}", "data.size_spread=1"
    changes += "train.epochs=8", "train.lr=0.5"
    together = run(SMALL, *changes).state_dict()
    alone = run(SMALL, *changes[:1], *changes[3:], "strategy.name=local")
    experiment = load_experiment(SMALL, changes)
    mean, sizes = 0, []
    for client in range(3):
        # Each client's own factors, from a plain loop at its own rank.
        own, size = trained_alone(experiment, alone.folder, client, ranks[client % len(ranks)])
        mean, sizes = mean + size * own, [*sizes, size]
    u, s, v = torch.linalg.svd(mean / sum(sizes))
    assert len({*sizes}) > 1 and s[4] > 1e-3
    found = together["2" + B] @ together["2" + A]
    torch.testing.assert_close(found, u[:, :4] * s[:4] @ v[:4], rtol=0, atol=1e-5)


def trained_alone(experiment, folder, client, rank):
    schema = Schema.load(folder)
    start = Network.of(experiment, schema).module.state_dict()
    data = experiment.data.open(experiment.clients, experiment.seed, SIMULATED)
    data.prepare(schema)
    own = {n + A: start[n + A][:rank] for n in "02"} | {n + B: start[n + B][:, :rank] for n in "02"}
    own = {
        n: t.clone().requires_grad_()
        for n, t in (own | {k: start[k] for k in start if k[0] == "4"}).items()
    }
    moved = [t for n, t in own.items() if experiment.adapter.aggregate != "ffa" or A not in n]
    optimizer, pool = torch.optim.SGD(moved, experiment.train.lr), data.train([client])
    batches = plan(pool, [client], experiment.train, experiment.seed, 1)
    for numbers, count in zip(batches.rows[:, 0], batches.counts[:, 0], strict=True):
        batch = pool.rows.take(numbers[:count])
        x = batch.inputs
        for n in "02":
            weight = start[f"{n}.base_layer.weight"] + own[n + B] @ own[n + A]
            x = (x @ weight.T + start[f"{n}.base_layer.bias"]).relu()
        optimizer.zero_grad()
        nn.functional.cross_entropy(x @ own["4.weight"].T + own["4.bias"], batch.targets).backward()
        optimizer.step()
    return (own["2" + B] @ own["2" + A]).detach(), int(pool.sizes[0])


def test_svd_keeps_spare_rows_of_a_when_the_product_has_a_lower_rank():
    before = torch.randn(4, 6, dtype=torch.float64)
    left, right = torch.randn(5, 2, dtype=torch.float64), torch.randn(2, 6, dtype=torch.float64)
    b, a = closest_factors(left, right, before)
    torch.testing.assert_close(b @ a, left @ right)
    assert torch.equal(a[2:], before[2:]) and not b[:, 2:].any()


@pytest.mark.parametrize(
    "changes",
    [
        "strategy.name=scaffold",
        "strategy.name=fedper",
        "adapter.aggregate=ffa privacy.name=central privacy.noise_multiplier=0.5",
        "privacy.name=dp-sgd privacy.noise_multiplier=1 privacy.clip=1",
        "compression.name=top-k",
        "adapter.aggregate=ffa secure_aggregation.name=bonawitz",
        "adapter.aggregate=svd adapter.ranks=[2,4] compression.name=top-k strategy.name=fedprox",
    ],
)
def test_it_combines_with_other_parts_and_resumes(run, changes):
    whole, half = run(SMALL, *changes.split()), run(SMALL, *changes.split(), "rounds=1")
    assert model_bytes(half) != model_bytes(whole)
    assert model_bytes(fedlab.resume(half.folder, "rounds=2", quiet=True)) == model_bytes(whole)


def test_stacked_clients_train_as_each_alone(run):
    stacked, alone = run(SMALL), run(SMALL, "train.trainer=plain")
    assert not any("one at a time" in note for note in stacked.summary["notes"])
    torch.testing.assert_close(stacked.state_dict(), alone.state_dict())


def test_a_frozen_body_keeps_its_statistics_and_allows_dp_sgd(run):
    privacy = {"privacy": {"name": "dp-sgd", "noise_multiplier": 1.0, "clip": 1.0}}
    results = run(SMALL | {"model": normalized, "adapter": {"name": "head"}}, privacy)
    assert results.state_dict().keys() == {"3.weight", "3.bias"}
    module = Network.of(load_experiment(results.folder / "config.toml"), SCHEMA).module.train()
    rows = torch.randn(4, 6)
    assert torch.equal(module(rows), module(rows)) and not module[1].running_mean.any()


def test_it_goes_on_from_a_whole_model_and_from_an_adapter(run, tmp_path):
    base = run({key: value for key, value in SMALL.items() if key != "adapter"})
    safetensors.torch.save_file(base.state_dict(), file := tmp_path / "base.safetensors")
    tuned = run(SMALL, "adapter.name=pissa", f"model.weights={file}")
    file.unlink()
    again = run(SMALL, "adapter.name=pissa", f"model.weights={tuned.folder}")
    for later, earlier in ((tuned, base), (again, tuned)):
        assert later.round_zero["test_loss"] == pytest.approx(earlier.metrics["test_loss"], 1e-5)
    with pytest.raises(InputError, match=r"its adapter\.name differs"):
        run(SMALL, f"model.weights={tuned.folder}")
    frozen = tuned.model().module[0].base_layer
    assert torch.equal(frozen.bias, base.state_dict()["0.bias"])


def transformer(inputs, outputs):
    layer = nn.TransformerEncoderLayer(2, 2, 4, dropout=0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), layer, nn.Flatten(), nn.Linear(6, outputs))


def test_pytorchs_fused_encoder_layer_does_not_pass_the_adapter_by():
    adapted = Network.of(load_experiment(SMALL | {"model": transformer}), SCHEMA)
    adapted.load(adapted.initial.map(torch.randn_like))
    rows = torch.randn(4, 6)
    trained = adapted(rows)
    with torch.no_grad():
        torch.testing.assert_close(adapted.module.eval()(rows), trained)


class Tied(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.out = nn.Linear(inputs, outputs)
        self.a, self.b, self.c = (nn.Linear(inputs, inputs) for _ in range(3))
        self.c.weight = self.b.weight

    def forward(self, x):
        return self.out(self.c(self.b(self.a(x))))


def test_the_head_is_the_layer_that_is_called_last_and_pissa_spares_tied_weights():
    experiment = load_experiment(SMALL | {"model": Tied}, ["adapter.name=pissa"])
    adapted, rows = Network.of(experiment, SCHEMA), torch.randn(4, 6)
    assert {*adapted.trained} == {"out.weight", "out.bias", "a" + A, "a" + B}
    plain = Network(experiment.model, SCHEMA, experiment.strategy, 0)
    torch.testing.assert_close(adapted(rows), plain(rows))


class Bypassing(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.last(x @ self.first.weight.T)


def test_an_adapter_that_the_model_passes_by_is_told(run):
    notes = run(SMALL | {"model": Bypassing}).summary["notes"]
    assert any("did not depend on 2 of the tensors" in note for note in notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("adapter.targets=query", "no layer 'query'"),
        ("adapter.targets=['1']", "'1' is a ReLU"),
        ("adapter.targets=['4']", "part of the head"),
        ("adapter.ranks=[2]", "needs aggregate"),
        ("adapter.name=pissa adapter.rank=7", "only the rank 6"),
        ("adapter.aggregate=svd secure_aggregation.name=bonawitz", "unlike ffa"),
        ("adapter.aggregate=svd strategy.name=scaffold", "cannot work together"),
        ("adapter.aggregate=svd aggregator.name=median", "both take the place"),
        ("aggregator.name=lora-svd", "needs adapter.aggregate=svd"),
    ],
)
def test_what_cannot_work_is_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, *changes.split())


@pytest.mark.parametrize("name", ["bandit", "inco"])
def test_other_workloads_refuse_an_adapter(run, name):
    with pytest.raises(InputError, match="adapter"):
        run(name, "adapter.name=lora")
