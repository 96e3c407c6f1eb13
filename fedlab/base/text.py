"""Reads a text file however it was saved: gzipped or not, in any common encoding and line end."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from .errors import InputError

MAX_TEXT_BYTES = 1 << 30
MAX_LINE = 1 << 24

# A sample of one byte lets valid UTF-8 win. A longer one loses some tables to Windows-1252.
_NARROW: dict[str, Any] = {"cp_isolation": ["utf_8", "utf_16", "cp1252"], "chunk_size": 1}
_WIDE: dict[str, Any] = {"cp_isolation": ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]}


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """A file's content, unpacked if it is gzipped. `limit` bounds the unpacked size."""
    too_large = InputError(f"{path} holds more than the limit of {limit >> 20} MiB.")
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            stream, blocks, size = _unpacked(file), [], 0
            while block := stream.read(1 << 22):
                blocks.append(block)
                if (size := size + len(block)) > limit:
                    raise too_large
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    return b"".join(blocks)


def read_start(path: Path, size: int = 1 << 16) -> bytes:
    """The first bytes of a file's content, or none if it cannot be read."""
    try:
        with path.open("rb") as file:
            return _unpacked(file).read(size)
    except (OSError, EOFError, zlib.error):
        return b""


def _unpacked(file: BufferedReader) -> BufferedReader | gzip.GzipFile:
    return gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text, with every line ending in a newline alone."""
    return read_as_written(path, limit).replace("\r\n", "\n").replace("\r", "\n")


def read_as_written(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A file's text, with the line ends that it has."""
    text = _decode(read_bytes(path, limit))
    if text is None or "\0" in text:
        raise InputError(
            f"{path} is not a text file, or its encoding is unusual. Save it as UTF-8."
        )
    return text.removesuffix("\x1a")


def read_rows_text(path: Path) -> str:
    """The text of a file with a row on each line. Splitting a huge line would fill the memory."""
    text = read_text(path)
    if len(text) > MAX_LINE and (long := re.search(rf"(?m)^[^\n]{{{MAX_LINE + 1}}}", text)):
        line = text.count("\n", 0, long.start()) + 1
        raise InputError(f"{path}, line {line}: it is past the limit of {MAX_LINE:,} characters.")
    return text


def lines_of(text: str) -> Iterator[str]:
    """Each line with its end, without a second copy of the whole text."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _decode(content: bytes) -> str | None:
    options = _WIDE if b"\0" in content else _NARROW
    match = from_bytes(content, 1, threshold=math.inf, preemptive_behaviour=False, **options).best()
    return None if match is None else str(match)
