"""The two ways in which a run goes wrong."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input, refused before training. The command exits with status 2."""


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with status 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them when none is near."""
    options = sorted(known)
    folded = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(word.lower(), folded, n=1):
        return f"Did you mean '{folded[nearest[0]]}'?"
    more = ", ..." if len(options) > 20 else "."
    return f"Choose from: {', '.join(options[:20])}{more}"
