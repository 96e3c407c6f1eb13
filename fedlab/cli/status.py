"""Exit statuses: 0 finished, 1 failed, 2 bad input, 130 interrupted."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fedlab.base.terminal import printable


@contextmanager
def exit_status() -> Iterator[None]:
    """An error that is not fedlab's own keeps its traceback, which a plug-in's author needs."""
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except Exception as error:
        from fedlab.base.errors import InputError, RunError

        if not isinstance(error, InputError | RunError | OSError):
            raise
        print(printable(f"error: {error}"), file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
