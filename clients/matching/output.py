"""The tables of matches that people open."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedlab.protocol.run_folder import write_atomically

from .rows import number

MATCHES_FILE = "matches.csv"
CANDIDATES_FILE = "candidates.csv"


def write_table(path: Path, titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, titles))
    writer.writerows(map(_cell, row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.4f}"
    # A spreadsheet would run such a name as a formula.
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) and number(value) is None:
        return f"'{value}"
    return value
