"""JSON Lines, or one JSON array of objects. Each object is a row, and each key a column."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedlab.base.errors import InputError
from fedlab.base.text import read_text

from ..table import Column, Table, find_names
from ..wording import counted, short
from .cells import CellError, Coded, coded, number
from .columns import SEVERAL_LABELS, CellRules, read_columns, with_list_names
from .delimited import MAX_CELLS

_SPACE = re.compile(r"[ \t\n\ufeff]*")  # files that were joined keep their byte-order marks
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
_NUMBERS = {int, float, type(None)}
_FORM = 'Each row must be an object, such as {"age": 34, "label": "yes"}'


def read_jsonl(
    path: Path,
    *,
    label: str | Sequence[str] | None = None,
    text_columns: Sequence[str] = (),
    free_text: Sequence[str] = (),
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    verbatim: bool = False,
    decimal: str | None = None,
    missing: Sequence[str] | None = None,
    date_format: str | None = None,
    notations: Mapping[str, str] | None = None,
) -> Table:
    """JSON Lines, or a JSON array of objects. A null or an absent key is a missing value.

    Strings are read as the cells of a CSV file are. A key with equally long lists of numbers
    becomes that many columns.
    """
    rules = CellRules(
        text_columns=text_columns,
        free_text=free_text,
        ignore=ignore,
        only=only,
        verbatim=verbatim,
        decimal=decimal,
        missing=missing,
        date_format=date_format,
        notations=notations,
    )
    try:
        found = list(_objects(read_text(path)))
    except CellError as error:
        raise InputError(f"{path}, line {error.row}: {error}.") from None
    lines, rows = np.array([line for line, _ in found], np.int64), [row for _, row in found]
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    rules = replace(rules, only=with_list_names(only, names))
    if len(rows) * len(names) > MAX_CELLS:
        raise InputError(f"{path} is past the limit of {MAX_CELLS:,} cells.")
    if len(rows) == 1 and _holds_a_table(rows[0], rules):
        raise InputError(
            f"{path} is one object that holds lists or further objects. {_FORM}. "
            'pandas writes that with to_json(orient="records", lines=True).'
        )
    labels, notes = [label] if isinstance(label, str) else label or [], list[str]()
    try:
        read = _columns(names, rows, labels, rules, notes)
    except CellError as error:
        raise InputError(f"{path}, line {lines[error.row]}: {error}.") from None
    values = np.empty((len(rows), len(read)), order="F")
    for index, (_, own) in enumerate(read):
        values[:, index] = own
    notes = [f"{path.name}: {note}" for note in notes]
    return Table(values, [c for c, _ in read], source=str(path), notes=notes, lines=lines)


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with the line at which it starts."""
    decoder, at, line = json.JSONDecoder(), 0, 1

    def move(to: int) -> None:
        nonlocal at, line
        space = _SPACE.match(text, to)
        to = space.end() if space else to
        at, line = to, line + text.count("\n", at, to)

    move(0)
    first = line
    if in_array := text.startswith("[", at):
        move(at + 1)
    while at < len(text) and not (in_array and text[at] == "]"):
        if text[at] != "{":
            start = short(text[at : at + 41].partition("\n")[0])
            raise CellError(line, f"a row starts with '{start}'. {_FORM}")
        try:
            row, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise CellError(line, f"the row is not valid JSON: {cause} at {place}") from None
        except (ValueError, RecursionError):
            raise CellError(line, "a value is nested too deeply, or has too many digits") from None
        yield line, row
        move(end)
        if text.startswith(",", at):
            move(at + 1)
    if in_array:
        if at == len(text):
            raise CellError(first, "the array that opens here never closes. Is the file whole?")
        move(at + 1)
        if at < len(text):
            raise CellError(line, "there is more after the array. Keep all rows in one array")


def _holds_a_table(row: dict[str, Any], rules: CellRules) -> bool:
    """Whether a file's only object is a wrapper, or has a list for each column, as LEAF's has."""
    skipped = rules.unread([*row])
    wanted = [value for at, value in enumerate(row.values()) if at not in skipped]
    nested = [value for value in wanted or row.values() if isinstance(value, dict | list)]
    if wanted and len(nested) < len(wanted):
        return False
    return any(isinstance(own, dict) or {*map(type, own)} - _NUMBERS for own in nested)


