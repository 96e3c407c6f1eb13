"""`Schema.encode_inputs` in operations that `torch.export` can trace."""

import math

import torch
from torch import Tensor, nn

from fedlab.core import Column, Schema
from fedlab.data.encoding import width
from fedlab.data.names import is_negative


class Encoding(nn.Module):
    """A category comes as its place in the column's list. Any other number there is unknown."""

    divisor: Tensor
    fill: Tensor
    centre: Tensor
    scale: Tensor
    sources: Tensor
    rules: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.shape = schema.shape
        self.has_categories = any(column.categories is not None for column in schema.columns)
        axes = 1 if schema.columns else len(schema.shape)
        numbers = {
            "divisor": schema.sparse_scale or [1.0],
            "fill": schema.mean,
            "centre": schema.mean if schema.scale else [0.0],
            "scale": schema.scale or [1.0],
        }
        for name, own in numbers.items():
            by_channel = torch.tensor(own, dtype=torch.float64).view(-1, *[1] * (axes - 1))
            self.register_buffer(name, by_channel)
        if self.has_categories:
            columns = sorted(enumerate(schema.columns), key=lambda pair: width(pair[1]) > 1)
            sources = [place for place, column in columns for _ in range(width(column))]
            rules = [rule for _, column in columns for rule in _rules(column)]
            self.register_buffer("sources", torch.tensor(sources))
            self.register_buffer("rules", torch.tensor(rules, dtype=torch.float64).T.contiguous())

    def forward(self, rows: Tensor) -> Tensor:
        # Dividing takes any type to float64. A cast would tie the program to one type of input.
        values = rows / self.divisor
        values = (torch.where(values.isnan(), self.fill, values) - self.centre) / self.scale
        if self.has_categories:
            codes, (middle, step, high, low) = rows[:, self.sources], self.rules.unbind()
            levels = middle + step * (codes == high) - step * (codes == low)
            values = torch.where(middle.isnan(), values[:, self.sources], levels)
        return values.float().reshape(-1, *self.shape)


def _rules(column: Column) -> list[tuple[float, float, float, float]]:
    """For each input that the column becomes: its value for an unknown category, a step, and the
    categories that lie this step above and below. A number has none of these."""
    none = math.nan
    match column.categories:
        case None:
            return [(none, none, none, none)]
        case ():
            return [(0, 0, none, none)]
        case (only,):
            return [(0, not is_negative(only), 0, none)]
        case (_, _):
            return [(0.5, 0.5, 1, 0)]
    return [(0, 1, code, none) for code in range(width(column))]
