"""The precision of training, and the way back from its device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedlab.core import Train


def on_host(tree: Any) -> Any:
    """A tensor, or those in tuples, lists and dicts. Any other object comes back itself."""
    return tree_map_only(Tensor, Tensor.cpu, tree)


def precision(train: Train, device: torch.device) -> AbstractContextManager[object]:
    if train.precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
