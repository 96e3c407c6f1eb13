"""Sums over the rows of several clients, for the network as it stands."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlab.core import Pool, Rows, Tensors
from fedlab.core.model import Network
from fedlab.core.scoring import Scores

from .device import on_host

BLOCK_ROWS = 1024

RowScores = Callable[[Any, Rows, np.ndarray], Mapping[str, Tensor]]
"""From outputs, their rows and each row's client, to metrics with one value per row."""

Statistics = Callable[[Any, Rows], Mapping[str, Tensor]]


@torch.no_grad()
def row_sums(
    network: Network,
    clients: list[int],
    pool: Pool,
    score: RowScores,
    statistics: Statistics | None = None,
    skip_nan: bool = False,
) -> tuple[Scores[Tensor], Tensors]:
    """Each client's sums of the scores, and the statistics of all their rows together."""
    network.module.eval()
    numbers = torch.from_numpy(pool.row_numbers())
    places = np.repeat(np.arange(len(clients)), pool.sizes)
    found, tables = Scores[Tensor](), Tensors()

    def add(sums: dict[str, Any], name: str, place: np.ndarray, values: Tensor) -> None:
        by_client = np.bincount(place, values.double().cpu().numpy(), len(clients))
        sums[name] = sums.get(name, 0) + torch.from_numpy(by_client)

    for start in range(0, len(numbers), BLOCK_ROWS):
        rows = pool.rows.on(network.device).take(numbers[start : start + BLOCK_ROWS])
        place, outputs = places[start : start + BLOCK_ROWS], network(rows.inputs)
        for name, values in score(outputs, rows, np.array(clients)[place]).items():
            add(found.sums, name, place, values.nan_to_num() if skip_nan else values)
            if skip_nan:
                add(found.counts, name, place, ~values.isnan())
        if statistics:
            moved = on_host(outputs)
            if moved is not outputs:  # outputs that cannot move keep their rows beside them
                rows = rows.on(torch.device("cpu"))
            block = Tensors(statistics(moved, rows)).to("cpu")
            block = block.map(lambda t: t.double() if t.is_floating_point() else t.long())
            tables = tables + block if tables else block
    return found, tables
