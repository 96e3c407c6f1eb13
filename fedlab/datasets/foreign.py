"""Data sets of other libraries: a PyTorch `Dataset`, and Flower Datasets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor
from torch.utils.data import IterableDataset

from fedlab.core import (
    Column,
    FilePath,
    InputError,
    Node,
    PluginName,
    Table,
    TableSource,
    seeded_torch,
)
from fedlab.data.readers.arrays import array_table
from fedlab.data.table import require_room
from fedlab.plugins import registry


class TorchDataset(TableSource):
    """A PyTorch `Dataset` of (input, label) pairs. It is read into memory once."""

    guesses_classes = True

    dataset: PluginName
    """The data set, or a class or function that makes it."""
    test_dataset: PluginName | None = None
    """The held-out rows, if they are a data set of their own."""
    root: FilePath | None = None
    """A path, given to the class or function as its first argument. A real site gives its own."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""

    def at_site(self, path: str) -> "TorchDataset":
        return self.model_copy(update={"root": path, "test_dataset": None})

    def tables(self, node: Node) -> tuple[Table, Table | None]:
        return self._read(self.dataset), self._read(
            self.test_dataset
        ) if self.test_dataset else None

    def _read(self, name: str) -> Table:
        found, source = registry.find("data", name), f"the data set '{name.rpartition(':')[2]}'"
        if not callable(found) and (self.root or self.options):
            raise InputError(f"{source} takes no path or options. Name its class, or a function.")
        try:
            with seeded_torch(0, "dataset"):  # every node must draw the same rows
                root = [self.root] if self.root else []
                made = found(*root, **self.options) if callable(found) else found
                inputs, labels = _pairs(made, source)
        except InputError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"cannot read {source}: {type(error).__name__}: {error}") from error
        table = array_table(inputs, labels, source)
        if labels.dtype.kind in "bui" and len(table.labels) == 1:
            table.task = "classification"  # PyTorch's own convention
        return table


def _pairs(dataset: Any, source: str) -> tuple[np.ndarray, np.ndarray]:
    streamed = isinstance(dataset, IterableDataset)
    items: Iterable[Any] = dataset if streamed else (dataset[i] for i in range(len(dataset)))
    inputs, labels = list[np.ndarray](), list[np.ndarray]()
    for item in items:
        pair = list(item.values()) if isinstance(item, Mapping) else item
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"each item of {source} must be a pair (input, label).")
        inputs.append(_array(pair[0]))
        labels.append(_array(pair[1]))
        if (inputs[-1].shape, labels[-1].shape) != (inputs[0].shape, labels[0].shape):
            raise InputError(f"item {len(inputs) - 1} of {source} has another shape than item 0.")
        require_room((len(inputs if streamed else dataset), *inputs[0].shape), source)
    if not inputs:
        raise InputError(f"{source} has no rows.")
    return np.stack(inputs), np.stack(labels)


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "getbands"):
        from fedlab.data.readers.images import shape_of, to_array

        return to_array(value, shape_of(value))
    return np.array(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)


class FlowerDataset(TableSource):
    """A data set that Flower Datasets loads, from the Hugging Face Hub or from a folder."""

    guesses_classes = True

    dataset: str | None = None
    """Its name on the Hub, such as "ylecun/mnist"."""
    root: FilePath | None = None
    """In place of a name: a folder that holds it."""
    subset: str | None = None
    """Its configuration, if it has several."""
    label: str | list[str] = "label"
    """The column or columns to predict."""
    shape: list[Annotated[int, Field(ge=1)]] | None = Field(None, min_length=3, max_length=3)
    """The channels, height and width that images get. By default those of the first."""

    def tables(self, node: Node) -> tuple[Table, Table | None]:
        if (self.dataset is None) == (self.root is None):
            raise InputError(
                "set one of data.dataset (a name on the Hub) and data.root (a folder)."
            )
        # Both libraries report their use unless told not to, and read this on import.
        os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        try:
            from flwr_datasets import FederatedDataset
        except ImportError:
            raise InputError(
                "data.name: Flower Datasets is an extra. "
                'Install it with: pip install "fedlab-flower[datasets]"'
            ) from None
        name, loaded = self.dataset or self.root, dict[str, Any]()
        if self.root and not Path(self.root).is_dir():
            raise InputError(f"data.root: {self.root} is no folder.")
        try:
            federated = FederatedDataset(
                dataset=name,
                subset=self.subset,
                preprocessor=lambda splits: loaded.update(splits) or splits,
                partitioners={},
                shuffle=False,
            )
            train = federated.load_split("train")
        except Exception as error:  # the loader has no common class of errors
            raise InputError(f"Flower Datasets cannot load '{name}': {error}") from error
        test = loaded.get("test", loaded.get("validation"))
        first = self._table(train, f"'{name}'", self.shape)
        if test is None:
            return first, None
        return first, self._table(test, f"the test rows of '{name}'", first.input_shape)

    def _table(self, split: Any, source: str, shape: Sequence[int] | None) -> Table:
        from datasets import ClassLabel, Image

        from fedlab.data.readers.frames import from_arrow

        features = split.features
        images = [
            n for n, kind in features.items() if isinstance(kind, Image) and n not in self.ignore
        ]
        arrow = split.remove_columns(images[:1]).with_format("arrow")[:]
        table = from_arrow(arrow, source, self.categorical, self.ignore)
        for name, kind in features.items():
            if isinstance(kind, ClassLabel) and name not in self.ignore:
                codes = np.array(arrow.column(name).fill_null(-1), float)
                column = Column(name, tuple(kind.names), declared=True)
                table = table.with_column(column, np.where(codes < 0, np.nan, codes))
        table.labels = table.select(
            [self.label] if isinstance(self.label, str) else self.label
        ).names
        if np.isnan(table.select(table.labels).dense()).any():
            raise InputError(f"some rows of {source} miss their label.")
        if images:
            table.arrays = _pixels(split.select_columns(images[0]), images[0], shape, source)
        return table


def _pixels(split: Any, name: str, shape: Sequence[int] | None, source: str) -> np.ndarray:
    from fedlab.data.readers.images import shape_of, to_array

    shape = shape or shape_of(split[0][name])
    require_room((len(split), *shape), source)
    return np.stack([to_array(row[name], shape) for row in split])
