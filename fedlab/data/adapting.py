"""Reads a file under the rules of an `Adaptation`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fedlab.base.errors import InputError, suggest

from .adaptation import Adaptation, Conversion, Value
from .names import folded_column
from .readers.cells import MISSING, CellError, coded
from .readers.columns import CellRules, read_columns
from .spelling import plain_number, value_keys
from .table import DATES, Column, Table, as_categories, find_names, joint_notation, unread
from .wording import quoted

Options = Mapping[str, Any]
"""What a reader is asked for, such as `ignore` and `text_columns`, in the experiment's names."""


def read_adapted(
    read: Callable[[Options], Table | None], options: Options, rules: Adaptation, strict: bool
) -> Table | None:
    """Unless `strict`, a rule may match nothing, as in a few new rows without their label."""
    if options.get("verbatim"):  # cells that are only copied, such as ids
        rules = Adaptation(rename=rules.rename)
    table = read(_for_the_file(options, rules))
    return None if table is None else _Adapter(table, options, rules, strict).adapted()


def _for_the_file(options: Options, rules: Adaptation) -> Options:
    own = dict(options)
    by_column = rules.by_column()
    scaled = [*map(rules.new_name, rules.scale)]
    text = [name for name in options.get("text_columns", ()) if not _is_among(name, scaled)]
    # Their type is settled after the rules, which may turn a word among numbers into a number.
    own["text_columns"] = [*text, *map(rules.new_name, [*by_column["missing"], *rules.recode])]
    if isinstance(label := own.get("label"), str):
        own["label"] = [label]
    for key in ("text_columns", "free_text", "ignore", "only", "label"):
        if own.get(key):
            own[key] = rules.in_file(own[key])
    notations = options.get("notations") or {}
    own["notations"] = {old: v for name, v in notations.items() for old in rules.in_file([name])}
    if isinstance(rules.missing, list):
        words = [text for text in map(_text, rules.missing) if not plain_number(text)]
        usual = MISSING if options.get("missing") is None else options["missing"]
        own["missing"] = [*usual, *words]
    return own


