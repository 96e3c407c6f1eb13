"""Products by oneDNN equal PyTorch's usual ones, on any CPU that has both."""

import pytest
import torch
import torch.nn.functional as F
from kit import SMALL
from torch import nn

from fedlab.clients.training import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    forward, seen = products._ByOneDNN.forward, []

    def counted(inputs, weight, bias):
        seen.append(weight.shape)
        return forward(inputs, weight, bias)

    monkeypatch.setattr(products._ByOneDNN, "forward", staticmethod(counted))
    monkeypatch.setattr(products, "suits_onednn", lambda: True)
    monkeypatch.setattr(products, "LEAST_WORK", 1)
    return seen


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", [torch.clone, lambda w: w.T.clone().T, lambda w: w[::2]])
def test_outputs_and_slopes_are_those_of_float64(calls, layout, stacked):
    torch.manual_seed(0)
    inputs, weight = torch.randn(5, 3, 7).transpose(0, 1), layout(torch.randn(8, 7))
    found = []
    for linear, dtype in ((products.linear, torch.float32), (F.linear, torch.float64)):
        own, w = inputs.to(dtype).detach().requires_grad_(), weight.to(dtype)
        multiply = torch.vmap(linear, (1, None, None), 1) if stacked else linear
        outputs = multiply(own, w, w[:, 0]).tanh_()
        found.append([outputs, *torch.autograd.grad(outputs.square().sum(), own)])
    torch.testing.assert_close(*found, check_dtype=False, rtol=0, atol=1e-5)
    assert len(calls) == 2


def own(inputs, outputs):
    widths = nn.Linear(inputs, 300), nn.Linear(300, 300), nn.Linear(300, outputs)
    return nn.Sequential(widths[0], nn.ReLU(True), widths[1], nn.ReLU(True), widths[2])


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"name": "mlp", "hidden": [300, 300]}},
        {"model": {"name": own}},
        {"model": {"name": own}, "adapter": {"name": "lora", "rank": 2}},
        {"model": {"name": own}, "privacy": {"name": "dp-sgd", "noise_multiplier": 0.1}},
    ],
)
def test_a_run_gives_the_weights_of_the_usual_products(run, calls, monkeypatch, change):
    settings = SMALL | change, "rounds=2", "train.epochs=1", "train.lr=0.05"
    fast = run(*settings)
    assert len(calls) > 10
    monkeypatch.setattr(products, "suits_onednn", lambda: False)
    torch.testing.assert_close(fast.state_dict(), run(*settings).state_dict(), rtol=0, atol=1e-5)
