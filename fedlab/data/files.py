"""A user's own file or folder as a data source."""

import inspect
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator
from scipy.sparse import csr_array
from torch import Tensor

from fedlab.base.errors import InputError
from fedlab.plugins import registry
from fedlab.plugins.settings import FilePath, PluginName
from fedlab.protocol.workload import Node

from .assignment import FILE_COLUMN
from .formats import client_files, format_of, published_split
from .joining import join
from .partition import Partitioner
from .readers.mulan import find_label_file, read_label_names
from .schema import Schema
from .source import DataSource
from .table import Column, Table
from .tabular import Names, TableSource


class File(TableSource):
    """A table in a file, a folder with a file for each client, or a folder of images."""

    guesses_classes = True

    path: FilePath
    """The training rows, or all rows."""
    test_path: FilePath | None = None
    """The held-out rows, if they have a file of their own."""
    format: PluginName | None = None
    """The reader. By default it follows from the file's ending, or else from its content."""
    label: str | list[str] | None = None
    """The column or columns to predict. By default those of the label file, or else the last."""
    label_file: FilePath | None = None
    """Mulan's XML list of labels. By default NAME.xml, beside NAME.arff or NAME-train.arff."""
    shape: list[Annotated[int, Field(ge=1)]] | None = Field(None, min_length=3, max_length=3)
    """Channels, height and width: what images are resized to, or how pixel columns fold."""
    separator: str | None = Field(None, pattern='^[^"\r\n]$')
    """CSV: what stands between cells. By default it is found."""
    decimal: Literal[".", ","] | None = None
    """CSV: the decimal mark, for files in which 1.234 could be read both ways."""
    header: bool | None = None
    """CSV: whether a line names the columns. By default it is found."""
    missing: Names | None = None
    """CSV: what marks a missing value, as an empty cell does. By default ?, NA and the like."""
    date_format: str | None = None
    """CSV: how dates are written, such as "%d/%m/%Y", for files that do not show it."""

    @field_validator("format")
    @classmethod
    def _short(cls, name: str | None) -> str | None:
        return registry.current_name(name)

    def at_site(self, path: str) -> "File":
        return self.model_copy(update={"path": path, "test_path": None, "label_file": None})

    def by_client(self) -> dict[str, TableSource]:
        return {name: self.at_site(str(path)) for name, path in self._client_files().items()}

    def client_count(self, clients: Partitioner) -> int | None:
        if not Path(self.path).exists():
            return None
        return len(self._client_files()) or super().client_count(clients)

    def tables(self, node: Node) -> tuple[Table, Table | None]:
        path, test_path = Path(self.path), Path(self.test_path) if self.test_path else None
        if files := self._client_files():
            if test_path:
                raise InputError(f"data.test_path: the clients in {path} hold out their own rows.")
            return self._joined(files, node), None
        if path.is_dir() and (parts := published_split(path)):
            path, test_path = parts[0], test_path or parts[1]
        train = self._labelled(self.read(path), path, node)
        test = (
            self.read(test_path, like=train) if test_path else self._read(path, train, part="test")
        )
        if test is None:
            return train, None
        return train, self._labelled(test, path, node, train.labels)

    def read(self, path: Path, like: Table | None = None, **options: Any) -> Table:
        """A file's rows. Columns that hold text in `like` are text, and images get its size."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Check data.path and data.test_path.")
        table = self._read(path, like, **options)
        if table is None or not len(table):
            raise InputError(f"{path} has no rows.")
        return table

    def _read(self, path: Path, like: Table | None, **options: Any) -> Table | None:
        """A reader gets those of the options that it has parameters for."""
        reader = registry.find("reader", format_of(path, self.format))
        wanted = inspect.signature(reader).parameters
        if "part" in options and "part" not in wanted:
            return None
        options = dict(self) | options
        options["text_columns"] = [*self.categorical, *filter(None, [self.group_column])]
        if like is not None:
            options["text_columns"] += [c.name for c in like.columns if c.categories is not None]
            options["shape"], options["task"] = self.shape or like.input_shape, like.task
        del options["path"]
        table: Table | None = reader(path, **{k: v for k, v in options.items() if k in wanted})
        return table

    def _reader_settings(self) -> dict[str, Any]:
        settings = self.model_dump(include={"decimal", "missing", "date_format", "shape"})
        # A user's own reader is kept. Otherwise new rows may come in any format.
        settings["format"] = self.format if ":" in (self.format or "") else None
        settings["header"] = self.header or None
        return settings

    def _client_files(self) -> dict[str, Path]:
        return {} if self.format == "images" else client_files(Path(self.path))

    def _joined(self, files: dict[str, Path], node: Node) -> Table:
        tables, said = [], replace(node, notes=[])
        for path in files.values():
            table = self._labelled(self.read(path), path, said)
            tables.append(table.without([name for name in self.ignore if table.has(name)]))
        for text in list(dict.fromkeys(said.notes))[:10]:
            node.note(text)
        origin = np.repeat(np.arange(len(tables), dtype=float), [*map(len, tables)])
        return join(tables, self.path).with_column(Column(FILE_COLUMN, tuple(files)), origin)

    def _labelled(
        self, table: Table, path: Path, node: Node, labels: list[str] | None = None
    ) -> Table:
        for text in table.notes:
            node.note(text)
        labels = labels or self._label_names(table, path, node)
        values = table.select(labels)
        table = replace(table, shape=tuple(self.shape) if self.shape else table.shape)
        if not (table.open_ended and table.task == "multilabel"):
            table.labels = values.names
        missing = np.isnan(values.values.sum(axis=1))
        if missing.all():
            raise InputError(f"every row of {table.source} misses a label.")
        if missing.any():
            node.note(f"Left out {missing.sum()} rows of {table.source} that miss a label.")
        return table.take(np.flatnonzero(~missing))

    def _label_names(self, table: Table, path: Path, node: Node) -> list[str]:
        if self.label:
            return [self.label] if isinstance(self.label, str) else self.label
        if label_file := self.label_file or (path.is_file() and find_label_file(path)):
            return read_label_names(Path(label_file))
        if table.labels or not self._needs_labels:
            return table.labels
        if table.arrays is not None:
            raise InputError(
                f"{path} has no labels. Images need a folder for each class, NPZ an array y, "
                "and IDX its labels file beside it."
            )
        if len(table.columns) < 2:
            raise InputError(f"{path} has one column only. Check the file, or set data.separator.")
        last = table.columns[-1].name
        node.note(f"Predicting the last column, '{last}'. Set data.label for another.")
        return [last]


def read_inputs(rows: Any, schema: Schema, source: DataSource | None = None) -> Tensor | csr_array:
    """The rows of a file or a data frame, in their order, encoded for a trained model.

    They need no labels. `source` is the run's [data] table, which says how its files are written.
    """
    arrays = None if schema.columns else np.empty((0, *schema.shape))
    like = Table(np.empty((0, len(schema.columns))), schema.columns, arrays=arrays)
    table = _new_rows(rows, like, source)
    if not schema.columns and table.arrays is None:  # pixels or features, as columns
        others = schema.labels + (source._ignored_columns() if source else [])
        table = replace(table.without([*filter(table.has, others)]), labels=[])
    return schema.encode_inputs(table)


def read_column(rows: Any, name: str, source: DataSource | None = None) -> list[str]:
    """A column's text, such as an identifier, for each row that `read_inputs` returns."""
    like = Table(np.empty((0, 1)), [Column(name, ())])
    return _new_rows(rows, like, source, verbatim=True).texts(name)


def _new_rows(rows: Any, like: Table, source: DataSource | None, verbatim: bool = False) -> Table:
    settings = source._reader_settings() if source else {}
    if not isinstance(rows, str | PathLike):
        from .readers.frames import from_frame

        return from_frame(rows, like, settings.get("date_format"), verbatim)
    if not Path(rows).exists():
        raise InputError(f"{rows} does not exist. Check the path.")
    file = File.model_validate(settings | {"name": "file", "path": str(rows)})
    return file.read(Path(file.path), like, only=like.names, verbatim=verbatim)
