"""The stand-in for a GPU refuses what CUDA refuses, and allows what CUDA allows."""

import numpy as np
import pytest
import torch
from pretend_gpu import RULES, DeviceFault, pretend_gpu
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils.rnn import pack_padded_sequence


class ForgetsTheDevice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, slope):
        return slope * torch.full(slope.shape, 2.0)


def recurrent_under_vmap(x):
    lstm = nn.LSTM(2, 2).cuda()
    vmap(lambda row: functional_call(lstm, dict(lstm.named_parameters()), (row[None],))[0])(x)


REFUSED = {
    "mixes devices": [
        lambda d, h: d + h,
        lambda d, h: d.T[0].double() * h[0],
        lambda d, h: h.sum().add_(d.sum()),
        lambda d, h: torch.stack([d.sum(), h.sum()]),
        lambda d, h: torch.cat([d, h]),
        lambda d, h: d.index_select(0, torch.tensor([0])),
        lambda d, h: nn.Linear(2, 2)(d),
        lambda d, h: torch._foreach_add_([d], [h]),
        lambda d, h: vmap(lambda row: row + h[0])(d),
        lambda d, h: grad(lambda x: x.square().sum())(d) + h,
        lambda d, h: h.to_sparse().cuda() @ h,
        lambda d, h: ForgetsTheDevice.apply(d.requires_grad_()).sum().backward(),
    ],
    "indexes the host from the device": [lambda d, h: h[d > 0], lambda d, h: h[:, d[0].long()]],
    "scatters across devices": [lambda d, h: d.__setitem__([1, 0], h)],
    "hands device memory to numpy": [lambda d, h: d.numpy(), lambda d, h: np.asarray(d)],
    "draws with a generator of the host": [
        lambda d, h: d.normal_(generator=torch.Generator()),
        lambda d, h: torch.rand(2, device="cuda", generator=torch.Generator()),
    ],
    "multiplies integer matrices": [lambda d, h: d.long() @ d.long()],
    "packs by lengths on the device": [
        lambda d, h: torch._pack_padded_sequence(d, d[0].long(), False)
    ],
    "runs cudnn under vmap": [lambda d, h: recurrent_under_vmap(d)],
    "differentiates cudnn in eval": [
        lambda d, h: nn.GRU(2, 2).cuda().eval()(d)[0].sum().backward()
    ],
    "assigns a gradient from elsewhere": [lambda d, h: setattr(d, "grad", h)],
}
ALLOWED = [
    (lambda d, h: d * h.sum(), "cuda"),
    (lambda d, h: d[h > 0], "cuda"),
    (lambda d, h: d.copy_(h), "cuda"),
    (lambda d, h: h.copy_(d), "cpu"),
    (lambda d, h: h.to(d), "cuda"),
    (lambda d, h: d.new_zeros(3), "cuda"),
    (lambda d, h: torch.zeros_like(d, device="cpu"), "cpu"),
    (lambda d, h: d.to("cpu", torch.float64), "cpu"),
    (lambda d, h: torch.tensor([d.sum(), d.mean()]), "cpu"),
    (lambda d, h: torch.from_numpy(d.numpy(force=True)), "cpu"),
    (lambda d, h: nn.Linear(2, 2).to("cuda")(d), "cuda"),
    (lambda d, h: pack_padded_sequence(d, torch.tensor([2, 1])).data, "cuda"),
    (lambda d, h: torch.autograd.grad(h.requires_grad_().cuda().sum(), h)[0], "cpu"),
]


def test_every_rule_has_a_case():
    assert {rule.__name__.replace("_", " ") for rule in RULES} <= REFUSED.keys()


@pytest.mark.parametrize(("rule", "case"), [(r, c) for r, cases in REFUSED.items() for c in cases])
def test_it_refuses_and_remembers(rule, case):
    with pretend_gpu() as gpu, pytest.raises(DeviceFault, match=rule):
        case(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))
    assert len(gpu.faults) == 1 and __file__ in gpu.faults[0]


@pytest.mark.parametrize(("case", "device"), ALLOWED)
def test_it_allows_and_places_the_result(case, device):
    with pretend_gpu():
        assert case(torch.ones(2, 2, device="cuda"), torch.ones(2, 2)).device.type == device


def test_a_transfer_copies_the_numbers_and_is_counted():
    array = np.arange(3.0)
    with pretend_gpu() as gpu:
        there = torch.as_tensor(array, device="cuda")
        there += 1
        there.cpu().zero_()
        assert there.cuda() is there and there.tolist() == [1, 2, 3]
    assert array.tolist() == [0, 1, 2] and gpu.copies == {"up": 1, "down": 2}
