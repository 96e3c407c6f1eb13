"""Paths that a user gives."""

import os
from pathlib import Path

from .errors import InputError

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3800  # Linux takes 4,096, and a run adds names of its own


def resolved(path: str | os.PathLike[str], folder: Path | None = None) -> Path:
    """The absolute path, relative to `folder` or the current one. Refuses what no file can have."""
    try:
        whole = (folder or Path.cwd()) / Path(path).expanduser()
        if len(bytes(whole)) > MAX_PATH_BYTES:
            problem = f"it has over {MAX_PATH_BYTES:,} bytes. Choose a shorter one"
        elif max(len(os.fsencode(name)) for name in whole.parts) > MAX_NAME_BYTES:
            problem = f"a name in it has over {MAX_NAME_BYTES} bytes. Choose a shorter one"
        else:
            return whole.resolve()
    except (OSError, ValueError, RuntimeError) as error:  # a NUL, a loop of links, an unknown ~user
        problem = str(error).rstrip(".")
    raise InputError(f"the path '{os.fspath(path)}' cannot be used: {problem}.")
