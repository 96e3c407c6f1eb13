"""Columns that tell which groups a row belongs to. They are no inputs of the model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedlab.base.errors import InputError

from .spelling import recode
from .table import Column, Table, as_categories, require_room


def groups_of(columns: Sequence[Column]) -> dict[str, str]:
    """Each group's name, such as "sex=Female", with its column. An amount is one group."""
    groups: dict[str, str] = {}
    for column in columns:
        endings = [""] if column.categories is None else [f"={c}" for c in column.categories]
        groups |= {column.name + ending: column.name for ending in endings}
    return groups


def memberships(table: Table, columns: Sequence[Column]) -> Tensor | None:
    """By row and group: 1 or 0, or the amount. A row with a missing value is in no group."""
    if not columns:
        return None
    require_room((len(table), len(groups_of(columns))), table.source)
    blocks = []
    for agreed in columns:
        own, values = table.column(agreed.name)
        if agreed.categories is not None:
            own, values = as_categories(own, values)
            codes = recode(values, own.categories or (), agreed.categories)
            blocks.append(codes[:, None] == np.arange(len(agreed.categories)))
        elif own.categories or (values < 0).any():
            raise InputError(
                f"data.sensitive_amounts: '{own.name}' of {table.source} must hold numbers of 0 "
                "or more, which weigh the rows. Shift them, or list it in data.sensitive."
            )
        else:
            blocks.append(np.nan_to_num(values)[:, None])
    return torch.from_numpy(np.hstack(blocks, dtype=np.float32))
