"""Weka's ARFF format, dense and sparse. SciPy's reader takes neither sparse rows nor strings."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from fedlab.base.errors import InputError
from fedlab.base.text import lines_of, read_rows_text

from ..table import Column, Table, find_names

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_SPARSE_ENTRY = re.compile(r"(\d+)\s+(.+)", re.ASCII)
_PLAIN_SPARSE_ROW = re.compile(r"{\d+ [\w.+-]+(?:, ?\d+ [\w.+-]+)*+}", re.ASCII)
_MEKA_LABELS = re.compile(r":.*-C\s+(-?\d+)")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class _Attribute:
    """Turns one column's text into numbers."""

    def __init__(self, declaration: str) -> None:
        match = _ATTRIBUTE.fullmatch(declaration)
        if not match or not match[2]:
            raise ValueError("an attribute is declared as: @attribute NAME TYPE")
        self.name, kind = _unquote(match[1]), match[2].strip()
        word = kind.split()[0].lower()
        self.codes: dict[str, int] | None = None
        self.open_ended = word in ("string", "date")
        if kind.startswith("{") and kind.endswith("}"):
            names = dict.fromkeys(_unquote(name) for name in _split(kind[1:-1], ","))
            self.codes = {name: code for code, name in enumerate(names)}
        elif self.open_ended:
            self.codes = {}
        elif word not in ("numeric", "real", "integer"):
            raise ValueError(
                f"'{kind[:40]}' is not a type that can be read: numeric, string, date or {{a, b}}. "
                "A name with spaces needs quotes"
            )

    def take_as_free_text(self) -> None:
        # The text that a sparse row leaves out is the first, so that is the empty one.
        self.codes, self.open_ended = {"": 0}, True

    def parse(self, text: str) -> float:
        if self.codes and text in self.codes and text.isalnum():
            return self.codes[text]
        if text in ("?", ""):
            return math.nan
        if self.codes is None:
            return self._number(_unquote(text))
        if (name := _unquote(text)) in self.codes or self.open_ended:
            return self.codes.setdefault(name, len(self.codes))
        alike = [code for known, code in self.codes.items() if known.lower() == name.lower()]
        if len(alike) != 1:
            raise ValueError(f"'{name[:40]}' is not among the values declared for '{self.name}'")
        return alike[0]

    def _number(self, text: str) -> float:
        try:
            # A comma can only be left here where something else separates the values.
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.inf
        if abs(number) > 3e38 or "_" in text:
            raise ValueError(
                f"'{self.name}' is numeric, but holds '{text[:40]}'. Write ? if missing"
            )
        return number

    def column(self) -> Column:
        categories = None if self.codes is None else tuple(self.codes)
        return Column(self.name, categories, declared=not self.open_ended)


def read_arff(path: Path, *, free_text: Sequence[str] = ()) -> Table:
    """Weka's ARFF, dense or sparse. MEKA's `-C n` in the relation marks the labels."""
    number = 1

    def lines() -> Iterator[str]:
        nonlocal number
        for number, line in enumerate(lines_of(text), 1):  # noqa: B007 (errors report it)
            line = _split(line, "%")[0] if "%" in line else line.strip(" \n")
            if line.strip(",; \t"):
                yield line

    text, remaining = read_rows_text(path), lines()
    try:
        relation, attributes, titles = _read_header(remaining)
        names = [attribute.name for attribute in attributes]
        free = set(find_names(free_text, names)) - {-1}
        for index in free:
            attributes[index].take_as_free_text()
        values = _read_rows(remaining, attributes)
    except ValueError as error:
        raise InputError(f"{path}, line {number}: {error}.") from None
    count = int(match[1]) if (match := _MEKA_LABELS.search(relation[:1000])) else 0
    labels = names[:count] if count >= 0 else names[count:]
    columns = [attribute.column() for attribute in attributes]
    notes = [f"Took {titles:,} of the lines above the attributes for a title."] * bool(titles)
    if not free:
        notes += _doubts(values, columns)
    notes = [f"{path.name}: {text}" for text in notes]
    return Table(values, columns, labels, source=str(path), notes=notes)


