import copy

import pytest
import torch
from exports import export, follow_readme, scores
from numpy.testing import assert_allclose
from tiny_models import text_experiment, tiny
from torch import nn

from fedlab.adapters.flora import FastLoRA, ScaledLayer
from fedlab.base.extras import hf_library
from fedlab.core import Tensors, frozen
from fedlab.models.dense import Perceptron

KINDS = ["mlp", "convolution", "bert", "gpt2"]


class Squashed(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


def model_of(kind):
    """A module, its head, and a function from a module and some rows to their logits."""
    torch.manual_seed(0)
    if kind in ("bert", "gpt2"):
        lib, ids = hf_library("transformers"), torch.randint(5, 20, (5, 6))
        auto = (
            lib.AutoModelForSequenceClassification if kind == "bert" else lib.AutoModelForCausalLM
        )
        module, head = auto.from_pretrained(tiny(kind)), ["classifier"] * (kind == "bert")
        return module, head, lambda module, rows=slice(None): module(input_ids=ids[rows]).logits
    images = torch.randn(5, 2, 4, 4)
    if kind == "mlp":
        module = Perceptron([32, 6, 7, 3])
    else:
        middle = Squashed(48, 4) if kind == "subclass" else nn.Linear(48, 4, bias=False)
        first = nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")
        module = nn.Sequential(first, nn.Flatten(), middle, nn.ReLU(), nn.Linear(4, 3))
    return module, ["4"], lambda module, rows=slice(None): module(images[rows])


def attached(kind, rank):
    base, head, call = model_of(kind)
    adapter = FastLoRA(name="flora", rank=rank, targets="all-linear")
    return adapter, base, frozen.adapted(copy.deepcopy(base), adapter, head).copy().eval(), call


def trained(module):
    return Tensors({name: p for name, p in module.named_parameters() if p.requires_grad})


@torch.no_grad()
def move_factors(module):
    for name, tensor in trained(module).items():
        tensor += 0.3 * torch.randn_like(tensor) * ("flora" in name)


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("kind", [*KINDS, "subclass"])
def test_it_starts_as_the_base_and_then_multiplies_its_weights(kind, rank):
    adapter, base, module, call = attached(kind, rank)
    torch.testing.assert_close(call(module), call(base))
    move_factors(module)
    assert not torch.allclose(call(module), call(base), atol=1e-3)
    for name, layer in module.named_modules():
        if isinstance(layer, ScaledLayer):
            b, a = layer.flora_B.detach(), layer.flora_A.detach()
            scales = torch.outer(1 + b[:, 0], 1 + a[0]) + b[:, 1:] @ a[1:]
            weight = base.get_submodule(name).weight.data
            weight *= scales.T if kind == "gpt2" else scales[(..., *[None] * (weight.ndim - 2))]
    torch.testing.assert_close(call(module), call(base))
    adapter.merge(module)
    torch.testing.assert_close(module.state_dict(), base.state_dict())


def test_merging_leaves_other_copies_alone():
    base, head, call = model_of("mlp")
    before, adapter = call(base), FastLoRA(name="flora")
    held = frozen.adapted(base, adapter, head)
    move_factors(module := held.copy())
    adapter.merge(module)
    torch.testing.assert_close(call(held.copy()), before)


def test_every_rank_learns_something_of_its_own():
    _, _, module, call = attached("bert", 3)
    optimizer = torch.optim.SGD(trained(module).values(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        call(module).square().sum().backward()
        optimizer.step()
    for layer in (part for part in module.modules() if isinstance(part, ScaledLayer)):
        assert torch.linalg.matrix_rank(layer.flora_B.grad) == 3
        assert torch.linalg.matrix_rank(layer.flora_A.grad) == 3


@pytest.mark.parametrize("kept", ["", "flora_B", "bias"], ids=["all", "one factor", "bias"])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_batch_with_an_adapter_on_each_row_equals_the_rows_one_by_one(kind, rank, kept):
    adapter, _, module, call = attached(kind, rank)
    own = trained(module).only(name for name in trained(module) if name.endswith(kept))
    stacks, before = own.map(lambda t: t + 0.3 * torch.randn(5, *t.shape)), call(module)
    assert adapter.varies_by_row(module, [*own])
    with adapter.by_row(module, stacks):
        together = call(module)
    assert torch.equal(call(module), before)
    for row in range(5):
        for name, tensor in own.items():
            tensor.copy_(stacks[name][row])
        torch.testing.assert_close(together[[row]], call(module, [row]), atol=1e-4, rtol=1e-4)


def test_a_layer_with_a_forward_of_its_own_takes_one_adapter_at_a_time():
    adapter, _, module, _ = attached("subclass", 1)
    assert adapter.varies_by_row(module, ["0.flora_A", "4.weight"])
    assert not adapter.varies_by_row(module, ["2.flora_A"])


def test_a_model_that_reads_the_weights_itself_gets_the_changed_ones():
    """PyTorch's encoder layer does so when it needs no gradient."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module, inputs = frozen.adapted(layer, FastLoRA(), []).copy().eval(), torch.randn(2, 3, 8)
    move_factors(module)
    expected = module(inputs)
    with torch.no_grad():
        torch.testing.assert_close(module(inputs), expected)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_peft_gives_the_same_outputs(kind):
    adapter, base, module, call = attached(kind, 2)
    move_factors(module)
    peft, (config, tensors) = hf_library("peft"), adapter.as_peft(module, {})
    loaded = peft.get_peft_model(base, config)
    peft.set_peft_model_state_dict(loaded, tensors)
    torch.testing.assert_close(call(loaded.eval()), call(module), atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_clients_train_as_a_stack_as_they_do_one_by_one(run):
    settings = "supervised", "rounds=2", "adapter.name=flora"
    stacked, plain = run(*settings), run(*settings, "train.trainer=plain")
    assert not any("one at a time" in note for note in stacked.summary["notes"])
    assert stacked.state_dict()["0.flora_A"].any()
    torch.testing.assert_close(stacked.state_dict(), plain.state_dict())


def test_a_run_stores_the_factors_and_the_head_and_exports_them(run, tmp_path):
    results = run("supervised", text_experiment(tmp_path, **{"adapter.name": "flora"}))
    parts = {name.rpartition(".")[2] for name in results.state_dict() if "classifier" not in name}
    assert parts == {"flora_A", "flora_B"}
    for merge in (False, True):
        predict = follow_readme(export(results, f"merge-{merge}", merge=merge)[0])["predict"]
        assert_allclose([[*predict("a good day").values()]], scores(results, ["a good day"]), 1e-4)
