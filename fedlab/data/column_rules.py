"""Which columns of a site's file a run may use, and whose values must stay at the site."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import issparse

from fedlab.base.errors import InputError
from fedlab.protocol.disclosure import Disclosure, SiteRule

from .adapting import Options
from .names import folded, folded_column
from .table import Table, as_categories

MANY_LEVELS = "has more levels than the site's max_levels, and its `columns` does not list it"
_FEW_CLASSES = 20
_FEW_NAMES = 4
_NAMES_A_PERSON = re.compile(
    r"(patient|person|subject|participant) ?(id|name|no|number)"
    r"|patient|person|participant|id|mrn|ssn|((first|last|full|sur) ?)?name"
)
_FIND_HEADER = "header", "separator", "missing"


def read_allowed(
    read: Callable[[Options], Table | None], options: Options, rules: Disclosure
) -> Table | None:
    """A file's table, as far as the site lets a run use it."""
    options = {**options, "ignore": [*options["ignore"], *rules.never]}
    if rules.columns and not options.get("only"):  # a bad cell in another column is then no error
        ignored = tuple(options["ignore"])
        options["only"] = [name for name in rules.columns if not _among(name, ignored)]
    if person := rules.person:
        options["text_columns"] = [*options["text_columns"], person]
        options["ignore"] = [name for name in options["ignore"] if not _among(name, (person,))]
        if options.get("only"):
            options["only"] = [*options["only"], person]
    if (table := read(options)) is None:
        return None
    if rules.min_count > 1 and rules.columns is None and any(map(options.get, _FIND_HEADER)):
        plain = options | dict.fromkeys((*_FIND_HEADER, "decimal", "date_format"))
        _require_same_names(table, partial(read, plain))
    return with_private_columns(allowed_columns(table, rules), rules)


def _require_same_names(table: Table, read_unaided: Callable[[], Table | None]) -> None:
    """Column names leave a site, so a run's settings must not make a row of data the header."""
    try:
        unaided = read_unaided()
    except InputError:  # the file needs the setting
        return
    if unaided is not None and unaided.names != table.names:
        raise SiteRule(
            "data.header, separator or missing changes the names of its columns. Remove the "
            "setting, or have the site list its `columns` in site.toml."
        )


def allowed_columns(table: Table, rules: Disclosure) -> Table:
    """A table fresh from its reader, less what the site forbids, and with its `people`."""
    if not rules.names_columns:
        return table
    present = {folded_column(name) for name in table.names}
    for name in (*rules.never, *(rules.columns or ()), *filter(None, [rules.person])):
        # A misspelt name protects nothing, and a run's settings can change how names are read.
        if folded_column(name) not in present:
            raise SiteRule(f"its site.toml names the column '{name}', which its data lacks.")
    if rules.person:
        table = replace(table, people=_people(table, rules.person))
    forbidden = [name for name in table.names if not _is_allowed(name, rules)]
    if {*forbidden} & {*table.labels}:
        raise SiteRule("its site.toml does not allow the column that holds the labels.")
    return table.without(forbidden)


def _is_allowed(name: str, rules: Disclosure) -> bool:
    if _among(name, (*rules.never, *filter(None, [rules.person]))):
        return False
    return rules.columns is None or _among(name, rules.columns)


def with_private_columns(table: Table, rules: Disclosure) -> Table:
    """Marks the columns with many levels. No filter of the run's may have cut the rows yet."""
    if rules.max_levels is None:
        return table
    labels, wide = {*table.labels}, issparse(table.values)
    many = [
        column.name
        for at, column in enumerate(table.columns)
        if (not wide or column.categories or column.name in labels)
        and not _among(column.name, rules.columns or ())
        and _levels(table, at) > rules.max_levels
    ]
    return replace(table, private=table.private | {*many})


def private_levels(table: Table) -> list[str]:
    """The private columns whose values are levels. Of amounts, only sums would leave."""
    return [c.name for c in table.columns if c.categories and c.name in table.private]


def looks_like_identifier(table: Table, name: str) -> bool:
    """Of a column of classes: whether most values are those of one row, or many values those of a
    few rows each."""
    levels = _levels(table, table.positions([name])[0])
    return (levels > 2 and len(table) < 2 * levels) or _FEW_CLASSES < levels > len(table) / 10


def is_named_like_identifier(table: Table, name: str) -> bool:
    """A small site's patients are fewer than max_levels, and their visits pass its threshold."""
    is_named = _NAMES_A_PERSON.fullmatch(folded_column(name))
    return bool(is_named) and _levels(table, table.positions([name])[0]) > _FEW_NAMES


def holds_record_numbers(table: Table, name: str) -> bool:
    """Whether all values end in six digits or more, and are as long. Prices mostly end in 0."""
    texts = as_categories(*table.column(name))[0].categories or ()
    return (
        len(texts) > _FEW_NAMES
        and len({*map(len, texts)}) == 1
        and all(re.fullmatch(r"\D*\d{6,}", text) for text in texts)
        and 2 * sum(text.endswith("0") for text in texts) < len(texts)
    )


def named_identifiers(table: Table, rules: Disclosure) -> list[str]:
    """Columns of levels that seem to name people, at a site whose threshold counts rows."""
    if rules.min_count == 1 or rules.person or rules.release_1:
        return []
    unlisted = (c for c in table.columns if not _among(c.name, rules.columns or ()))
    return [c.name for c in unlisted if c.categories and is_named_like_identifier(table, c.name)]


def _among(name: str, names: tuple[str, ...]) -> bool:
    return any(folded_column(name) == folded_column(other) for other in names)


def _levels(table: Table, position: int) -> int:
    values = table.values_at(position)
    distinct = np.unique(values[~np.isnan(values)])
    if categories := table.columns[position].categories:
        return len({folded(categories[int(code)]) for code in distinct})
    return len(distinct)


def _people(table: Table, name: str) -> np.ndarray:
    """Codes that agree between files. Ids that look alike, and all missing ones, are one person."""
    column, codes = as_categories(*table.column(name))
    ids = [folded(text).lstrip("0").encode() for text in (*(column.categories or ()), "")]
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in ids)
    return np.frombuffer(digests, "<i8")[np.nan_to_num(codes, nan=-1).astype(int)]
