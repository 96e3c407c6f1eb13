"""When two spellings name the same column or category, and the order in which names stand."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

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


def has_case_twins(categories: Sequence[str]) -> bool:
    """Whether the spelling tells some of these apart, as with the genotypes AA and Aa."""
    return len({folded(name) for name in categories}) < len(categories)


def spellings(names: Iterable[str], keep_apart: bool) -> dict[str, str]:
    """For each name, the one spelling that stands for it and its like."""
    first: dict[str, str] = {}
    return {n: n if keep_apart else first.setdefault(folded(n), n) for n in sorted(names)}


def recode(codes: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> np.ndarray:
    """Positions in `own` as positions in `agreed`, with −1 for missing or unknown."""
    exact = {name: index for index, name in enumerate(agreed)}
    alike = {folded(name): index for index, name in enumerate(agreed)}
    mapping = np.array([exact.get(name, alike.get(folded(name), -1)) for name in own] + [-1])
    return mapping[np.nan_to_num(codes, nan=-1).astype(np.int64)]
