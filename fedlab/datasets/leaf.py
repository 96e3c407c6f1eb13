"""The JSON files of LEAF (Caldas et al. 2018): the rows `x` and `y` of each user."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedlab.base.text import read_start
from fedlab.core import InputError, read_text
from fedlab.data.formats import ending, published_split, visible

_HEAD_BYTES = 1 << 20


def leaf_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The training files and the test files. Both are empty if the path holds no JSON."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check data.path.")
    for folder in filter(Path.is_dir, (path, path / "data")):
        if (split := published_split(folder)) and (train := _json_files(split[0])):
            return train, _json_files(split[1])
    found = map(_json_files, (path, path / "all_data", path / "data" / "all_data"))
    return next(filter(None, found), []), []


def users(files: list[Path]) -> Iterator[tuple[str, list[Any], list[Any], str]]:
    """Each user that has rows: its name, x, y, and its place for a message. A file at a time."""
    for file in files:
        try:
            content = json.loads(read_text(file))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{file} is not valid JSON: {error}.") from None
        listed = content.get("user_data") if isinstance(content, dict) else None
        if not isinstance(listed, dict):
            raise InputError(f"{file} is not in LEAF's format: it has no table 'user_data'.")
        for name, own in listed.items():
            where = f"{file}, user '{name[:80]}'"
            x, y = (own.get(key) if isinstance(own, dict) else None for key in "xy")
            if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
                raise InputError(f"{where}: it needs two lists of one length, 'x' and 'y'.")
            if x:
                yield name, x, y, where


def user_names(files: list[Path]) -> set[str]:
    """The users that have rows. LEAF lists them first, which saves reading gigabytes twice."""
    names = set()
    for file in files:
        head, listed = read_start(file, _HEAD_BYTES).decode(errors="replace"), None
        with suppress(ValueError, TypeError, RecursionError):
            sizes = zip(_value(head, "users"), _value(head, "num_samples"), strict=True)
            listed = {str(name) for name, size in sizes if size}
        names |= listed or {user[0] for user in users([file])}
    return names


def _value(head: str, key: str) -> Any:
    found = re.search(rf'"{key}"\s*:\s*', head)
    return found and json.JSONDecoder().raw_decode(head, found.end())[0]


def _json_files(path: Path) -> list[Path]:
    files = visible(path) if path.is_dir() else [path]
    return [file for file in files if file.is_file() and ending(file) == "json"]