def _columns(
    names: list[str],
    rows: list[dict[str, Any]],
    labels: Sequence[str],
    rules: CellRules,
    notes: list[str],
) -> list[tuple[Column, np.ndarray]]:
    skipped, free = rules.unread(names), set(find_names(rules.free_text, names))
    as_text, targets = set(find_names(rules.text_columns, names)), set(find_names(labels, names))
    read: dict[int, list[tuple[Column, np.ndarray]]] = {}
    cells: dict[int, Coded] = {}
    has_fractions = False
    for index, name in enumerate(names):
        if index in skipped:
            read[index] = [(Column(name), np.full(len(rows), np.nan))]
            continue
        values = [row.get(name) for row in rows]
        kinds = {*map(type, values)}
        if kinds & {list, dict}:
            role = "text" if index in free else "label" if index in targets else "input"
            block = _lists_of_numbers(name, values, role, rules)
            read[index] = [(Column(f"{name} {at}"), own) for at, own in enumerate(block.T)]
        elif kinds <= _NUMBERS and index not in free and index not in as_text:
            read[index] = [(Column(name), _numbers(name, values, rules))]
        else:
            is_amount = index not in free and index not in as_text
            mark = (rules.decimal or ".") if is_amount else "."
            has_fractions |= is_amount and float in kinds
            texts = coded(own if type(own) is str else _text(own, mark) for own in values)
            cells[index] = _with_whole_letters(name, texts, notes)
    rules = replace(rules, decimal=rules.decimal or ("." if has_fractions else None))
    columns, typed = read_columns(names, cells, len(rows), rules, ",", notes)
    for index, column, own in zip(cells, columns, typed.T, strict=True):
        read[index] = [(column, own)]
    return [column for index in sorted(read) for column in read[index]]


def _text(value: float | bool | None, mark: str) -> str:
    if value is None or value != value:  # pandas and Python write NaN for a missing value
        return ""
    return json.dumps(value).replace(".", mark)


def _with_whole_letters(name: str, cells: Coded, notes: list[str]) -> Coded:
    """JSON can hold half of an emoji, as a text that was cut short does. UTF-8 cannot."""
    texts, codes = cells
    broken = [
        at for at, text in enumerate(texts) if not text.isascii() and _HALF_A_PAIR.search(text)
    ]
    for at in broken:
        texts[at] = _HALF_A_PAIR.sub("\ufffd", texts[at])
    if broken:
        rows = counted(int(np.isin(codes, broken).sum()), "row")
        notes.append(f"In {rows}, '{short(name)}' holds half of a character, which is read as �.")
    return texts, codes


def _numbers(name: str, values: list[Any], rules: CellRules) -> np.ndarray:
    try:
        numbers = np.array(values, float)
    except OverflowError:
        numbers = np.array(values, object).astype(str)
        numbers = np.where(numbers == "None", "nan", numbers).astype(float)
    marks = [number(mark.strip(), rules.decimal or ".") for mark in rules.missing_marks]
    numbers[np.isin(numbers, marks)] = np.nan
    if (huge := np.abs(numbers) > 3e38).any():
        row = int(np.argwhere(huge)[0, 0])
        raise CellError(row, f"'{short(name)}' is infinite or too large. Make it null")
    return numbers


def _lists_of_numbers(name: str, values: list[Any], role: str, rules: CellRules) -> np.ndarray:
    row = next(at for at, value in enumerate(values) if isinstance(value, list | dict))
    what = f"'{short(name)}' holds {'a list' if isinstance(values[row], list) else 'an object'}"
    if role == "text":
        raise CellError(row, f"{what}, and not a text. Give each row one string")
    if role == "label":
        raise CellError(row, f"the label {what}. {SEVERAL_LABELS}")
    for at, value in enumerate(values):
        if isinstance(value, dict) or (isinstance(value, list) and {*map(type, value)} - _NUMBERS):
            raise CellError(
                at,
                f"{what}, which cannot be an input. List it in data.ignore, or give each of its "
                "parts a key of its own",
            )
    for at, value in enumerate(values):
        if not isinstance(value, list) or len(value) != len(values[row]):
            raise CellError(
                at, f"the lists in '{short(name)}' differ in length. List it in data.ignore"
            )
    return _numbers(name, values, rules)
