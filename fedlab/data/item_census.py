"""The schema of data whose items reach the model as they are."""

import numpy as np

from fedlab.base.codec import Tree
from fedlab.base.errors import InputError

from .schema import Schema

_OPEN_TASKS = {"number": "classification", "numbers": "multilabel"}
"""What such labels are if all clients' values allow it. Otherwise they are a regression's."""


def agree_on_items(censuses: list[Tree]) -> Schema:
    """Class numbers stay as they are, so the highest one tells how many outputs there are."""
    if not (rows := sum(census["rows"] for census in censuses)):
        raise InputError("no client has a row to train on.")
    kinds = [kind for census in censuses for kind in census["kinds"]]
    source, task, shape, width = kinds[0]
    has_width = task in ("numbers", "multilabel", "regression")
    for other, own_task, own_shape, own_width in kinds:
        if own_task != task or (has_width and own_width != width):
            raise InputError(f"{other} has labels of another kind than {source}. Set data.task.")
        if len(own_shape) != len(shape):
            raise InputError(f"the inputs of {other} have other axes than those of {source}.")
    if task in _OPEN_TASKS:
        are_classes = all(census["may_be_classes"] for census in censuses)
        task = _OPEN_TASKS[task] if are_classes else "regression"
    classes = max(2, *(census["classes"] for census in censuses))
    count = width if task in ("multilabel", "regression") else classes
    names = list(censuses[0]["names"]) or [*map(str, range(count))]
    if len(names) < count or (has_width and len(names) > count):
        raise InputError(f"data.class_names has {len(names)} names, but the labels need {count}.")
    largest = tuple(max(sizes) for sizes in zip(*(kind[2] for kind in kinds), strict=True))
    schema = Schema(task, names, largest or (1,), rows=rows)
    if task != "regression":
        padded = [np.pad(c["counts"], (0, len(names) - len(c["counts"]))) for c in censuses]
        schema.class_counts = np.sum(padded, axis=0).tolist()
    return schema
