"""Sums over a client's training rows, for a model's start or for a penalty."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fedlab.core import Penalty, Pool, Rows, Tensors
from fedlab.core.network import Network

from ..training.scoring import BLOCK_ROWS, block_rows, blocks


def penalty_sums(
    pool: Pool, penalty: Penalty, network: Network, weights: Mapping[str, Tensor]
) -> Tensors:
    network.load(weights)
    network.module.eval()
    everyone = pool.rows.on(network.device)

    def sums(rows: Rows) -> Mapping[str, Tensor]:
        return penalty.statistics(network(rows.inputs), rows)

    return added(everyone, pool, sums, block_rows(network, pool))


def per_row(sums: Tensors, pool: Pool) -> Tensors:
    return sums.map(Tensor.double) / float(pool.sizes.sum())


@torch.no_grad()
def added(
    rows: Rows, pool: Pool, sums: Callable[[Rows], Mapping[str, Tensor]], most: int = BLOCK_ROWS
) -> Tensors:
    total, numbers = Tensors(), torch.from_numpy(pool.row_numbers())
    for block in blocks(pool, most):
        found = Tensors(sums(rows.take(numbers[block]))).to("cpu")
        total = total + found if total else found
    return total
