"""Agrees on the levels of a formula's factors, from those that each node has."""

from collections.abc import Iterable, Sequence

from fedlab.core import InputError, Schema, suggest
from fedlab.data.names import in_order
from fedlab.data.spelling import places_among
from fedlab.data.table import find_names
from fedlab.workloads.glm.formula import Factor


def joint_levels(
    factor: Factor, by_node: Iterable[Sequence[str] | None], schema: Schema
) -> list[str]:
    """Numbers by size, and a column's text in the schema's spelling and order."""
    told = [own for own in by_node if own]
    if factor.expression.operation != "column":
        return sorted({level for own in told for level in own}, key=float)
    if not (known := _categories(factor.expression.value, schema)):
        return in_order({level for own in told for level in own})
    places = {place for own in told for place in places_among(own, known)}
    if -1 in places:
        raise InputError(
            f"'{factor.name}' has more levels than data.max_categories. Merge levels, or correct "
            "the column if it should hold numbers."
        )
    return [known[place] for place in sorted(places)]


def check_compared_text(factors: Iterable[Factor], schema: Schema, sites: Sequence[str]) -> None:
    """A misspelt value would be false in every row, and could go unnoticed beside | or +."""
    for factor in factors:
        for column, value in filter(None, (part.compared() for part in factor.expression.walk())):
            known = schema.client_names if column in sites else _categories(column, schema)
            if known and places_among([value], known) == [-1]:
                hint = suggest(value, known)
                raise InputError(f"in '{factor.name}', no row has the value '{value}'. {hint}")


def _categories(name: str, schema: Schema) -> Sequence[str]:
    at = find_names([name], [column.name for column in schema.columns])[0]
    return (schema.columns[at].categories or ()) if at >= 0 else ()
