"""Puts the rows of clients with personal models in one batch, where their adapter allows it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedlab.base.randomness import seeded_globals
from fedlab.core import Adapter, LearningExperiment, Pool, Tensors
from fedlab.core.calling import logits_of
from fedlab.core.network import Network
from fedlab.data.text.tokens import Tokens

logger = logging.getLogger("fedlab")

_MOST_CLIENTS = 256
_MOST_VALUES = 1 << 22  # of the clients' own tensors, as a chunk or a batch holds them
_FEW_ROWS = 32  # a client with more fills batches by itself


class PersonalModels:
    """The tensors that some clients keep. All others are those that the network holds."""

    def __init__(
        self, network: Network, adapter: Adapter, weights: Sequence[Mapping[str, Tensor]]
    ) -> None:
        self._network, self._adapter = network, adapter
        self.block_rows = min(network.block_rows, _copies_that_fit(network))
        self._stacks = Tensors()
        for name, first in network.initial.only(network.kept).items():
            self._stacks[name] = torch.stack([own.get(name, first).to(first) for own in weights])

    def __call__(self, inputs: Any, places: np.ndarray) -> Any:
        index = torch.from_numpy(places).to(self._network.device)
        weights = self._stacks.map(lambda stack: stack.index_select(0, index))
        with self._adapter.by_row(self._network.module, weights):
            return self._network(inputs)


def chunk_size(network: Network) -> int:
    return min(_MOST_CLIENTS, _copies_that_fit(network))


def clients_to_join(
    experiment: LearningExperiment,
    network: Network,
    clients: list[int],
    load: Callable[[list[int]], Pool],
) -> list[int]:
    """Those that gain from shared batches. A rule picks them, and never a timing."""
    adapter = experiment.adapter
    if not (adapter and experiment.model.batchable) or min(len(clients), chunk_size(network)) < 2:
        return []
    if not adapter.varies_by_row(network.module, network.kept):
        return []
    try:
        pool = load(clients)
        if pool.rows.collated and not isinstance(pool.rows.inputs, Tokens):
            return []
        small = np.flatnonzero((pool.sizes > 0) & (pool.sizes < _FEW_ROWS))
        if len(small) > 1 and _keeps_rows_apart(network, adapter, pool.of(small[:2])):
            return [clients[place] for place in small]
    except Exception as error:  # if a client is at fault, scoring it alone will tell
        logger.debug("personal models cannot share a batch", exc_info=error)
    return []


@torch.no_grad()
def _keeps_rows_apart(network: Network, adapter: Adapter, pool: Pool) -> bool:
    """Whether two rows, each with random weights of its own, get together what they get alone.

    A model may put another axis first, or read a layer's weight without calling the layer.
    """
    rows, numbers = pool.rows.on(network.device), torch.from_numpy(pool.members[pool.starts])
    network.module.eval()
    with seeded_globals(0, "probe"):
        kept = network.initial.only(network.kept)
        weights = [kept.map(lambda t: t + 0.2 * torch.randn_like(t)) for _ in numbers]
        network.load({})
        models = PersonalModels(network, adapter, weights)
        together = logits_of(models(rows.take(numbers).inputs, np.arange(len(numbers))))
        for own, number, found in zip(weights, numbers, together, strict=True):
            network.load(own)
            alone = logits_of(network(rows.take(number[None]).inputs))[0]
            unpadded = found[: len(alone)] if alone.ndim else found
            if not (unpadded - alone).abs().max() <= 1e-4 * alone.abs().max():
                return False
    return True


def _copies_that_fit(network: Network) -> int:
    values = sum(network.initial[name].numel() for name in network.kept)
    return max(1, _MOST_VALUES // values)
