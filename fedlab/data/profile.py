"""What only a simulation can tell of its table, since one node has all rows at hand."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array, issparse

from fedlab.base.codec import Tree

from .odd_columns import odd_classes, odd_numbers, odd_text
from .odd_sites import odd_sites
from .partition import rows_by_value
from .site_statistics import of_rows
from .splits import TEST, TRAIN
from .table import Table, spellings_of
from .wording import short

MAX_COMPARED_SITES = 200
MAX_CHECKED_COLUMNS = 2000


def profile(
    tables: list[Table],
    owners: np.ndarray,
    sites: Mapping[int, str],
    test_file: bool,
    categorical: list[str],
) -> Tree:
    """`owners` are those of the training rows. `sites` names them, unless a partition made them."""
    train, test = tables[TRAIN], tables[TEST]
    own = tables[:TEST] if test_file else tables
    names = _checked_names(train)
    warnings = _odd_columns(own, names, categorical)
    if len(sites) > 1:
        warnings += _compare_sites(train, owners, sites, names)
    if test_file and len(test):
        parts = [(table, [np.arange(len(table))]) for table in (train, test)]
        called = ["the training rows", f"the test file {short(Path(test.source).name)}"]
        warnings += odd_sites(of_rows(parts, called, names))
    files = [train, test] if test_file else [train]
    found = {
        "read": sum(table.rows_read for table in files) if train.rows_read else 0,
        "left_out": dict(sum((Counter(table.rows_left_out) for table in files), Counter[str]())),
        "warnings": warnings,
    }
    if issparse(train.values):  # its census tells no count of missing numbers
        values = csr_array(train.values)
        missing = Counter(values.indices[np.isnan(values.data)].tolist())
        found["sparse_missing"] = {train.columns[at].name: n for at, n in missing.items()}
    return found


def _checked_names(train: Table) -> list[str]:
    """The one label, and dense inputs. Sparse ones are words or bits, in which sites do differ."""
    inputs = [] if issparse(train.values) else train.input_names()
    labels = train.labels if train.task != "multilabel" else []
    return [*labels, *inputs][:MAX_CHECKED_COLUMNS]


def _odd_columns(tables: list[Table], names: list[str], categorical: list[str]) -> list[str]:
    train, found = tables[TRAIN], []
    places = [table.positions(names) for table in tables]
    for name, *at in zip(names, *places, strict=True):
        column, is_label = train.columns[at[0]], name in train.labels
        values = np.concatenate([t.values_at(i) for t, i in zip(tables, at, strict=True)])
        if column.categories is None:
            found.append(odd_numbers(column, values, is_label))
            continue
        rows = np.bincount(values[~np.isnan(values)].astype(int), minlength=len(column.categories))
        usual, counts = spellings_of(column, values), Counter[str]()
        for category, count in zip(column.categories, rows.tolist(), strict=True):
            counts[usual[category]] += count
        if is_label:
            found.append(odd_classes(name, counts))
        if name not in categorical and not column.declared:
            found.append(odd_text(name, counts))
    return [*filter(None, found)]


def _compare_sites(
    train: Table, owners: np.ndarray, sites: Mapping[int, str], names: list[str]
) -> list[str]:
    sizes = np.bincount(owners)
    largest = np.argsort(-sizes, kind="stable")[:MAX_COMPARED_SITES]
    chosen = np.flatnonzero(np.isin(owners, largest))
    groups = [chosen[rows] for rows in rows_by_value(owners[chosen])]
    called = [f"site '{short(sites[int(owners[rows[0]])])}'" for rows in groups]
    return odd_sites(of_rows([(train, groups)], called, names))
