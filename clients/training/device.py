"""The precision of training, and the way back from its device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedlab.core import Node, Train

_BF16_INSTRUCTIONS = "avx512_bf16", "amx_bf16", "bf16", "sve_bf16"  # of x86, and of ARM


def on_host(tree: Any) -> Any:
    """A tensor, or those in tuples, lists and dicts. Any other object comes back itself."""
    return tree_map_only(Tensor, Tensor.cpu, tree)


def precision(train: Train, device: torch.device) -> AbstractContextManager[object]:
    if train.precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def warn_of_emulation(train: Train, device: torch.device, node: Node) -> None:
    if train.precision == "bf16" and device.type == "cpu" and not _cpu_has_bf16():
        node.note(
            "Warning: this CPU has no bfloat16 instructions, so PyTorch emulates them, which is "
            "slower than float32. Set train.precision=float32."
        )


def _cpu_has_bf16() -> bool:
    # Not oneDNN's answer, which is yes on any CPU with AVX-512, where it emulates them too.
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, _BF16_INSTRUCTIONS))
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # an older PyTorch
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
