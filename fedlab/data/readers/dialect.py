"""Finds what separates the cells of a text table."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import islice

from fedlab.base.text import lines_of

SEPARATORS = "\t;,|"

_STATED = re.compile(r' *"?sep=([^"]?)"?[,;\t ]*', re.IGNORECASE)
_SPACED = re.compile(r"\d+ +\d+\s|[^\s,;|]+ +[^\s,;|]+ +-?\d+,\d+$")  # as in "a b 0,5"
_TWO_NUMBERS = re.compile(r"(?:^|[\t ])-?[\d.]+ +(?!\d{3}\b)-?[\d.]+(?:\s|$)")


def spaced(line: str) -> str:
    """A line whose cells stand apart by any white space, with spaces alone outside quotes."""
    if "\t" in line:
        line = re.sub(r'("[^"]*")|\t', lambda match: match[1] or " ", line)
    return line.strip() + "\n"


def stated_separator(line: str) -> str | None:
    """What Excel's line `sep=;` names. None for any other line."""
    return stated[1] if (stated := _STATED.fullmatch(line)) else None


def find_separator(text: str, rows: int, ragged: bool = False) -> str:
    """The separator that most of the first rows agree on. A space stands for a run of them.

    Rows agree if they have the same number of cells. A `ragged` table, such as an edge list, has
    a row on each line, and any two rows with several cells agree. There, spaces separate unless
    half of the rows show something else.
    """
    if ragged:
        if sum(bool(_SPACED.match(line.strip())) for line in lines_of(text)) > rows / 2:
            return " "
        text = re.sub(r'"[^"\n]*"|"', "q", text)

    def agreement(separator: str) -> float:
        widths = _widths(text, separator, rows)
        usual = Counter(2 if ragged else width for width in widths if width > 1).most_common(1)
        return usual[0][1] / len(widths) if usual else 0

    best = max(SEPARATORS, key=agreement)
    if ragged:
        return best if agreement(best) >= 1 / 2 else " "
    if agreement(best) and best != "\t":
        return best
    # Tabs may be only some of the white space between columns.
    lines = islice(filter(str.strip, lines_of(text)), rows)
    mixed = agreement(best) < 1 or any(_TWO_NUMBERS.search(line[:1000]) for line in lines)
    return " " if mixed and agreement(" ") == 1 else best


def _widths(text: str, separator: str, rows: int) -> list[int]:
    lines = (spaced(line) if separator == " " else line for line in lines_of(text))
    widths = list[int]()
    with suppress(csv.Error):  # under a wrong separator, a quote may open a huge cell
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if "".join(cells).strip():
                widths.append(len(cells))
            if len(widths) == rows:
                break
    return widths
