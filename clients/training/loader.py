"""One client's rows, as a user's own function expects them, and what that function returns."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedlab.core import InputError, Metrics, Pool, Rows
from fedlab.data.rows import map_parts


class ClientRows(Dataset):
    def __init__(self, pool: Pool) -> None:
        self._rows, self._numbers = pool.rows, torch.from_numpy(pool.row_numbers())

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Any:
        row = self._rows.take(self._numbers[index, None])
        return map_parts(row.for_loop(torch.device("cpu")), _only_row)


def _only_row(part: Any) -> Any:
    return map_parts(part, _only_row) if isinstance(part, Mapping | tuple) else part[0]


class Loader(DataLoader):
    """Yields batches on the device. `batches(n)` has the rows of the n-th pass."""

    def __init__(
        self,
        pool: Pool,
        batch_size: int,
        length: int,
        batches: Callable[[int], Iterator[Rows]],
        device: torch.device,
    ) -> None:
        super().__init__(ClientRows(pool), batch_size or int(pool.sizes[0]))
        self._length, self._batches, self._device = length, batches, device
        self._passes = count()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in self._batches(next(self._passes)):
            yield batch.for_loop(self._device)


def returned_metrics(name: str, value: Any, split: str) -> Metrics:
    """Nothing, a loss, a pair of loss and accuracy, or a dict, as numbers by their bare names."""
    if value is None:
        return {}
    if isinstance(value, tuple | list) and len(value) == 2:
        value = dict(zip(("loss", "accuracy"), value, strict=True))
    named = value if isinstance(value, Mapping) else {"loss": value}
    for number in named.values():
        is_scalar = isinstance(number, Tensor | np.ndarray) and number.reshape(-1).shape == (1,)
        if not (is_scalar or isinstance(number, Real)):
            raise InputError(
                f"{name} returned a {type(number).__name__}. It must return a loss, a pair of loss "
                "and accuracy, or a dict of numbers, and train the model in place."
            )
    return {
        str(key).removeprefix(f"{split}_"): float(n if isinstance(n, Real) else n.item())
        for key, n in named.items()
    }
