"""Names without their letter case, the words for yes and no, and the order of names."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

_YES = {"1", "1.0", "yes", "y", "true", "t", "positive", "pos"}
_NO = {"0", "0.0", "-1", "no", "n", "false", "f", "negative", "neg"}


def is_affirmative(category: str) -> bool:
    return folded(category) in _YES


def is_negative(category: str) -> bool:
    return folded(category) in _NO


def folded(category: str) -> str:
    """A category without its letter case, extra spaces and final full stop."""
    plain = " ".join(unicodedata.normalize("NFKC", category).casefold().split())
    return plain.removesuffix(".") or plain


def folded_column(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name).replace("\\", ""))


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted as a person would: 2 before 10, and whatever the letter case."""

    def key(name: str) -> tuple[float, list[str | int], str]:
        number = float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else np.inf
        pieces = re.split(r"([0-9]{1,30})", folded(name))
        return number, [int(p) if i % 2 else p for i, p in enumerate(pieces)], name

    return sorted(names, key=key)


def number_name(number: float) -> str:
    return str(int(number)) if number == int(number) else repr(float(number))
