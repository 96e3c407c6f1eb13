"""A table with the columns and levels that its clients agreed on."""

from dataclasses import replace

import numpy as np

from fedlab.core import Column, InputError, Schema, Table
from fedlab.data.spelling import recode
from fedlab.data.table import as_categories, require_room

OTHER = -1
"""The code of a value that is none of the agreed levels: one that sites withheld as too rare, or
one past `data.max_categories`."""


def agreed_columns(schema: Schema) -> list[Column]:
    """The inputs, then the sensitive columns, then the labels if the workload predicts."""
    classes = tuple(schema.outputs) if schema.task == "classification" else None
    return [*schema.columns, *schema.sensitive, *(Column(name, classes) for name in schema.labels)]


def as_agreed(table: Table, columns: list[Column]) -> Table:
    """Dense float64 values, with NaN where one is missing. A level is its place, or `OTHER`."""
    require_room((len(table), len(columns)), table.source)
    own = table.select([column.name for column in columns])
    values = np.array(own.dense(), np.float64, order="F")
    for index, (found, agreed) in enumerate(zip(own.columns, columns, strict=True)):
        if agreed.categories is not None:
            found, codes = as_categories(found, values[:, index])
            places = recode(codes, found.categories or (), agreed.categories)
            values[:, index] = np.where(np.isnan(codes), np.nan, places)
        elif found.categories:
            raise InputError(
                f"the column '{found.name}' of {table.source} holds text, "
                "but numbers in the training data."
            )
    return replace(table, values=values, columns=columns, open_ended=False)
