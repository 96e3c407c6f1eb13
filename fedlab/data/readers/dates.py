"""Dates as people write them, as days since 1970."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import numpy as np

_TIME = r"(?:,?[ T] ?\d{1,2}:\d\d.{0,20})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(
    rf"(\d\d?)(?:([/-])(\d\d?)\2(?:\d\d){{1,2}}|\.(\d\d?)\.(?:\d\d){{1,2}}){_TIME}"
)
_CLEAR = re.compile(
    rf"(?:\d{{4}}([/.-])\d\d?\1\d\d?|\d\d?\.?[ -]{_MONTH}[ -]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}){_TIME}",
    re.IGNORECASE,
)


def read_dates(
    texts: Sequence[str], date_format: str | None, error: Callable[[int, str], Exception]
) -> np.ndarray | None:
    """None if most of the texts are no dates. `error` makes the complaint about one of them."""
    if date_format and _mostly(texts, lambda text: _by_format(text, date_format)):
        moments = [_by_format(text, date_format) for text in texts]
    elif _mostly(texts, lambda text: _CLEAR.fullmatch(text) or _YEAR_LAST.fullmatch(text)):
        day_first = _day_comes_first(texts, error)
        moments = [_parse(text, day_first) for text in texts]
    else:
        return None
    if None in moments:
        raise error(
            moments.index(None),
            ", which is no date like the others. Correct it, or list it in data.missing",
        )
    aware = (m if m.tzinfo else m.replace(tzinfo=UTC) for m in moments if m)
    return np.array([moment.timestamp() for moment in aware]) / 86400


def _mostly(texts: Sequence[str], test: Callable[[str], object]) -> bool:
    sample = texts[:: len(texts) // 50 + 1]
    return sum(bool(test(text)) for text in sample) > len(sample) * 2 / 3


def _day_comes_first(texts: Sequence[str], error: Callable[[int, str], Exception]) -> bool:
    matches = enumerate(map(_YEAR_LAST.fullmatch, texts))
    pairs = {index: (int(m[1]), int(m[3] or m[4])) for index, m in matches if m}
    day_first, month_first = (any(pair[i] > 12 for pair in pairs.values()) for i in (0, 1))
    unclear = [index for index, (first, second) in pairs.items() if first != second]
    if unclear and day_first == month_first:
        raise error(
            unclear[0],
            ", and the column does not show whether the day or the month comes first. "
            'Set data.date_format, such as "%d/%m/%Y", or list the column in data.ignore',
        )
    return day_first


def _by_format(text: str, date_format: str) -> datetime | None:
    try:
        return datetime.strptime(text, date_format)
    except (ValueError, re.error):
        return None


def _parse(text: str, day_first: bool) -> datetime | None:
    from dateutil import parser

    year_last = bool(_YEAR_LAST.fullmatch(text))
    if not (year_last or _CLEAR.fullmatch(text)):
        return None
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        try:
            return parser.parse(text, dayfirst=day_first and year_last)
        except (ValueError, OverflowError):
            return None
