"""Several files' rows as one table, under the rules by which real sites agree."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from fedlab.base.errors import InputError

from .census import common_names
from .names import has_case_twins, recode, spellings
from .table import Column, Table, require_room


def join(tables: list[Table], source: str) -> Table:
    first, sources = tables[0], [table.source for table in tables]
    open_ended = all(table.open_ended for table in tables)
    labels = common_names(sources, [table.labels for table in tables], "label", open_ended)
    names = common_names(sources, [table.names for table in tables], "column", open_ended)
    parts = [table.select(names) for table in tables]
    columns = [_unify(parts, index) for index in range(len(names))]
    values = [part.values for part in parts]
    sparse = all(map(issparse, values))
    return replace(
        first,
        values=vstack(values, "csr") if sparse else np.vstack([part.dense() for part in parts]),
        columns=columns,
        labels=labels,
        arrays=_arrays(tables, source),
        source=source,
        lines=first.lines[:0],
    )


def _unify(parts: list[Table], index: int) -> Column:
    """Recode one column of every part to their joint categories."""
    columns = [part.columns[index] for part in parts]
    if all(column.categories == columns[0].categories for column in columns):
        return columns[0]
    lists = [column.categories or () for column in columns]
    spelt = spellings({name for own in lists for name in own}, any(map(has_case_twins, lists)))
    joint = Column(columns[0].name, tuple(dict.fromkeys(spelt.values())))
    for part, own in zip(parts, columns, strict=True):
        codes = part.values_at(index)
        if own.categories is None and not np.isnan(codes).all():
            textual = next(other for other in parts if other.columns[index].categories)
            raise InputError(
                f"the column '{own.name}' holds text in {textual.source}, but numbers in "
                f"{part.source}. Correct it, or list it in data.categorical."
            )
        codes = recode(codes, own.categories or (), joint.categories or ())
        codes = np.where(codes < 0, np.nan, codes)
        if isinstance(part.values, csr_array):
            part.values = part.with_column(own, codes).values
        else:
            part.values[:, index] = codes
    return joint


def _arrays(tables: list[Table], source: str) -> np.ndarray | None:
    shapes = [() if table.arrays is None else table.arrays.shape[1:] for table in tables]
    for table, shape in zip(tables, shapes, strict=True):
        if shape != shapes[0]:
            raise InputError(
                f"{table.source} does not fit: its rows have the shape {shape}, but {shapes[0]} "
                f"in {tables[0].source}. Images can be resized by data.shape."
            )
    require_room((sum(map(len, tables)), *shapes[0]), source)
    arrays = [table.arrays for table in tables if table.arrays is not None]
    return np.concatenate(arrays) if arrays else None
