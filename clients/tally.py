"""Sums over a client's training rows, for a model's start or for a penalty."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fedlab.base.tensors import Tensors
from fedlab.core.data.rows import Pool, Rows, dense
from fedlab.core.metrics.metric import Penalty
from fedlab.core.models.model import Network

from .training.evaluation import BLOCK_ROWS


def class_sums(pool: Pool, classes: int) -> Tensors:
    def sums(rows: Rows) -> dict[str, Tensor]:
        hot = F.one_hot(rows.targets, classes)
        return {
            "inputs": hot.T.double() @ dense(rows.inputs).flatten(1).double(),
            "rows": hot.sum(0),
        }

    return _added(pool.rows, pool, sums)


def penalty_sums(
    pool: Pool, penalty: Penalty, network: Network, weights: Mapping[str, Tensor]
) -> Tensors:
    network.load(weights)
    network.module.eval()
    everyone = pool.rows.on(network.device)
    return _added(everyone, pool, lambda rows: penalty.statistics(network(rows.inputs), rows))


def per_row(sums: Tensors, pool: Pool) -> Tensors:
    return sums.map(Tensor.double) / float(pool.sizes.sum())


@torch.no_grad()
def _added(rows: Rows, pool: Pool, sums: Callable[[Rows], Mapping[str, Tensor]]) -> Tensors:
    total = Tensors()
    for block in torch.from_numpy(pool.row_numbers()).split(BLOCK_ROWS):
        found = Tensors(sums(rows.take(block))).to("cpu")
        total = total + found if total else found
    return total
