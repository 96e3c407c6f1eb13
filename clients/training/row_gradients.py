"""Clips each row's gradient. In a linear layer that is never formed: ghost clipping."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedlab.base.tensors import is_finite
from fedlab.core import Tensors
from fedlab.core.stacked import Gradient, Outer


class RowGradients:
    """Some rows' gradients, stacked along a first axis of rows."""

    def __init__(self, gradients: Mapping[str, Gradient]) -> None:
        self._whole, self._factored = Tensors(), dict[str, Outer]()
        for name, g in gradients.items():
            if isinstance(g, Tensor):
                self._whole[name] = g
                continue
            assert isinstance(g, Outer)
            g = Outer(*(side.to(_at_least_float32(side)) for side in (g.left, g.right)))
            if g.left.shape[1] == 1:
                self._factored[name] = g
            else:  # the norm of a sum of products could cancel, and so come out too small
                self._whole[name] = g.dense(g.left)
        lengths = [_lengths(g.left) * _lengths(g.right) for g in self._factored.values()]
        lengths += map(_lengths, self._whole.values())
        self.norms: Tensor = torch.linalg.vector_norm(torch.stack(lengths), dim=0)
        if not is_finite(self.norms):  # such a row gets the factor 0, and 0 · NaN is NaN
            self._whole = self._whole.map(_finite)
            for g in self._factored.values():
                g.left, g.right = _finite(g.left), _finite(g.right)

    def add_to(self, total: Tensors, factors: Tensor) -> None:
        """Add the rows' weighted sum to a stack of one client."""
        for name, g in self._whole.items():
            total[name].view(-1).addmv_(g.reshape(len(g), -1).T, factors.to(g))
        for name, outer in self._factored.items():
            left = outer.left * factors.to(outer.left)[:, None, None]
            Outer(left.transpose(0, 1), outer.right.transpose(0, 1)).add_to(total[name], 1)


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _lengths(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack.reshape(len(stack), -1), dim=1).double()


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)
