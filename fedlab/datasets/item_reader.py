"""Joins a PyTorch `Dataset`'s items into a batch, and turns its labels into targets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedlab.core import InputError, PluginName
from fedlab.data.rows import IGNORED
from fedlab.data.source import LimitedSource
from fedlab.plugins import registry

from .items import Layout, collate, single_precision

TaskName = Literal["classification", "multilabel", "regression", "segmentation", "tagging"]


class ItemSettings(LimitedSource):
    """What the sources of PyTorch data sets have in common."""

    label: str | int | None = None
    """The label's key in a dict, or its place in a tuple. By default a usual name, such as y."""
    inputs: list[str | int] | None = Field(None, min_length=1)
    """The keys or places of the model's inputs. By default all others that hold no text."""
    collate: PluginName | None = None
    """A function that joins a list of items into a batch, as a DataLoader's `collate_fn` does."""
    tokens: bool | None = None
    """Whether integer inputs stay integers. By default if read lazily, or for an embedding."""
    padding: int = 0
    """The token with which shorter sequences are filled up."""
    ignore_label: int = IGNORED
    """The label of pixels or tokens that do not count, such as 255."""
    task: TaskName | None = None
    """What the labels are. By default it follows from their shape and values."""
    class_names: list[str | int] | None = Field(None, min_length=2)
    """All classes, in the order of the model's outputs. By default those that the rows have."""
    test_fraction: float = Field(0.2, ge=0, lt=1)
    """The share of rows to hold out, unless the data comes with test rows."""
    validation_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of rows to hold out for validation."""


@dataclass
class Batch:
    whole: Any
    """As the user's own DataLoader would yield it."""
    inputs: Any
    labels: Tensor


class ItemReader:
    def __init__(self, settings: ItemSettings, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self._collate = registry.find_object(settings.collate) if settings.collate else None
        self.layout: Layout | None = None

    def batch(self, items: list[Any]) -> Batch:
        settings = self.settings
        whole: Any = self._collate(items) if self._collate else None
        if self.layout is None:
            first = whole if self._collate else items[0]
            self.layout = Layout.of(first, settings.label, settings.inputs)
        if not self._collate:
            whole = collate(items, self.layout.label, settings.padding)
        inputs, labels = self.layout.inputs_of(whole), whole[self.layout.label]
        inputs = single_precision(inputs, integers=settings.tokens is False)
        return Batch(whole, inputs, self._numbers(labels, len(items)))

    def targets(self, batch: Batch, task: str) -> Tensor:
        labels = batch.labels
        if task == "classification":
            return labels.reshape(-1).long()
        if task in ("multilabel", "regression"):
            return (labels[:, None] if labels.ndim == 1 else labels).float()
        if task == "segmentation" and labels.ndim > 2:
            labels = labels.squeeze(1)
        labels = labels.nan_to_num(IGNORED).long()
        counts = labels != self.settings.ignore_label
        attended = batch.inputs.get("attention_mask") if isinstance(batch.inputs, Mapping) else None
        if attended is not None and attended.shape == labels.shape:
            counts &= attended != 0
        return labels.where(counts, IGNORED)

    def _numbers(self, labels: Any, rows: int) -> Tensor:
        if isinstance(labels, list | tuple) and all(isinstance(name, str) for name in labels):
            names = [*map(str, self.settings.class_names or ())]
            if unknown := {*labels} - {*names}:
                raise InputError(
                    f"the label '{min(unknown)}' is text. List all classes in data.class_names."
                )
            labels = [names.index(name) for name in labels]
        labels = torch.as_tensor(labels)
        if labels.shape[:1] != (rows,):
            raise InputError(
                f"data.collate must give a label for each item, but gave the shape "
                f"{tuple(labels.shape)} for {rows}."
            )
        return labels
