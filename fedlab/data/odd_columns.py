"""Warns of a column or a label that is probably not what it was read as."""

import re
from collections.abc import Mapping

import numpy as np

from .table import DATES, Column
from .wording import counted, quoted, short

_IDENTIFIER = re.compile(r"\b(id|uid|identifier|mrn|ssn|nr)$|^id\b|^(patient|user|row|case)id$")
_RECORD = re.compile(r"\b(patient|record|case|row|serial|account|phone) (no|num|number)$")
_POSTAL = re.compile(
    r"\b(zip|zipcode|zip5|postal|postalcode|postcode|post code|plz|postleitzahl)\b"
)
_AMOUNT = re.compile(
    r"([<>≤≥]=?|~)? ?(-?\d[\d.,]{0,20}|\.\d{1,20}) ?([^\d\s.,+-][^\d]{0,11}[23]?)?"
)
_LEAST_ROWS = 20


def odd_numbers(column: Column, values: np.ndarray | None, is_label: bool) -> str | None:
    """Without the `values`, which real sites keep, only the column's name can tell."""
    if column.notation in DATES:
        return None
    name, words = short(column.name), _words(column.name)
    named = bool(_IDENTIFIER.search(words) or _RECORD.search(words))
    postal, counts_up = bool(_POSTAL.search(words)), False
    if values is not None:
        values = values[~np.isnan(values)]
        if not len(values) or values.min() < 0 or (values % 1).any():
            return None
        if values.max() < _LEAST_ROWS - 1:
            return None
        # Counting takes a sort, and a narrow range has no room for a value for each row.
        distinct = _distinct(values) if named or np.ptp(values) >= 0.9 * len(values) else 0
        if len(values) >= _LEAST_ROWS and distinct >= 0.98 * len(values):
            same_length = values.min() >= 1e6 and len(f"{values.min():.0f}") == len(
                f"{values.max():.0f}"
            )
            counts_up = np.ptp(values) < 1.5 * len(values) or (same_length and not is_label)
        named &= distinct >= _LEAST_ROWS or distinct == len(values)
        postal |= column.padded and not column.notation and values.max() >= 1000 and not named
    if is_label:
        if counts_up:
            return (
                f"No two rows have the same '{name}', which looks like an identifier. "
                "Set data.label to the column to predict."
            )
    elif postal:
        return (
            f"'{name}' looks like a postal or other code, but is read as an amount. "
            "List it in data.categorical, or in data.ignore."
        )
    elif named or counts_up:
        return (
            f"'{name}' looks like an identifier, but is read as an amount. List it in data.ignore."
        )
    return None


def _distinct(values: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(values)))) + 1


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).casefold().strip()


def odd_text(name: str, counts: Mapping[str, int]) -> str | None:
    """Numbers with a unit or a bound, as in 70 kg or <0.5. Bands and codes such as 2b are not."""
    if len(counts) < 5:
        return None
    common = sorted(counts, key=lambda text: (-counts[text], text))[:1000]
    matches = {text: match for text in common if (match := _AMOUNT.fullmatch(text))}
    dressed = [text for text, match in matches.items() if match[1] or match[3]]
    units = {match[3].casefold() for match in matches.values() if match[3]}
    if (
        not dressed
        or sum(counts[text] for text in matches) < 0.8 * sum(counts[text] for text in common)
        or len({match[2] for match in matches.values()}) < 5
        or len(units) > 3
        or units & {"st", "nd", "rd", "th"}
    ):
        return None
    return (
        f"'{short(name)}' holds numbers such as '{short(dressed[0])}', and so is read as text. "
        "Write them as plain numbers. If they are categories, list it in data.categorical."
    )


def odd_classes(name: str, counts: Mapping[str, int]) -> str | None:
    single = [text for text, count in counts.items() if count == 1]
    if not single:
        return None
    if len(single) > 2 and len(single) >= 0.9 * sum(counts.values()):
        how = "No two" if len(single) == sum(counts.values()) else "Hardly any two"
        return (
            f"{how} rows have the same '{short(name)}', so its classes cannot be learnt. "
            "Set data.label to the column to predict, or data.task=regression for amounts."
        )
    return (
        f"The label '{short(name)}' has {counted(len(single), 'class', 'classes')} of one row: "
        f"{quoted(single)}. Correct any misspelling, or list it in data.missing to leave the row "
        "out. If these are amounts, set data.task=regression."
    )
