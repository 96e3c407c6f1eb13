"""The model frame: the value of each factor, in the rows that miss none of their columns.

Its errors are `SiteRule`s: they quote only the formula, so that a site can pass them on whole.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedlab.core import Column, SiteRule, Table
from fedlab.data.names import is_affirmative
from fedlab.data.spelling import are_answers, places_among
from fedlab.data.table import as_categories, find_names, with_one_spelling

from .expressions import Variable
from .formula import Factor, columns_of


@dataclass(frozen=True)
class Frame:
    rows: np.ndarray
    """Where its rows stand in the table."""
    columns: dict[str, Variable]
    factors: dict[Factor, Variable]

    def __len__(self) -> int:
        return len(self.rows)

    def levels(self, factor: Factor) -> list[str] | None:
        """Those that some row has. None for a factor of numbers."""
        own = self.factors[factor]
        if own.levels is None:
            return None
        return [own.levels[code] for code in np.unique(own.values).astype(int)]

    def codes(self, factor: Factor, levels: Sequence[str]) -> np.ndarray:
        """Each row's place among these levels, or −1."""
        own = _as_levels(self.factors[factor])
        return np.array(places_among(own.levels or (), levels), int)[own.values.astype(int)]

    def numbers(self, factor: Factor) -> np.ndarray:
        """Yes and no count as 1 and 0."""
        own, levels = self.factors[factor], self.levels(factor)
        if levels is None:
            return own.values
        if not are_answers(levels):
            raise SiteRule(
                f"'{factor.name}' holds text where numbers are needed. Correct the column, or "
                f'say which value counts as 1, as in I({factor.name} == "dead").'
            )
        return np.array([*map(is_affirmative, own.levels or ())], float)[own.values.astype(int)]


def variables_of(
    table: Table, names: Iterable[str], agreed: Sequence[Column] = ()
) -> dict[str, Variable]:
    """These columns, with NaN for a missing value. Text takes the spellings of `agreed`."""
    found, known = {}, [column.name for column in agreed]
    for name in names:
        column, values = table.column(name)
        at = find_names([name], known)[0]
        spellings = (agreed[at].categories or ()) if at >= 0 else ()
        if column.categories or spellings:
            column, values = with_one_spelling(*as_categories(column, values))
            found[name] = _respelt(values, column.categories or (), spellings)
        else:
            found[name] = Variable(values.astype(np.float64))
    return found


def complete_rows(variables: Mapping[str, Variable], factors: Sequence[Factor]) -> np.ndarray:
    return np.isnan([variables[name].values for name in columns_of(factors)]).sum(0) == 0


def frame_of(variables: Mapping[str, Variable], factors: Sequence[Factor], size: int = 0) -> Frame:
    """`size` is the number of rows, which only matters without any factor."""
    rows = np.flatnonzero(complete_rows(variables, factors)) if factors else np.arange(size)
    columns = {name: Variable(own.values[rows], own.levels) for name, own in variables.items()}
    values = {}
    for factor in factors:
        own = factor.expression.evaluate(columns, len(rows))
        if not np.isfinite(own.values).all():
            # To leave such rows out would let a formula choose rows, down to a single one.
            raise SiteRule(
                f"'{factor.name}' is not a finite number in some rows, as after a log of 0 or a "
                "division by 0. Change the term, as to log1p(x), or list the column's code for a "
                "missing value in data.missing."
            )
        values[factor] = _as_levels(own) if factor.categorical else own
    return Frame(rows, columns, values)


def _as_levels(variable: Variable) -> Variable:
    if variable.levels is not None:
        return variable
    column, codes = as_categories(Column(""), variable.values)
    return Variable(codes, column.categories)


def _respelt(codes: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> Variable:
    """The agreed levels, and after them those that only this table has."""
    places = np.array([*places_among(own, agreed), np.nan])
    others = [name for name, place in zip(own, places, strict=False) if place < 0]
    places[places < 0] = len(agreed) + np.arange(len(others))
    return Variable(places[np.nan_to_num(codes, nan=-1).astype(int)], (*agreed, *others))
