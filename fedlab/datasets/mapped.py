"""Rows that stay on disk until their client is picked."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedlab.core import Examples, ExampleSource, FilePath, InputError, Node, Partitioner

MAX_CLASSES = 1_000_000


class Mapped(ExampleSource):
    """Encoded rows of any total size, read from disk batch by batch."""

    path: FilePath
    """A folder with inputs.npy, and targets.npy: class numbers, 0/1 labels or real values."""

    def client_count(self, clients: Partitioner) -> None:
        """None of its own, which is known without loading it."""

    def examples(self, node: Node, seed: int) -> Examples:
        inputs, targets = (_open(Path(self.path, f"{name}.npy")) for name in ("inputs", "targets"))
        if inputs.ndim < 2 or targets.ndim not in (1, 2) or not 0 < len(inputs) == len(targets):
            raise InputError(
                f"{self.path}: inputs.npy has the shape {inputs.shape} and targets.npy "
                f"{targets.shape}. Each needs one row for every example."
            )
        if targets.ndim == 1 and targets.dtype.kind != "f":
            if not 0 <= targets.min() <= targets.max() < MAX_CLASSES:
                raise InputError(f"{self.path}: classes must go from 0 to under {MAX_CLASSES:,}.")
            task, outputs, values = "classification", int(targets.max()) + 1, targets.astype("i8")
        else:
            values = targets.reshape(len(targets), -1).astype(np.float32)
            task, outputs = (
                "regression" if targets.dtype.kind == "f" else "multilabel",
                len(values[0]),
            )
        names = [str(output) for output in range(outputs)]
        return _OnDisk(inputs, torch.from_numpy(values), names, inputs.shape[1:], task=task)  # type: ignore[arg-type]


class _OnDisk(Examples):
    def __getitem__(self, index: np.ndarray) -> Tensor:
        return torch.from_numpy(np.take(self.items, index, axis=0).astype(np.float32))


def _open(path: Path) -> np.ndarray:
    try:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot map {path}: {error}. Write it with numpy.save.") from None
    if array.dtype.kind not in "biuf" or not array.flags.c_contiguous:
        raise InputError(f"{path} must hold numbers, row by row (C order).")
    return array