class _Adapter:
    def __init__(self, table: Table, options: Options, rules: Adaptation, strict: bool) -> None:
        self._table, self._options, self._rules, self._strict = table, options, rules, strict
        self._notes: list[str] = []

    def adapted(self) -> Table:
        self._rename()
        if isinstance(self._rules.missing, list) and self._rules.missing:
            self._blank_everywhere(self._rules.missing)
        missing, recode, scale = map(self._located, ("missing", "recode", "scale"))
        for name in {**missing, **recode}:
            self._recode(name, missing.get(name, []), recode.get(name, {}), name in scale)
        for name, conversion in scale.items():
            self._scale(name, conversion)
        file = Path(self._table.source).name
        notes = [f"{file}: {note}" for note in self._notes]
        return replace(self._table, notes=self._table.notes + notes)

    def _rename(self) -> None:
        table, rename = self._table, self._rules.rename
        columns = list(table.columns)
        for (old, new), at in zip(rename.items(), find_names([*rename], table.names), strict=True):
            if at >= 0:
                columns[at] = replace(columns[at], name=new)
            elif self._strict and table.has(new):
                raise InputError(
                    f"rename: {table.source} has no column '{old}', but it has '{new}'. "
                    "The file's own name stands on the left."
                )
            elif self._strict:
                raise self._no_column("rename", old)
        uses = Counter(folded_column(column.name) for column in columns)
        for column, name in zip(columns, table.names, strict=True):
            if column.name != name and uses[folded_column(column.name)] > 1:
                raise InputError(
                    f"rename: {table.source} already has a column '{column.name}'. Rename it too."
                )
        labels = [columns[at].name for at in table.positions(table.labels)]
        self._table = replace(table, columns=columns, labels=labels)

    def _located(self, key: str) -> dict[str, Any]:
        """These rules by their column's name in the table, less those of unread columns."""
        names, found = self._table.names, {}
        skipped = unread(names, self._options.get("ignore", ()), self._options.get("only", ()))
        for name, rule in self._rules.by_column()[key].items():
            (at,) = find_names([self._rules.new_name(name)], names)
            if at < 0 and self._strict:
                raise self._no_column(key, name)
            if at >= 0 and at not in skipped:
                found[names[at]] = rule
        return found

    def _blank_everywhere(self, codes: Sequence[Value]) -> None:
        """The readers of text have taken out the codes that are words, and others have not."""
        table, texts = self._table, [*map(_text, codes)]
        numbers = {text: float(plain) for text in texts if (plain := plain_number(text))}
        are_numbers = [c.categories is None and c.notation not in DATES for c in table.columns]
        values: Any = table.values.astype(float)
        cells = values.data if issparse(values) else values
        in_numbers = np.array(are_numbers)[values.indices if issparse(values) else slice(None)]
        unseen = set(numbers)
        for text, number in numbers.items():
            if (found := (cells == number) & in_numbers).any():
                cells[found] = np.nan
                unseen.remove(text)
        self._table = replace(table, values=values)
        for column in filter(lambda column: column.categories, table.columns):
            matched = _matches(names := column.categories or (), texts)
            if any(matched) and not self._is_free(column.name):
                unseen -= {*matched}
                cells = ["" if m else c for c, m in zip(names, matched, strict=True)]
                self._set_categories(column, cells, _rows(self._table.column(column.name)[1]))
        if unseen and self._strict:
            self._notes.append(f"No cell holds {quoted(sorted(unseen))}, which `missing` lists.")

    def _recode(
        self, name: str, missing: Sequence[Value], recode: Mapping[str, Value], scaled: bool
    ) -> None:
        column, codes = self._table.column(name)
        typed, cells, rows = column.categories is None, *_cells(column, codes)
        changes = {**recode, **dict.fromkeys(map(_text, missing), "")}
        matched = _matches(cells, [*changes])
        if self._strict:
            self._report_unmatched(name, cells, matched, [*map(_text, missing)], [*recode])
        new = [changes[key] if key else None for key in matched]
        texts = [cell if own is None else _text(own) for cell, own in zip(cells, new, strict=True)]
        to_words = any(own is not None and _text(own)[:1].isalpha() for own in new)
        if to_words or (not scaled and (self._is_text(name) or self._is_free(name))):
            self._set_categories(column, texts, rows)
            return
        # A new number has a decimal point, whichever mark the file's own numbers have.
        numbers = [_number(own) for own in new]
        rest = [text if np.isnan(n) else "" for text, n in zip(texts, numbers, strict=True)]
        declared = typed and column.declared
        column, values = self._typed(name, rest, rows, typed)
        column = replace(column, declared=declared)
        if column.categories is None and column.notation not in DATES:
            given = np.array([*numbers, np.nan])[rows]
            self._table = self._table.with_column(column, np.where(np.isnan(given), values, given))
        else:
            self._table = self._table.with_column(*self._typed(name, texts, rows, typed))

    def _report_unmatched(
        self,
        name: str,
        cells: Sequence[str],
        matched: list[str],
        missing: list[str],
        recoded: list[str],
    ) -> None:
        """An extract may lack some values of a code list, but hardly all of them."""
        seen = set(matched)
        others = [cell for cell, key in zip(cells, matched, strict=True) if not key]
        if recoded and others and not seen & {*recoded}:
            raise InputError(
                f"recode.{name}: no row of {self._table.source} holds {quoted(recoded)}. "
                f"The column holds {quoted(others)}."
            )
        if unseen := [key for key in recoded if key not in seen]:
            stay = f" It leaves {quoted(others)} unchanged." if others else ""
            self._notes.append(f"No row holds {quoted(unseen)}, which recode.{name} lists.{stay}")
        if unseen := [key for key in missing if key not in seen]:
            self._notes.append(f"No row holds {quoted(unseen)}, which missing.{name} lists.")

    def _typed(
        self, name: str, cells: list[str], rows: np.ndarray, from_numbers: bool
    ) -> tuple[Column, np.ndarray]:
        """As the reader would have typed these cells."""
        table, options = self._table, self._options
        in_text = len(table.lines) > 0 and not from_numbers
        shown = joint_notation(c.notation for c in table.columns if c.notation in (".", ","))
        rules = CellRules(
            decimal=(options.get("decimal") or shown or None) if in_text else ".",
            missing=(),
            date_format=options.get("date_format"),
            notations=options.get("notations"),
        )
        try:  # as between semicolons, where 1.234 is never taken for a decimal without evidence
            columns, values = read_columns(
                [name], {0: (cells, rows)}, len(rows), rules, ";", self._notes
            )
        except CellError as error:
            place = f"line {table.lines[error.row]}" if in_text else f"row {error.row + 1}"
            raise InputError(f"{table.source}, {place}: {error}.") from None
        return columns[0], values[:, 0]

    def _set_categories(self, column: Column, cells: list[str], rows: np.ndarray) -> None:
        names, places = coded(["", *cells])
        codes = np.append(places[1:], 0)[rows] - 1.0
        new = Column(column.name, tuple(names[1:]), declared=column.declared)
        self._table = self._table.with_column(new, np.where(codes < 0, np.nan, codes))

    def _scale(self, name: str, conversion: Conversion) -> None:
        column, values = self._table.column(name)
        if column.categories is not None or column.notation in DATES:
            holds = "dates" if column.categories is None else "text"
            raise InputError(
                f"scale.{name}: the column holds {holds} in {self._table.source}, not numbers."
            )
        distinct, rows = np.unique(values, return_inverse=True)
        with np.errstate(over="ignore"):
            distinct = distinct * conversion.factor + conversion.offset
        if (np.abs(distinct) > 3e38).any():
            raise InputError(f"scale.{name} makes the numbers of {self._table.source} too large.")
        # 1.1 m must be the 110 cm that another site writes, and not 110.00000000000001.
        values = np.array([float(f"{value:.14g}") for value in distinct.tolist()])[rows]
        column = replace(column, padded=False)
        if self._is_text(name):
            column, values = as_categories(column, values)
        self._table = self._table.with_column(column, values)

    def _is_text(self, name: str) -> bool:
        return _is_among(name, self._options.get("text_columns", ()))

    def _is_free(self, name: str) -> bool:
        return _is_among(name, self._options.get("free_text", ()))

    def _no_column(self, key: str, name: str) -> InputError:
        table = self._table
        return InputError(
            f"{key}: {table.source} has no column '{name}'. {suggest(name, table.names)}"
        )


def _is_among(name: str, names: Sequence[str]) -> bool:
    return 0 in find_names(names, [name])


def _text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _number(value: Value | None) -> float:
    return np.nan if value is None or isinstance(value, str | bool) else float(value)


def _rows(codes: np.ndarray) -> np.ndarray:
    return np.nan_to_num(codes, nan=-1).astype(np.int64)


def _cells(column: Column, values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """A column's distinct texts, and each row's position among them: −1 if it is missing."""
    as_text, codes = as_categories(column, values)
    cells = list(as_text.categories or ())
    if column.notation in DATES:  # from a format that has a type for dates
        moments = (np.datetime64(round(float(days) * 86400), "s") for days in cells)
        cells = [str(moment).removesuffix("T00:00:00") for moment in moments]
    return cells, _rows(codes)


def _matches(cells: Sequence[str], keys: Sequence[str]) -> list[str]:
    """For each cell, the key with its spelling or else with its value. "" if there is none."""
    value, exact = value_keys([*cells, *keys], cells, keys), set(keys)
    by_value = {value[key]: key for key in keys}
    return [cell if cell in exact else by_value.get(value[cell], "") for cell in cells]
