from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedlab.core import InputError

from .layers import linear_layers, sizes_of
from .lora import A, B, LoRA
from .peft_files import lora_files


class PiSSA(LoRA):
    """LoRA whose factors start as the r largest singular components of the weight.

        W = U S Vᵀ,   B = U_r √S_r,   A = √S_r V_rᵀ,   and W − B A is frozen

    Meng, Wang and Zhang 2024, "PiSSA: Principal Singular Values and Singular Vectors Adaptation
    of Large Language Models".
    """

    initialization: ClassVar[bool | str] = "pissa"

    def attach(self, module: nn.Module, body: Sequence[str]) -> None:
        """peft decomposes no convolution."""
        layers = (name for name in linear_layers(module, body))
        others = {name for name in layers if module.get_submodule(name).weight.ndim > 2}  # type: ignore[operator]
        if self.targets and (listed := [n for n in others if n.endswith(tuple(self.targets))]):
            raise InputError(f"adapter.targets: pissa takes no convolution, as '{min(listed)}' is.")
        if others and others == {*linear_layers(module, body)}:
            raise InputError("adapter: pissa needs linear layers outside the head. Use lora.")
        super().attach(module, [name for name in body if name not in others])

    def check_layers(self, layers: Mapping[str, nn.Module]) -> None:
        for name, layer in layers.items():
            if self.rank > (most := min(sizes_of(layer))):
                raise InputError(f"adapter.rank: '{name}' has only the rank {most}. Lower it.")

    @torch.no_grad()
    def start(self, layer: Any, seed: int, place: int) -> None:
        """The signs of singular vectors are arbitrary, and all machines must choose alike."""
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
        signs = a.gather(1, a.abs().argmax(1, keepdim=True)).sign()
        a.data, b.data = (a * signs).contiguous(), (b * signs.T).contiguous()

    def needs(self) -> dict[str, str]:
        if self.ranks:  # which would take components out of the pretrained weight
            raise InputError("adapter.ranks does not work with pissa. Use lora.")
        return super().needs()

    def as_peft(
        self, module: nn.Module, first: Mapping[str, Tensor]
    ) -> tuple[Any, dict[str, Tensor]]:
        """B A − B₀ A₀ is a LoRA of twice the rank, which fits the model as it is published."""
        scale, changes = (self.alpha or self.rank) / self.rank, {}
        for name, (b, a) in self.factors(module).items():
            before = -scale * first[name + B], first.get(name + A, a)
            changes[name] = torch.cat([b, before[0]], 1), torch.cat([a, before[1]])
        return lora_files(changes)
