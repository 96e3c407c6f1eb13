"""Sums over the rows of several clients, for the network as it stands."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedlab.core import Examples, Pool, Rows, Tensors
from fedlab.core.calling import FEATURES
from fedlab.core.network import Network
from fedlab.core.scoring import Scores
from fedlab.data.text.tokens import Tokens

from .block_size import rows_that_fit, spans
from .device import on_host

BLOCK_ROWS = 1024
_BLOCK_VALUES = 1 << 22

RowScores = Callable[[Any, Rows, np.ndarray], Mapping[str, Tensor]]
"""From outputs, their rows and each row's client, to metrics with one value per row."""

Statistics = Callable[[Any, Rows], Mapping[str, Tensor]]


class RowModels(Protocol):
    """A model for each client, in place of the one that the network holds."""

    block_rows: int

    def __call__(self, inputs: Any, places: np.ndarray) -> Any:
        """The outputs, given each row's client by its place in the pool."""


def blocks(pool: Pool, most: int, batch_size: int = 32) -> Iterator[slice | np.ndarray]:
    """The places in `pool.row_numbers()` that go through the model together."""
    inputs, sizes = pool.rows.inputs, pool.sizes.tolist()
    if isinstance(inputs, Tokens):
        yield from inputs.blocks(pool.row_numbers(), min(batch_size or most, most))
        return
    if not pool.rows.collated:
        shape = inputs.shape[1:] if isinstance(inputs, Tensor) else ()
        values = math.prod(inputs.shape if isinstance(inputs, Examples) else shape)
        yield from spans(sum(sizes), min(BLOCK_ROWS, most, max(1, _BLOCK_VALUES // max(values, 1))))
        return
    step, end = batch_size or min(BLOCK_ROWS, most), 0
    for size in sizes:
        first, end = end, end + size
        yield from (slice(start, min(start + step, end)) for start in range(first, end, step))


def block_rows(network: Network, pool: Pool) -> int:
    """The most rows of this pool that the network, in evaluation mode, should take at once."""
    if pool.rows.collated:  # its blocks are its batches
        return network.block_rows
    return rows_that_fit(network, pool.rows.inputs, torch.from_numpy(pool.row_numbers()))


@torch.no_grad()
def row_sums(
    network: Network,
    clients: list[int],
    pool: Pool,
    score: RowScores,
    statistics: Statistics | None = None,
    skip_nan: bool = False,
    batch_size: int = 32,
    models: RowModels | None = None,
    features: Tensor | None = None,
) -> tuple[Scores[Tensor], Tensors]:
    """Each client's sums of the scores, and the statistics of all their rows together.

    `features` are what the network's frozen body makes of each row.
    """
    network.module.eval()
    numbers = torch.from_numpy(pool.row_numbers())
    places = np.repeat(np.arange(len(clients)), pool.sizes)
    found, tables = Scores[Tensor](), Tensors()

    def add(sums: dict[str, Any], name: str, place: np.ndarray, values: Tensor) -> None:
        by_client = np.bincount(place, values.double().cpu().numpy(), len(clients))
        sums[name] = sums.get(name, 0) + torch.from_numpy(by_client)

    most = min(block_rows(network, pool), (models or network).block_rows)
    for block in blocks(pool, most, batch_size):
        rows = pool.rows.on(network.device).take(numbers[block])
        place = places[block]
        if models:
            outputs = models(rows.inputs, place)
        else:
            outputs = network(rows.inputs if features is None else {FEATURES: features[block]})
        for name, values in score(outputs, rows, np.array(clients)[place]).items():
            add(found.sums, name, place, values.nan_to_num() if skip_nan else values)
            if skip_nan:
                add(found.counts, name, place, ~values.isnan())
        if statistics:
            moved = on_host(outputs)
            if moved is not outputs:  # outputs that cannot move keep their rows beside them
                rows = rows.on(torch.device("cpu"))
            own = Tensors(statistics(moved, rows)).to("cpu")
            own = own.map(lambda t: t.double() if t.is_floating_point() else t.long())
            tables = tables + own if tables else own
    return found, tables
