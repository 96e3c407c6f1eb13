"""The two ways in which a run goes wrong."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .terminal import escaped

_LONG_WORD = re.compile(r"(\S{300})\S{400,}(\S{100})")


class InputError(ValueError):
    """Bad input, refused before training. The command exits with status 2."""

    def __str__(self) -> str:
        return _shown(super().__str__())


class RunError(RuntimeError):
    """A run that started and could not go on. The command exits with status 1."""

    def __str__(self) -> str:
        return _shown(super().__str__())


class Diverged(RunError):
    """A run whose numbers are no longer finite. Resuming it would only repeat that."""


@contextmanager
def reading(path: Path, remedy: str = "`fedlab resume` writes it again.") -> Iterator[None]:
    """Whatever goes wrong in reading a stored file becomes a message that names it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. {remedy}") from error


def cause_of(error: Exception) -> str:
    """A library's error, short enough to quote."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200].rstrip('.')}"


def _shown(message: str) -> str:
    """A message quotes names from a user's files, which may hold anything."""
    return escaped(_LONG_WORD.sub(r"\1…\2", message))


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them when none is near."""
    options = sorted(known)
    folded = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(word[:1000].lower(), folded, n=1):
        return f"Did you mean '{folded[nearest[0]]}'?"
    more = ", ..." if len(options) > 20 else "."
    return f"Choose from: {', '.join(options[:20])}{more}"
