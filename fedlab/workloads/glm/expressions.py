"""What a formula may compute from a row. The two tables below are all that it can call."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlab.base.errors import InputError
from fedlab.data.names import number_name
from fedlab.data.spelling import places_among

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
}
CONDITIONS: dict[str, Callable[..., Any]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "not": np.logical_not,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "negative": np.negative,
}
_OPERATIONS = FUNCTIONS | CONDITIONS | _ARITHMETIC

SITE = "\0site"
"""The variable that holds the client's name. No column of a file has this name."""


@dataclass(frozen=True)
class Variable:
    """A value for each row: a number, or a position in `levels`."""

    values: np.ndarray
    levels: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Expression:
    operation: str
    """"column", "number", "text", or the name of a function or an operator."""
    operands: tuple["Expression", ...] = ()
    value: Any = None
    """The column's name, the number or the text."""

    def walk(self) -> Iterator["Expression"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def columns(self) -> list[str]:
        return [part.value for part in self.walk() if part.operation == "column"]

    def compared(self) -> tuple[str, str] | None:
        """The column and the value, if this asks whether a column has one value."""
        if self.operation not in ("==", "!="):
            return None
        column, constant = sorted(self.operands, key=lambda own: own.operation != "column")
        if column.operation != "column" or constant.operation not in ("number", "text"):
            return None
        is_text = constant.operation == "text"
        return column.value, constant.value if is_text else number_name(constant.value)

    def evaluate(self, columns: Mapping[str, Variable], rows: int) -> Variable:
        """`columns` have no missing value. Where the result is undefined, it is NaN."""
        if self.operation == "column":
            return columns[self.value]
        if self.operation == "number":
            return Variable(np.full(rows, self.value))
        if self.operation == "text":
            return Variable(np.zeros(rows), (self.value,))
        operands = [operand.evaluate(columns, rows) for operand in self.operands]
        if rows and any(operand.levels is not None for operand in operands):
            return Variable(self._compare_text(columns, operands).astype(float))
        numbers = [operand.values for operand in operands]
        with np.errstate(all="ignore"):
            values = _OPERATIONS[self.operation](*numbers).astype(float)
        # A comparison would turn NaN into 0, and so hide it.
        return Variable(np.where(np.isfinite([values, *numbers]).all(0), values, np.nan))

    def _compare_text(
        self, columns: Mapping[str, Variable], operands: list[Variable]
    ) -> np.ndarray:
        if compared := self.compared():
            column = columns[compared[0]]
            if column.levels is not None:
                place = places_among([compared[1]], column.levels)[0]
                return (column.values == place) == (self.operation == "==")
        pairs = zip(self.operands, operands, strict=True)
        named = [own for own, found in pairs if found.levels is not None and own.columns()]
        if not named:
            raise InputError("text in quotes can only be compared with a column of text.")
        name = named[0].value.replace(SITE, "site")
        raise InputError(
            f"'{name}' holds text, which can only be compared, as in I({name} == \"yes\")."
        )
