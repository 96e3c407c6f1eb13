"""A file of texts as a data source: a table with columns of text, or plain text."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, PrivateAttr, model_validator

from fedlab.base.errors import InputError
from fedlab.base.text import read_text
from fedlab.protocol.workload import Node

from ..files import File
from ..formats import ending
from ..partition import Partitioner
from ..partitioned import TableData
from ..rows import Rows
from ..schema import CAUSAL_LM, Schema
from ..source import ClientData
from ..table import Table
from ..tabular import Names
from ..wording import counted
from .encoder import TextEncoder
from .tokens import NextTokenRows, TokenRows, Tokens

PLAIN_ENDINGS = ("", "txt", "text", "md")


class TextFile(File):
    """A file of texts for a pretrained model. `text`, `prompt` or `task = "causal-lm"` picks it."""

    text: Annotated[Names, Field(min_length=1, max_length=2)] | None = None
    """The column of text, or two for pairs. No other column is an input."""
    prompt: str | None = None
    """For instruction tuning: the column that a language model is given."""
    response: str | None = None
    """The column that it learns to answer with."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in a row. By default the model's limit, but at most 512."""
    task: Literal["classification", "multilabel", "regression", "causal-lm"] | None = None  # type: ignore[assignment]
    """What the labels are, or causal-lm to predict each next token."""

    _encoder: TextEncoder | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _columns_fit(self) -> Self:
        if bool(self.prompt) != bool(self.response):
            raise ValueError("prompt and response go together. Set both.")
        if self.prompt and (self.text or self.task not in (None, CAUSAL_LM)):
            raise ValueError("prompt and response train a language model. Remove text and task.")
        if not (self.columns or self.is_causal):
            raise ValueError("max_length is for text. Set data.text to the column that holds it.")
        if self.is_causal and (self.label or len(self.text or ()) > 1):
            raise ValueError("causal-lm learns from one text alone. Remove label, or a column.")
        labels = [self.label] if isinstance(self.label, str) else self.label or []
        if len({*self.columns, *labels}) < len(self.columns) + len({*labels}):
            raise ValueError("one column is named twice among the texts and the labels.")
        if self.sensitive or self.sensitive_amounts or self.shape:
            raise ValueError("sensitive and shape do not apply to text. Remove them.")
        return self

    @property
    def columns(self) -> list[str]:
        """Empty for plain text."""
        return [self.prompt, self.response] if self.prompt and self.response else self.text or []

    @property
    def is_causal(self) -> bool:
        return bool(self.prompt) or self.task == CAUSAL_LM

    @property
    def encoder(self) -> TextEncoder:
        if self._encoder is None:
            raise InputError("data: only a supervised run with model.name=hf takes text.")
        return self._encoder

    def open(self, clients: Partitioner, seed: int, node: Node | None = None) -> ClientData:
        node = node or Node({}, simulated=True)
        data = super().open(clients, seed, node)
        assert isinstance(data, TableData)
        data.schema_settings |= {"text": self.columns or ["text"]}
        data.schema_settings |= {"tokenizer": self.encoder.digest()}
        if self.prompt and not self.encoder.tokenizer.chat_template:
            node.note("The model has no chat template, so a line break follows each prompt.")

        def encode(table: Table, schema: Schema) -> Rows:
            parts = zip(("training", "validation", "test"), data.tables, strict=True)
            part = next(name for name, own in parts if own is table)
            return self.encode(table, schema, node.note, f"{part} row")

        data.encoder = encode
        return data

    def read(self, path: Path, like: Table | None = None, **options: Any) -> Table:
        """The texts are the table's `arrays`. Of the other columns, only those in use stay."""
        if not self.columns:
            return self._passages(path)
        labels = [self.label] if isinstance(self.label, str) else self.label or []
        roles = [*self.categorical, *filter(None, [self.group_column, self.date_column])]
        only = [*self.columns, *labels, *roles] if labels or self.is_causal else []
        table = self.with_texts(
            super().read(path, like, free_text=self.columns, only=only, **options)
        )
        if not (labels or self.is_causal):
            table.labels = labels = self._last_column(table, roles)
        used = table.positions([name for name in [*labels, *roles] if table.has(name)])
        table = table.without([name for at, name in enumerate(table.names) if at not in used])
        return self._without_empty(table)

    def with_texts(self, table: Table, columns: list[str] | None = None) -> Table:
        columns = columns or self.columns
        texts = np.array([table.texts(name) for name in columns], object).T
        return replace(table.without(columns), arrays=texts, labels=[])

    def encode(
        self, table: Table, schema: Schema, note: Callable[[str], None], what: str = "row"
    ) -> Rows:
        if self.is_causal:
            tokens = self.tokens(table, schema, note, what)
            return NextTokenRows(tokens, torch.zeros(len(table), 0))
        return TokenRows(self.tokens(table, schema, note, what), schema.encode_targets(table))

    def tokens(
        self, table: Table, schema: Schema, note: Callable[[str], None], what: str = "row"
    ) -> Tokens:
        encoder, texts = self.encoder, table.arrays
        assert texts is not None
        self.require_tokenizer(schema)
        if not self.columns:
            return Tokens({"input_ids": texts[:, 0].tolist()}, encoder.tokenizer.pad_token_id)
        if self.is_causal:
            tokens, cut = encoder.dialogues(texts) if self.prompt else encoder.documents(texts)
        else:
            tokens, cut = encoder.texts(texts)
        if cut:
            note(
                f"Cut {cut:,} of {counted(len(table), what)} to {encoder.max_length} tokens "
                "(data.max_length)."
            )
        return tokens

    def require_tokenizer(self, schema: Schema) -> None:
        if schema.base["tokenizer"] != self.encoder.digest():
            raise InputError("model: its tokenizer is not the one that this run started with.")

    def _with_tokenizer(self, tokenizer: Callable[[], Any]) -> Self:
        source = self.model_copy()
        source._encoder = TextEncoder(tokenizer(), self.max_length)
        return source

    def _passages(self, path: Path) -> Table:
        if ending(path) not in PLAIN_ENDINGS or self.format:
            raise InputError(f"{path} is no plain text. Set data.text to the column that holds it.")
        if not (passages := self.encoder.passages(read_text(path))):
            raise InputError(f"{path} has no text.")
        ids = np.empty((len(passages), 1), object)
        for row, passage in zip(ids, passages, strict=True):
            row[0] = passage
        return Table(np.empty((len(ids), 0)), [], source=str(path), arrays=ids, rows_read=len(ids))

    def _last_column(self, table: Table, roles: list[str]) -> list[str]:
        others = table.without([*filter(table.has, roles + self.ignore)]).names
        if not others:
            raise InputError(
                f"{table.source} has no column to predict. For a language model, set "
                "data.task=causal-lm."
            )
        table.notes = [*table.notes, f"Predicting '{others[-1]}'. Set data.label for another."]
        return others[-1:]

    def _without_empty(self, table: Table) -> Table:
        """A pair counts while one of its texts is there, but a dialogue needs both."""
        blank = blank_texts(table)
        empty = blank.any(1) if self.prompt else blank.all(1)
        if empty.all():
            raise InputError(f"every row of {table.source} has an empty text. Check its columns.")
        if count := int(empty.sum()):
            said = f"Left out {counted(count, 'row')} of {table.source} with an empty text."
            left_out = table.rows_left_out | {"empty text": count}
            table = replace(table, notes=[*table.notes, said], rows_left_out=left_out)
        return table.take(np.flatnonzero(~empty))

    def _labelled(
        self, table: Table, path: Path, node: Node, labels: list[str] | None = None
    ) -> Table:
        if not self.is_causal:
            return super()._labelled(table, path, node, labels)
        for text in table.notes:
            node.note(text)
        return table

    def _read(self, path: Path, like: Table | None, **options: Any) -> Table | None:
        """No format of text has its test rows in the same file."""
        return None if "part" in options else super()._read(path, like, **options)

    def _typed(self, table: Table, node: Node) -> Table:
        return replace(table, task=CAUSAL_LM) if self.is_causal else super()._typed(table, node)


def blank_texts(table: Table) -> np.ndarray:
    return np.vectorize(lambda text: not text.strip(), [bool])(table.arrays)
