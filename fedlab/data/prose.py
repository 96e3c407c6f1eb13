"""Recognizes a column of sentences, which is of no use as categories."""

import re
import shlex
from collections.abc import Callable, Collection, Sequence

import numpy as np

from fedlab.base.errors import InputError

from .table import Table

_LEAST_VALUES = 10
_LEAST_WORDS = 4
# Chinese, Japanese and Thai put no spaces between words, so two of their signs count as one.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\W\d_]\S*")


def hint(name: str) -> str:

    return f"To learn from the text, set data.text={shlex.quote(name)}, model.name=hf and model.id."


def prose_columns(table: Table, among: Collection[str], max_categories: int) -> list[str]:
    """The columns whose values mostly have several words, and are too many for categories."""
    found = []
    for index, column in enumerate(table.columns):
        texts = column.categories or ()
        if column.name in among and not column.declared and _are_wordy(texts):
            distinct, rows = _distinct(table.values_at(index))
            if distinct > max_categories or _seldom_repeat(distinct, rows):
                found.append(column.name)
    return found


def check_label(table: Table, max_categories: int, note: Callable[[str], None]) -> None:
    """A table of labels and texts often ends in the text, which is then taken for the label."""
    column, codes = table.column(table.labels[0])
    if not _are_wordy(column.categories or ()):
        return
    distinct, rows = _distinct(codes)
    message = (
        f"label '{column.name}' of {table.source} looks like free text, with {distinct:,} values "
        f"in {rows:,} rows. Set data.label to the column to predict. {hint(column.name)} "
        "If they are classes, set data.task=classification."
    )
    if _seldom_repeat(distinct, rows):
        raise InputError(f"the {message}")
    if distinct > max_categories:
        note(f"The {message}")


def _are_wordy(texts: Sequence[str]) -> bool:
    if len(texts) < _LEAST_VALUES:
        return False
    sample = texts[:: len(texts) // 200 + 1]
    return sum(len(_WORD.findall(text[:200])) >= _LEAST_WORDS for text in sample) > len(sample) / 2


def _distinct(codes: np.ndarray) -> tuple[int, int]:
    """How many values there are, and how many rows have one."""
    present = codes[~np.isnan(codes)]
    return len(np.unique(present)), len(present)


def _seldom_repeat(distinct: int, rows: int) -> bool:
    return distinct >= _LEAST_VALUES and distinct > rows / 2
