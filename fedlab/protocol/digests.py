"""Digests of the data files that an experiment names, by which `resume` notices a change."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BeforeValidator

from fedlab.plugins.settings import Settings, absolute

from .run_folder import RunFolder

MAX_WHOLE_BYTES = 2 << 30
"""Of larger data only a sample is read, so that a run starts in seconds."""
_SAMPLE_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 16
_FEW = 16
_NO_DATA = (".md", ".py", ".pyc", ".ipynb", ".sh", ".toml", ".html", ".pdf", "nohup.out")


class Digest(NamedTuple):
    content: str
    written: int
    """For sampled data, when it was last written. Otherwise 0."""


def data_paths(settings: Settings) -> dict[str, list[str]]:
    """By dotted key: each `FilePath`, and in a data table also any text that names a path."""
    found = defaultdict(list)
    for key, path in _paths(settings, "", declared=False):
        found[key].append(path)
    return dict(found)


def digest(paths: Sequence[str], out: Path) -> Digest | None:
    """It does not depend on where the paths lie. None if they cannot be read here."""
    with suppress(OSError):
        files = [pair for path in paths for pair in _files(Path(path), out)]
        stats = [file.stat() for _, file in files]
        total, hashed = sum(stat.st_size for stat in stats), hashlib.sha256()
        sampled = total > MAX_WHOLE_BYTES
        stride = _BLOCK_BYTES * (-(-total // _SAMPLE_BYTES) if sampled else 1)
        start = 0  # the files count as one stream, so a sample of many small ones opens only a few
        for (name, file), stat in zip(files, stats, strict=True):
            hashed.update(os.fsencode(f"{name}\0{stat.st_size}\0"))
            places = range(-start % stride if sampled else 0, stat.st_size, stride)
            if len(files) <= _FEW and stat.st_size <= _SAMPLE_BYTES:  # labels beside large inputs
                places = range(0, stat.st_size, _BLOCK_BYTES)
            for block in _blocks(file, places):
                hashed.update(block)
            start += stat.st_size
        written = max(int(stat.st_mtime) for stat in stats) if sampled else 0
        return Digest(hashed.hexdigest(), written)
    return None


def _blocks(file: Path, places: range) -> Iterator[bytes]:
    if places:
        with file.open("rb", buffering=0) as opened:
            for place in places:
                yield os.pread(opened.fileno(), _BLOCK_BYTES, place)


def _paths(value: Any, key: str, declared: bool) -> Iterator[tuple[str, str]]:
    if isinstance(value, Settings):
        fields = type(value).model_fields
        for name, item in value:
            is_path = name in fields and _is_path(fields[name].rebuild_annotation())
            yield from _paths(item, f"{key}.{name}".lstrip("."), is_path)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _paths(item, f"{key}.{name}", declared)
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            if isinstance(item, str | Settings | Mapping):
                yield from _paths(
                    item, key if isinstance(item, str) else f"{key}.{place}", declared
                )
    elif isinstance(value, str) and (declared or _looks_like_data(key, value)):
        yield key, value


def _is_path(annotation: Any) -> bool:
    if isinstance(annotation, BeforeValidator):
        return annotation.func is absolute
    return any(map(_is_path, get_args(annotation)))


def _looks_like_data(key: str, text: str) -> bool:
    """A user's own data source may take its path as plain text. A label's name is no path."""
    has_form = text.strip("./") and ("/" in text or "." in text)
    return bool("data" in key.split(".") and has_form and os.path.exists(text))  # noqa: PTH110


def _files(root: Path, out: Path) -> Iterator[tuple[str, Path]]:
    """Each regular file with its name inside `root`, less runs, notes and code that lie there."""
    if not root.is_dir():
        if not root.is_file():  # reading a pipe would take its rows away
            raise FileNotFoundError(root)
        yield "", root
        return
    if root == out:  # the data cannot be told from what the run writes
        raise IsADirectoryError(root)
    if RunFolder(root).holds_run():  # a saved model
        yield "", RunFolder(root).model
        return
    seen = {root, out, *out.parents}
    for folder, folders, names in os.walk(root, followlinks=True):
        inner = {name: RunFolder(Path(folder, name)) for name in sorted(folders) if name[0] != "."}
        folders[:] = [n for n, one in inner.items() if not (one.path in seen or one.holds_run())]
        seen.update(one.path for one in inner.values())
        for name in sorted(names):
            file = Path(folder, name)
            if not (name.startswith(".") or name.endswith(_NO_DATA)) and file.is_file():
                yield str(file.relative_to(root)), file
