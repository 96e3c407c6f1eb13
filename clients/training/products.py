"""Large products with one weight for all clients, by the faster of PyTorch's two CPU libraries."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_WORK = 1 << 21
"""Multiplications. Below this, oneDNN's call costs more than it saves."""


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, also under `vmap`. Only `inputs` may need a gradient or differ by client."""
    is_large = inputs.numel() * len(weight) >= LEAST_WORK
    is_plain = inputs.dtype == weight.dtype == torch.float32 and inputs.is_cpu
    is_plain = is_plain and inputs.ndim >= weight.ndim == 2
    if is_large and is_plain and suits_onednn() and not torch.is_autocast_enabled("cpu"):
        multiply = _ByOneDNN.apply if torch.is_grad_enabled() else _ByOneDNN.forward
        return multiply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


@cache
def suits_onednn() -> bool:
    """PyTorch multiplies with MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN uses it."""
    cpu: dict = getattr(torch.cpu, "get_capabilities", dict)()  # an older PyTorch cannot tell
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and "AMD" in cpu.get("cpu_name", "") and torch.backends.mkldnn.is_available()


class _ByOneDNN(torch.autograd.Function):
    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        # The kernel that torch.compile emits. The public one wants tensors in oneDNN's own layout.
        outputs = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs.detach()  # autograd forbids work in place on a view that is made here

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return linear(slope, ctx.saved_tensors[0].T), None, None

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int], inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, int]:
        return linear(inputs.movedim(in_dims[0], 0), weight, bias), 0
