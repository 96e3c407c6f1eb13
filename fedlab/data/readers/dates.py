"""Dates as people write them, as days since 1970."""

import re
from collections.abc import Callable, Sequence
from itertools import compress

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
_ZONE_NAME = re.compile(r"(?<=[\dMm]) ?[A-Z]{3,5}$")  # such as CST, which several zones share


def read_dates(
    texts: Sequence[str], date_format: str | None, error: Callable[[int, str], Exception]
) -> np.ndarray | None:
    """None if most of the texts are no dates. `error` makes the complaint about one of them."""
    sample = texts[:: len(texts) // 50 + 1]
    if date_format and np.isfinite(_days(sample, date_format)).sum() > len(sample) * 2 / 3:
        days = _days(texts, date_format)
    elif sum(map(_is_date, sample)) > len(sample) * 2 / 3:
        # pandas makes a date of nearly anything, and would put the day first in 2024/02/01 too.
        dates = [_ZONE_NAME.sub("", text) if _is_date(text) else "" for text in texts]
        day_first = _day_comes_first(texts, error)
        swap = np.array([day_first and bool(_YEAR_LAST.fullmatch(text)) for text in texts])
        days = np.empty(len(texts))
        days[swap] = _days([*compress(dates, swap)], "mixed", day_first=True)
        days[~swap] = _days([*compress(dates, ~swap)], "mixed")
    else:
        return None
    if np.isnan(days).any():
        raise error(
            int(np.isnan(days).argmax()),
            ", which is no date like the others. Correct it, or list it in data.missing",
        )
    return days


def _is_date(text: str) -> bool:
    return bool(_CLEAR.fullmatch(text) or _YEAR_LAST.fullmatch(text))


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


def _days(texts: Sequence[str], form: str, day_first: bool = False) -> np.ndarray:
    """NaN for a text that does not fit. A time without a zone counts as UTC."""
    import pandas as pd

    try:
        moments = pd.to_datetime(texts, format=form, dayfirst=day_first, utc=True, errors="coerce")
    except (ValueError, re.error):  # the format itself is wrong
        return np.full(len(texts), np.nan)
    microseconds = moments.as_unit("us").asi8.astype(object)  # a float would round them
    return np.where(moments.isna(), np.nan, microseconds / 10**6).astype(float) / 86400
