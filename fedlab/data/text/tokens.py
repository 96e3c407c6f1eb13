"""Rows of tokens, which are padded only when a batch is taken."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..rows import IGNORED, Rows

_BLOCK_TOKENS = 1024


class Tokens:
    """Indexed by row numbers, it gives a model's keyword arguments, padded to the longest row."""

    def __init__(
        self, parts: Mapping[str, Sequence[Any]], pad: int, unscored: Sequence[int] = ()
    ) -> None:
        """`unscored` is the number of each row's first tokens that a language model is given."""
        self.lengths = np.array([*map(len, parts["input_ids"])], np.int64)
        self.shape = (len(self.lengths),)
        self._starts, self._pad = np.cumsum(self.lengths) - self.lengths, pad
        none = np.empty(0, np.int32)
        self._flat = {name: np.concatenate([none, *rows]) for name, rows in parts.items()}
        self._unscored = np.array(unscored or np.ones_like(self.lengths), np.int64)

    def __getitem__(self, index: np.ndarray) -> dict[str, Tensor]:
        return self.padded(index)

    def padded(self, index: np.ndarray, left: bool = False) -> dict[str, Tensor]:
        lengths = self.lengths[index, None]
        places = np.arange(width := lengths.max(initial=1)) - left * (width - lengths)
        real = (places >= 0) & (places < lengths)
        at = (self._starts[index, None] + places) * real
        batch = {
            name: np.where(real, flat[at], self._pad if name == "input_ids" else 0)
            for name, flat in self._flat.items()
        }
        batch["attention_mask"] = real
        return {name: torch.from_numpy(part).long() for name, part in batch.items()}

    def next_tokens(self, index: np.ndarray, batch: Mapping[str, Tensor]) -> Tensor:
        """What each position of these rows' batch should predict."""
        ids = batch["input_ids"]
        following = np.arange(1, ids.shape[1] + 1)
        scored = (following >= self._unscored[index, None]) & (
            following < self.lengths[index, None]
        )
        return ids.roll(-1, 1).where(torch.from_numpy(scored), IGNORED)

    def blocks(self, numbers: np.ndarray, most: int) -> Iterator[np.ndarray]:
        """Places among these rows to score together: of like length, so that little is padding."""
        order = np.argsort(-self.lengths[numbers], kind="stable")
        while len(order):
            count = min(most, max(_BLOCK_TOKENS // self.lengths[numbers[order[0]]], 1))
            yield order[:count]
            order = order[count:]


class TokenRows(Rows):
    collated: ClassVar[bool] = True


class NextTokenRows(TokenRows):
    """For a language model, whose targets are its inputs."""

    knows_targets: ClassVar[bool] = False

    def take(self, index: Tensor) -> Rows:
        batch = self.inputs[numbers := index.cpu().numpy()]
        return Rows(batch, self.inputs.next_tokens(numbers, batch).to(self.targets.device))
