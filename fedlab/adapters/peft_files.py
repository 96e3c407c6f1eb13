"""Low-rank changes in the form that peft saves and loads."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedlab.base.extras import hf_library


def lora_files(factors: Mapping[str, tuple[Tensor, Tensor]]) -> tuple[Any, dict[str, Tensor]]:
    """For each layer's B and A, all of one rank, where BA is the change in its weight."""
    rank = len(next(iter(factors.values()))[1])
    config = hf_library("peft").LoraConfig(r=rank, lora_alpha=rank, target_modules=[*factors])
    tensors = {}
    for layer, (b, a) in factors.items():
        tensors[f"base_model.model.{layer}.lora_A.weight"] = a
        tensors[f"base_model.model.{layer}.lora_B.weight"] = b
    return config, tensors