def _doubts(values: np.ndarray | csr_array, columns: list[Column]) -> list[str]:
    """Rows that fit the attributes, and so are kept, but look like a header or a total."""
    if not isinstance(values, np.ndarray) or len(values) < 3:
        return []
    first, last = (
        [
            column.categories[int(value)] if column.categories and value >= 0 else f"{value:.15g}"
            for column, value in zip(columns, row, strict=True)
        ]
        for row in (values[0], values[-1])
    )
    width, doubts = len(columns), []
    headers = [[column.name for column in columns], [str(len(values) - 1), str(width)]]
    if width > 2:
        headers += [[str(start + place) for place in range(width)] for start in (0, 1)]
    if first in headers:
        doubts.append("The first row is read as data. If it is a header or a count, remove it.")
    amounts = values[:, [column.categories is None for column in columns]]
    sums = np.nansum(amounts[:-1], axis=0)
    adds_up = len(values) > 5 and sums.any() and np.allclose(amounts[-1], sums, atol=0)
    if adds_up or (_TOTAL.fullmatch(last[0]) and (values[:-1, 0] != values[-1, 0]).all()):
        doubts.append("The last row is read as data. If it holds totals, remove it.")
    return doubts


def _read_header(lines: Iterator[str]) -> tuple[str, list[_Attribute], int]:
    """The relation, the attributes, and how many lines were titles."""
    relation, attributes, titles = "", {}, 0
    for line in map(str.strip, lines):
        keyword = line.split(maxsplit=1)[0].lower().rstrip(",;") if line else ""
        if keyword == "@relation":
            relation = line
        elif keyword == "@attribute":
            if (attribute := _Attribute(line)).name in attributes:
                raise ValueError(f"the attribute '{attribute.name}' is declared twice")
            attributes[attribute.name] = attribute
        elif keyword == "@data" and attributes:
            return relation, list(attributes.values()), titles
        elif attributes or keyword.startswith("@at"):
            raise ValueError(f"expected @attribute or @data, but found '{line[:40]}'")
        else:
            titles += 1
    raise ValueError("the file ends before @data" if attributes else "there is no @attribute line")


def _read_rows(lines: Iterator[str], attributes: list[_Attribute]) -> np.ndarray | csr_array:
    values, columns, ends, any_sparse = array("d"), array("i"), [0], False
    for line in lines:
        if line.lstrip().startswith("{"):
            any_sparse = True
            entries = _sparse_entries(line.strip(), len(attributes))
            columns.extend(entries)
            values.extend([attributes[index].parse(text) for index, text in entries.items()])
        else:
            columns.extend(range(len(attributes)))
            values.extend(map(_Attribute.parse, attributes, _dense_entries(line, len(attributes))))
        ends.append(len(values))
    if not any_sparse:
        return np.array(values).reshape(-1, len(attributes))
    matrix = csr_array((values, columns, ends), shape=(len(ends) - 1, len(attributes)))
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix


def _dense_entries(line: str, count: int) -> list[str]:
    found = 0
    for separator in ",;\t":
        entries = _split(line, separator)
        found = max(found, len(entries))
        if len(entries) >= count and not any(entries[count:]):
            return entries[:count]
    if len(entries := line.split()) == count and found == 1:
        return entries
    if line.rstrip().endswith("}"):
        raise ValueError("row weights in braces are not supported")
    raise ValueError(f"the row has {found} values, but {count} attributes are declared")


def _sparse_entries(line: str, count: int) -> dict[int, str]:
    if not line.endswith("}") or re.search(r"}\s*,\s*{[\d. ]*}$", line[-60:]):
        raise ValueError("a sparse row ends at its closing brace, and has no weight")
    entries: dict[int, str] = {}
    if _PLAIN_SPARSE_ROW.fullmatch(line):  # the usual row, at several times the speed
        words = line[1:-1].replace(",", " ").split()
        entries = dict(zip(map(int, words[::2]), words[1::2], strict=True))
        if 2 * len(entries) == len(words) and max(entries) < count:
            return entries
        entries = {}
    for entry in filter(None, _split(line[1:-1], ",")):
        if not (match := _SPARSE_ENTRY.fullmatch(entry)):
            raise ValueError(f"'{entry[:40]}' is not a position followed by a value")
        if (index := int(match[1])) >= count or index in entries:
            raise ValueError(f"position {index} is repeated, or past the {count} attributes")
        entries[index] = match[2]
    return entries


def _split(text: str, separator: str) -> list[str]:
    """Split at a separator that stands outside quotes."""
    if "'" not in text and '"' not in text:
        return [part.strip() for part in text.split(separator)]
    parts, start = [], 0
    # A quote opens only at the start of a value, so that O'Brien needs no escape.
    for match in re.finditer(rf"(?<![^\s,;{{])(?:{_QUOTED})|{separator}", text):
        if match[0] == separator:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)
