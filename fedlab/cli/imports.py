"""Keeps the garbage collector away from what a command's imports make."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Their objects live as long as the process, so no collection need walk them, even at exit."""
    if "torch" in sys.modules or not gc.isenabled():  # another program has called the command
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
