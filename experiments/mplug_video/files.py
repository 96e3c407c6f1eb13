"""Reads a caption table, and the video files that it names."""

import math
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedlab.core import InputError, Table, read_csv

from ..reading import library, texts
from .clips import Clip

MAX_ROWS = 100_000
MAX_FRAME_BYTES = 8 << 30

_TEXT = {
    "video": ("video", "file", "filename", "path"),
    "title": ("title", "caption", "text"),
    "category": ("category", "label", "class"),
    "unsafe": ("unsafe",),
}
_NUMBERS = ("start", "end", "similarity")
_FLAGS = {"1": True, "yes": True, "true": True, "": False, "0": False, "no": False, "false": False}


@dataclass
class Row:
    video: Path
    title: str
    category: str
    unsafe: bool
    start: float | None
    end: float | None
    similarity: float | None


def read_table(path: Path, note: Callable[[str], object] = str) -> list[Row]:
    text = sum(_TEXT.values(), ())
    table = read_csv(path, text_columns=text, verbatim=True, header=True, missing=[])
    if not 0 < len(table) <= MAX_ROWS:
        raise InputError(f"{path} has {len(table):,} rows. It must have from 1 to {MAX_ROWS:,}.")
    for remark in table.notes:
        note(remark)
    columns = [_texts(table, key) for key in _TEXT]
    typed = read_csv(path, text_columns=text + _NUMBERS, verbatim=True, header=True, missing=[])
    columns += [_numbers(table, typed, key) for key in _NUMBERS]
    rows, spellings = [], dict[str, str]()
    for number, (name, title, category, flag, *numbers) in enumerate(zip(*columns, strict=True), 1):
        video = path.parent / name.replace("\\", "/")
        if not video.is_file():
            raise InputError(
                f"{path}, row {number}: there is no video '{name}'. Paths start at the table."
            )
        if flag.lower() not in _FLAGS:
            raise InputError(f"{path}, row {number}: 'unsafe' must be yes or no, not '{flag}'.")
        title, category = _tidy(title), _tidy(category)
        spelling = unicodedata.normalize("NFKC", category).casefold().rstrip(".")
        category = spellings.setdefault(spelling, category)
        rows.append(Row(video.resolve(), title, category, _FLAGS[flag.lower()], *numbers))
    return rows


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _texts(table: Table, key: str) -> list[Any]:
    name = next(filter(table.has, _TEXT[key]), key)
    if key in ("video", "title") and not table.has(name):
        raise InputError(f"{table.source} needs a column named {' or '.join(_TEXT[key])}.")
    return texts(table, name)


def _numbers(table: Table, typed: Table, name: str) -> list[Any]:
    """`typed` has the cells as text: a broken formula must not pass for an empty start."""
    if not table.has(name):
        return [None] * len(table)
    column, values = table.column(name)
    cells = zip(texts(typed, name), values, strict=True)
    broken = [cell for cell, value in cells if cell.startswith("#") and math.isnan(value)]
    if strangers := column.categories or broken:
        raise InputError(
            f"{table.source}: '{name}' must hold plain numbers, with times in seconds, "
            f"but it has '{strangers[0]}'."
        )
    return [None if math.isnan(value) else value for value in values.tolist()]


def read_clips(
    path: Path, frames: int, size: int, cut: float | None, note: Callable[[str], object] = str
) -> list[Clip]:
    rows, clips, room = read_table(path, note), [], MAX_FRAME_BYTES // (frames * 3 * size * size)
    too_many = InputError(
        f"{path} comes to more than {room:,} clips, which fill {MAX_FRAME_BYTES >> 30} GiB. "
        "Lower data.size or data.frames, or list fewer videos."
    )
    shots: dict[tuple[Path, Any, Any], list] = {(r.video, r.start, r.end): [] for r in rows}
    if len(shots) > room:
        raise too_many
    for key in shots:
        shots[key] = _read_shots(*key, frames, size, cut)
        if (room := room - len(shots[key])) < 0:
            raise too_many
    for r in rows:
        for start, seconds, pixels in shots[r.video, r.start, r.end]:
            rest = str(r.video), seconds, start, r.similarity, r.unsafe
            clips.append(Clip(pixels, r.title, r.category, *rest))
    return clips


def _read_shots(
    video: Path, start: float | None, end: float | None, frames: int, size: int, cut: float | None
) -> list[tuple[float, float, torch.Tensor]]:
    """The start, the duration and evenly spaced frames of each shot."""
    with _opened(video) as (container, stream):
        packets = [p for p in container.demux(stream) if p.pts is not None]
        ticks = sorted(packet.pts for packet in packets)
        if not ticks:
            raise InputError(f"{video} has no frames with times. Convert it to MP4.")
        unit, first = float(stream.time_base), ticks[0]
        last = max(p.pts + (p.duration or 0) for p in packets)
    until = math.inf if end is None else end
    ticks = [t for t in ticks if (start or 0) <= (t - first) * unit < until]
    if not ticks:
        raise InputError(
            f"{video} lasts {(last - first) * unit:.1f} s, and has no frame from {start} to {end}. "
            "Correct the row's start and end."
        )
    cuts = _cuts(video, ticks, cut) if cut else []
    edges = [ticks[0], *cuts, last if end is None else min(last, first + end / unit)]
    wanted = [a + (b - a) * (n + 0.5) / frames for a, b in pairwise(edges) for n in range(frames)]
    shown = [ticks[index - 1] for index in np.searchsorted(ticks, wanted, "right")]
    pictures: list[np.ndarray] = []
    for frame in _decoded(video, shown[0], shown[-1]):
        while len(pictures) < len(shown) and frame.pts >= shown[len(pictures)]:
            pictures.append(_square(frame, size))
    if len(pictures) < len(shown):
        raise InputError(f"{video} ends before its last frames. Replace it, or remove its row.")
    by_shot = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).split(frames)
    return [
        ((a - first) * unit, round((b - a) * unit, 3), pixels)
        for (a, b), pixels in zip(pairwise(edges), by_shot, strict=True)
    ]


def _cuts(video: Path, ticks: list[int], threshold: float) -> list[int]:
    """The frames at which more than this share of the colour histogram moves."""
    cuts, before = [], None
    for frame in _decoded(video, ticks[0], ticks[-1]):
        bins = (_square(frame, 32) // 64).reshape(-1, 3) @ np.array([16, 4, 1])
        histogram = np.bincount(bins, minlength=64) / len(bins)
        if before is not None and np.abs(histogram - before).sum() / 2 > threshold:
            cuts.append(frame.pts)
        before = histogram
    return cuts


def _decoded(video: Path, first: int, last: int) -> Iterator[Any]:
    with _opened(video) as (container, stream):
        container.seek(first, stream=stream)
        for frame in container.decode(stream):
            if frame.pts is not None and frame.pts >= first:
                yield frame
                if frame.pts >= last:
                    return


def _square(frame: Any, size: int) -> np.ndarray:
    """The middle of the picture, upright."""
    scale = size / min(frame.width, frame.height)
    width, height = round(frame.width * scale), round(frame.height * scale)
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    top, left = (height - size) // 2, (width - size) // 2
    return np.rot90(pixels[top : top + size, left : left + size], round(frame.rotation / 90))


@contextmanager
def _opened(video: Path) -> Iterator[tuple[Any, Any]]:
    av = library("av", "video")
    try:
        # A playlist may name other files, but no address.
        with av.open(str(video), options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise InputError(f"{video} holds no video. Remove its row.")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise InputError(
            f"cannot decode {video}: {error.strerror}. Replace it, or remove its row."
        ) from None
