"""Counts and lists of names, kept short enough for one line."""

from collections.abc import Iterable, Sequence

_NAME_LENGTH = 40


def short(name: str) -> str:
    name = " ".join(name.splitlines())
    return name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 3] + "..."


def some(items: Sequence[str], most: int = 4, total: int | None = None) -> str:
    rest = (len(items) if total is None else total) - len(items[:most])
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest else "")


def quoted(names: Iterable[str], most: int = 4) -> str:
    return some([f"'{short(name)}'" for name in names], most)


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
