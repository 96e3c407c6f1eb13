"""Excel workbooks. A sheet's cells go through the CSV reader, and so are read by the same rules."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fedlab.base.errors import InputError, suggest

from ..table import Table
from .columns import CellRules
from .delimited import free_text_table, parse_table
from .free_text import split_sheet

MAX_UNPACKED_BYTES = 512 << 20
MAX_SHEET_CELLS = 1 << 24


def read_xlsx(
    path: Path,
    *,
    sheet: str | int | None = None,
    text_columns: Sequence[str] = (),
    free_text: Sequence[str] = (),
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    verbatim: bool = False,
    decimal: str | None = None,
    header: bool | None = None,
    missing: Sequence[str] | None = None,
    date_format: str | None = None,
    notations: Mapping[str, str] | None = None,
    every_row: bool = False,
) -> Table:
    """An Excel workbook's first sheet, or the one with this name or number."""
    notes: list[str] = []
    rows = _read_rows(path, sheet, every_row, notes)
    width = max(map(len, rows), default=0)
    if len(rows) * width > MAX_SHEET_CELLS:
        raise _too_large(path)
    # One long text may stand in many cells.
    if sum(len(v) for row in rows for v in row if isinstance(v, str)) > MAX_UNPACKED_BYTES:
        raise _too_large(path)
    has_fractions = any(isinstance(value, float) and value % 1 for row in rows for value in row)
    rules = CellRules(
        text_columns=text_columns,
        free_text=free_text,
        ignore=ignore,
        only=only,
        verbatim=verbatim,
        decimal=decimal or ("." if has_fractions else None),
        missing=missing,
        date_format=date_format,
        notations=notations,
    )
    texts = ([_text(value, decimal or ".") for value in row] for row in rows)
    if free_text:
        records = [(line, _whole_row(cells, width)) for line, cells in enumerate(texts, 1)]
        try:
            split = split_sheet(records, path, header, rules)
        except InputError as error:  # the columns may be on another sheet
            raise InputError(" ".join([str(error), *notes])) from None
        table = free_text_table(split, path, rules, every_row)
    else:
        text = io.StringIO()
        # Each cell on one line, so that a message's line is the sheet's row.
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
            [" ".join(cell.splitlines()) for cell in cells] + [""] * (width - len(cells))
            for cells in texts
        )
        table = parse_table(text.getvalue(), path, "\t", rules, header, every_row)
    table.notes[:0] = [f"{path.name}: {note}" for note in notes]
    return table


def _whole_row(cells: list[str], width: int) -> list[str]:
    # Excel stores a carriage return in this escape, which openpyxl leaves in the text.
    return [cell.replace("_x000D_", "\r") for cell in cells] + [""] * (width - len(cells))


def _read_rows(
    path: Path, wanted: str | int | None, is_new: bool, notes: list[str]
) -> list[tuple[Any, ...]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _too_large(path)
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # of styles and other parts that hold no values
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                sheets = {sheet.title: sheet for sheet in book.worksheets}
                name = _choose([*sheets], wanted, is_new, path, notes)
                rows = list(_trimmed_rows(sheets[name], path))
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises whatever its parsers do
        raise InputError(
            f"cannot read {path} as an Excel workbook ({error}). Save it as .xlsx without a "
            "password, or as CSV."
        ) from None
    while rows and not rows[-1]:
        rows.pop()
    if not rows:
        raise InputError(f"the sheet '{name}' of {path} is empty. Name another in data.sheet.")
    return rows


def _choose(
    names: list[str], wanted: str | int | None, is_new: bool, path: Path, notes: list[str]
) -> str:
    if str(wanted) in names:
        return str(wanted)
    if isinstance(wanted, int) and 1 <= wanted <= len(names):
        return names[wanted - 1]
    # New rows need not come in a workbook like the one that the model was trained on.
    if wanted is not None and not (is_new and len(names) == 1):
        raise InputError(f"{path} has no sheet '{wanted}'. {suggest(str(wanted), names)}")
    if len(names) > 1:
        notes.append(f"Read '{names[0]}', the first of {len(names)} sheets (data.sheet).")
    return names[0]


def _trimmed_rows(sheet: Any, path: Path) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state too small a range, which would cut rows off
    cells = 0
    for row in sheet.iter_rows(values_only=True):
        if (cells := cells + max(len(row), 8)) > MAX_SHEET_CELLS:
            raise _too_large(path)
        end = len(row)
        while end and row[end - 1] is None:
            end -= 1
        yield tuple(row[:end])


def _text(value: Any, mark: str) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value).replace(".", mark)
    return "" if value is None else str(value)


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is past the limit of {MAX_SHEET_CELLS:,} cells or "
        f"{MAX_UNPACKED_BYTES >> 20} MiB unpacked. Save it as CSV or Parquet."
    )
