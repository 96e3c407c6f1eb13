"""How a batch gets into any module, and how its logits come out."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from fedlab.data.rows import dense, on_device

LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
FEATURES = "fedlab.features"
"""Inputs under this key have been through the model's body already."""
_HALVES = (torch.float16, torch.bfloat16)
_LOGITS = ("logits", "out")  # as Transformers and torchvision name them


class Caller:
    """Calls a module with a tensor, or with a dict or tuple as its `forward` takes them."""

    def __init__(self, module: nn.Module, spreads_tuples: bool) -> None:
        self.module, self._spreads_tuples = module, spreads_tuples
        self.logits_only = False
        """Whether the logits are taken out of a tuple, a dict or an object."""
        self.head = ""
        """The name of the part that takes `FEATURES`."""

    def __call__(
        self, inputs: Any, device: torch.device, weights: Mapping[str, Tensor] | None = None
    ) -> Any:
        """`weights` stand in for the module's own tensors during this call."""
        if self.head and isinstance(inputs, Mapping) and FEATURES in inputs:
            own = {name.removeprefix(f"{self.head}."): t for name, t in (weights or {}).items()}
            head = self.module.get_submodule(self.head)
            return functional_call(head, own, (inputs[FEATURES].clone(),))
        if not getattr(self.module, "takes_sparse", False):
            inputs = dense(inputs)
        args, keywords = self._arguments(inputs, device)
        if not weights:
            outputs = self.module(*args, **keywords)
        else:
            outputs = functional_call(self.module, dict(weights), args, keywords)
        return logits_of(outputs) if self.logits_only else outputs

    def _arguments(self, inputs: Any, device: torch.device) -> tuple[tuple, dict[str, Any]]:
        inputs = on_device(inputs, device)
        if isinstance(inputs, Mapping) and self._takes((), inputs):
            return (), dict(inputs)
        is_tuple = type(inputs) in (tuple, list) and self._takes(inputs, {})
        if is_tuple and (self._spreads_tuples or not self._takes([inputs], {})):
            return tuple(inputs), {}
        return (inputs,), {}

    def _takes(self, args: Any, keywords: Mapping[str, Any]) -> bool:
        try:
            inspect.signature(type(self.module).forward).bind(self.module, *args, **keywords)
        except (TypeError, ValueError):
            return False
        return True


def logits_of(outputs: Any) -> Tensor:
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        found = [outputs[key] for key in _LOGITS if key in outputs]
        if not found and len(outputs) == 1:
            found = [*outputs.values()]
    elif hasattr(outputs, "logits"):
        found = [outputs.logits]
    else:
        found = [*outputs] if isinstance(outputs, tuple | list) else []
    if not (found and isinstance(found[0], Tensor)):
        raise TypeError(
            f"the model returns a {type(outputs).__name__} without logits. Return a tensor, a "
            "tuple that starts with it, or a dict or an object that has it as 'logits'"
        )
    return found[0]


def made_trainable(module: nn.Module) -> nn.Module:
    """The module with float32 weights, whose embeddings also take ids that come as floats.

    One that was in half precision still computes in it. A sum of many small updates would vanish
    in 16 bits.
    """
    for layer in module.modules():
        # A subclass with its own `forward` may take anything.
        is_lookup = any(type(layer).forward is kind.forward for kind in LOOKUPS)
        if is_lookup and _as_ids not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_as_ids)
    if halves := [p.dtype for p in module.parameters() if p.dtype in _HALVES]:
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = _widened(tensor.data)
        module.forward = partial(_in_half, module, halves[0])
    return module


def is_half(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _in_half


def _as_ids(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point():
        return inputs[0].long(), *inputs[1:]
    return inputs


def _in_half(module: nn.Module, dtype: torch.dtype, /, *args: Any, **keywords: Any) -> Any:
    with torch.autocast(next(module.parameters()).device.type, dtype, cache_enabled=False):
        outputs = type(module).forward(module, *args, **keywords)
    return tree_map_only(Tensor, _widened, outputs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor
