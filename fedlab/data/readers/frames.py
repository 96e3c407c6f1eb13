"""Typed tables: Parquet files and pandas data frames, by way of Arrow."""

from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedlab.base.errors import InputError

from ..table import DATE, Column, Table, find_names, require_room, unread
from .cells import CellError, Cells, as_written
from .columns import SEVERAL_LABELS, with_list_names
from .totals import find_totals

MAX_UNPACKED_BYTES = 4 << 30


def read_parquet(
    path: Path,
    *,
    label: str | Sequence[str] | None = None,
    text_columns: Sequence[str] = (),
    free_text: Sequence[str] = (),
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    verbatim: bool = False,
    date_format: str | None = None,
    notations: Mapping[str, str] | None = None,
) -> Table:
    """Apache Parquet. A column of equally long lists becomes that many columns."""
    try:
        meta = pq.read_metadata(path)
        groups = [meta.row_group(index) for index in range(meta.num_row_groups)]
        if sum(group.total_byte_size for group in groups) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 4 GiB.")
        values = sum(g.column(i).num_values for g in groups for i in range(meta.num_columns))
        require_room((meta.num_rows, values // max(meta.num_rows, 1)), path)
        # As dictionaries, since a long text that every row repeats takes no room in the file.
        leaves = [meta.schema.column(index).path for index in range(meta.num_columns)]
        with pq.ParquetFile(path, read_dictionary=leaves) as file:
            arrow = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
    for at in find_names([label] if isinstance(label, str) else label or [], arrow.column_names):
        if at >= 0 and pa.types.is_nested((field := arrow.field(at)).type):
            raise InputError(
                f"the label '{field.name}' of {path} holds lists or objects. {SEVERAL_LABELS}."
            )
    return from_arrow(
        arrow, str(path), text_columns, ignore, only, verbatim, date_format, notations, free_text
    )


def from_frame(
    frame: Any, like: Table, date_format: str | None, verbatim: bool, free_text: Sequence[str] = ()
) -> Table:
    if not hasattr(frame, "iloc"):
        raise InputError(
            f"rows come as a path or a pandas data frame, not a {type(frame).__name__}."
        )
    frame = frame.rename(columns=str)
    others = unread(list(frame), (), with_list_names([*like.names, *free_text], list(frame)))
    frame = frame.drop(columns=frame.columns[sorted(others)])
    for index in set(find_names(free_text, list(frame))) - {-1}:
        if frame.dtypes.iloc[index] == "object":  # Arrow takes no number among texts
            frame.isetitem(index, frame.iloc[:, index].map(_text_if_plain, na_action="ignore"))
    text = [column.name for column in like.columns if column.categories is not None]
    try:
        arrow = pa.Table.from_pandas(frame, preserve_index=False)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"cannot read the data frame: {error}.") from None
    notations = {column.name: column.notation for column in like.columns}
    return from_arrow(
        arrow, "the data frame", text, (), (), verbatim, date_format, notations, free_text
    )


def _text_if_plain(value: Any) -> Any:
    return str(value) if isinstance(value, Number) else value


def from_arrow(
    arrow: pa.Table,
    source: str,
    text_columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    verbatim: bool = False,
    date_format: str | None = None,
    notations: Mapping[str, str] | None = None,
    free_text: Sequence[str] = (),
) -> Table:
    names, notes = arrow.column_names, list[str]()
    as_text, free = set(find_names(text_columns, names)), set(find_names(free_text, names))
    skipped = unread(names, ignore, with_list_names(only, names))
    notations = notations or {}
    usual = dict(zip(find_names([*notations], names), notations.values(), strict=True))
    read: list[tuple[Column, np.ndarray]] = []
    for index, name in enumerate(names):
        if index in free:
            read.append(_free_text(name, arrow.column(index), source))
        elif index in skipped:
            read.append((Column(name), np.full(len(arrow), np.nan)))
        elif not name.startswith("__index_level_"):
            try:
                read += _columns(
                    name,
                    arrow.column(index),
                    index in as_text,
                    verbatim,
                    date_format,
                    usual.get(index, ""),
                    notes,
                )
            except CellError as error:
                raise InputError(f"{source}, row {error.row + 1}: {error}.") from None
            except pa.ArrowException:
                raise InputError(
                    f"the column '{name}' of {source} has the type {arrow.column(index).type}, "
                    "which cannot be an input. List it in data.ignore."
                ) from None
    values = np.empty((len(arrow), len(read)), order="F")
    for index, (_, own) in enumerate(read):
        values[:, index] = own
    if not free_text and (totals := _totals(read)):
        notes.append(f"Kept row {totals[-1] + 1} of {source}, which may hold totals.")
    return Table(values, [column for column, _ in read], source=source, notes=notes)


def _free_text(name: str, chunks: pa.ChunkedArray, source: str) -> tuple[Column, np.ndarray]:
    try:
        if not pa.types.is_dictionary(chunks.type):
            chunks = chunks.cast(pa.large_string()).dictionary_encode()
        coded = chunks.combine_chunks()
        texts = [text or "" for text in coded.dictionary.cast(pa.large_string()).to_pylist()]
    except pa.ArrowException:
        raise InputError(
            f"the column '{name}' of {source} has the type {chunks.type}, and holds no text. "
            "Name a column with one string in each row."
        ) from None
    return as_written(name, texts, np.array(coded.indices.cast(pa.int64()).fill_null(-1)))


def _totals(read: list[tuple[Column, np.ndarray]]) -> list[int]:
    texts = [
        ([*column.categories, ""], np.nan_to_num(codes, nan=len(column.categories)).astype(int))
        for column, codes in read
        if column.categories
    ]
    numbers = [values for column, values in read if column.categories is None]
    totals, doubtful = find_totals(texts, lambda: numbers)
    return totals or doubtful


def _columns(
    name: str,
    chunks: pa.ChunkedArray,
    as_text: bool,
    verbatim: bool,
    date_format: str | None,
    usual: str,
    notes: list[str],
) -> list[tuple[Column, np.ndarray]]:
    kind, array = chunks.type, chunks.combine_chunks()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        if array.null_count or len(pc.unique(pc.list_value_length(array))) > 1:
            raise CellError(0, f"the lists in '{name}' differ in length. List it in data.ignore")
        block = _numbers(name, array.flatten()).reshape(len(array), -1)
        return [(Column(f"{name} {index}"), own) for index, own in enumerate(block.T)]
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        moments = array.cast(pa.timestamp("ms"), safe=False).cast(pa.int64())
        return [(Column(name, notation=DATE), _numbers(name, moments) / 86_400_000)]
    plain = kind.value_type if pa.types.is_dictionary(kind) else kind
    wordy = (
        pa.types.is_string(plain) or pa.types.is_large_string(plain) or plain == pa.string_view()
    )
    if not (as_text or wordy or pa.types.is_dictionary(kind) or pa.types.is_boolean(kind)):
        return [(Column(name), _numbers(name, array))]
    coded = array if pa.types.is_dictionary(kind) else array.dictionary_encode()
    texts = [text or "" for text in coded.dictionary.cast(pa.large_string()).to_pylist()]
    rows = np.array(coded.indices.cast(pa.int64()).fill_null(-1))
    cells = Cells.of(name, texts, rows, ("nan",) if pa.types.is_floating(plain) else (), verbatim)
    if not as_text and (dates := cells.dates(date_format, usual, notes.append)):
        return [dates]
    return [cells.categories(notes.append)]


def _numbers(name: str, array: pa.Array) -> np.ndarray:
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if (huge := np.abs(values) > 3e38).any():
        raise CellError(int(huge.argmax()), f"'{name}' is infinite or too large. Make it null")
    return values
