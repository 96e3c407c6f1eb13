"""The [inco] table: the update of a stage's first layer adjusts those of its later layers."""

import re
from typing import Literal

from torch import Tensor

from fedlab.core import Settings, Tensors

_NEAR_ZERO = 1e-12


class Adjustment(Settings):
    """How a layer's update g is combined with the update g₀ of its anchor.

    sum          g + g₀
    normalized   s (ĝ + ĝ₀)      ĝ = g / ‖g‖,  s = (‖g‖ + ‖g₀‖) / 2
    projected    g − θ g₀        θ = ⟨g₀, g⟩ / ‖g₀‖²
    full         s (ĝ − θ ĝ₀)    θ = ⟨ĝ₀, ĝ⟩
    """

    rule: Literal["none", "sum", "normalized", "projected", "full"] = "full"
    """`none` is plain heterogeneous averaging."""
    mode: Literal["always", "conflict-only"] = "always"
    """When to project: always, as the authors do, or only if θ < 0, as their theorem says."""

    def adjust(self, delta: Tensors) -> Tensors:
        pairs = anchors(delta).items()
        return Tensors(delta | {name: self.combine(delta[name], delta[to]) for name, to in pairs})

    def combine(self, g: Tensor, g0: Tensor) -> Tensor:
        norm, norm0, scale = float(g.norm()), float(g0.norm()), 1.0
        if self.rule == "none" or min(norm, norm0) < _NEAR_ZERO:
            return g
        if self.rule in ("normalized", "full"):
            g, g0, scale = g / norm, g0 / norm0, (norm + norm0) / 2
        if self.rule in ("sum", "normalized"):
            return scale * (g + g0)
        theta = float((g0 * g).sum() / g0.square().sum())
        return scale * (g - (theta if self.mode == "always" else min(theta, 0)) * g0)


def anchors(tensors: Tensors) -> dict[str, str]:
    """For each weight that is adjusted, the first one of its stage that has the same shape.

    A stage is what a name has before its first number, as layer2 in layer2.0.conv1.weight. Left
    out are vectors, tensors outside any stage, and the last matrix, which is the head.
    """
    first: dict[tuple[str, tuple[int, ...]], str] = {}
    found = {}
    for name in [name for name, tensor in tensors.items() if tensor.ndim > 1][:-1]:
        if stage := re.match(r"(|.*?\.)\d+\.", name):
            found[name] = first.setdefault((stage[1], tuple(tensors[name].shape)), name)
    return {name: anchor for name, anchor in found.items() if name != anchor}
