"""How much a client's loss depends on each channel: the Fisher information of its activations."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .products import Product, catching


@dataclass
class Importance:
    """That of one layer."""

    fisher: Tensor
    """Δ_o of each channel."""
    weights: int
    multiplications: int

    @property
    def score(self) -> float:
        """The paper also divides both costs by their maxima, which changes no ranking."""
        return float(self.fisher.sum()) / (self.weights * self.multiplications)


class _RowsUnknown(Exception):
    """A layer's outputs do not have the batch's rows along their first axis."""


def importances(
    module: nn.Module,
    layers: Sequence[str],
    mean_loss: Callable[[Tensor], Tensor],
    numbers: Tensor,
    batch_size: int,
) -> dict[str, Importance]:
    """Those of the layers that the loss depends on. `mean_loss` takes some of the row `numbers`."""
    totals: dict[str, Tensor] = {}
    multiplications = Counter[str]()
    for batch in numbers.split(batch_size):
        try:
            slopes = _slopes(module, layers, mean_loss, batch, multiplications)
        except _RowsUnknown:
            return importances(module, layers, mean_loss, numbers, 1)
        for name, slope in slopes.items():
            totals[name] = totals.get(name, 0) + slope.cpu().double().square().sum(0)
    found = {}
    for name, total in totals.items():
        if total.sum() > 0:
            weights = module.get_parameter(f"{name}.weight").numel()
            found[name] = Importance(total / (2 * len(numbers)), weights, multiplications[name])
    return found


@torch.enable_grad()
def _slopes(
    module: nn.Module,
    layers: Sequence[str],
    mean_loss: Callable[[Tensor], Tensor],
    batch: Tensor,
    multiplications: Counter[str],
) -> dict[str, Tensor]:
    """Σ_d a g for each row and channel, which is the gradient of a factor of 1 on that channel."""
    factors: dict[str, Tensor] = {}

    def scaled(product: Product) -> Tensor:
        outputs, axis, rows = product.outputs, product.axis, len(batch)
        if rows > 1 and (axis == 0 or len(outputs) != rows):
            raise _RowsUnknown
        multiplications[product.name] += product.multiplications
        ones = outputs.new_ones(rows, outputs.shape[axis], requires_grad=True)
        shape = [rows] + [1] * (outputs.ndim - 1)
        shape[axis] = -1
        return outputs * factors.setdefault(product.name, ones).view(shape)

    with catching(module, layers, scaled):
        loss = mean_loss(batch) * len(batch)
    if not (factors and loss.requires_grad):
        return {}
    found = torch.autograd.grad(loss, [*factors.values()], materialize_grads=True)
    return dict(zip(factors, found, strict=True))
