"""Writes the project that `fedlab new` starts."""

import re
from pathlib import Path

from fedlab.base.errors import InputError
from fedlab.base.paths import resolved

from .templates import FILES

_MAX_NAME = 32


def write_project(folder: Path) -> list[str]:
    """Returns the names of the files. None that exists is overwritten."""
    name = resolved(folder).name
    # Flower refuses to build any other folder.
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9-]*[A-Za-z0-9])?", name) or len(name) > _MAX_NAME:
        tidy = re.sub(r"[^A-Za-z0-9]+", "-", name).lstrip("-0123456789")[:_MAX_NAME].rstrip("-")
        raise InputError(
            f"'{name}' cannot name a Flower app. Use up to {_MAX_NAME} letters, digits and "
            f"hyphens, with a letter first, as in '{tidy or 'my-study'}'."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose another name.")
    if taken := [file for file in FILES if (folder / file).exists()]:
        raise InputError(f"{folder} already holds {taken[0]}. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in FILES.items():
        (folder / file).write_text(text.replace("$NAME", name), encoding="utf-8")
    return list(FILES)
