"""Images in a folder for each class."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedlab.base.errors import InputError

from ..formats import IMAGE_ENDINGS, visible
from ..table import Column, Table, require_room
from .arrays import array_table

MAX_PIXELS = 1 << 26
FILE_NAME = "file"

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def read_images(path: Path, *, shape: Sequence[int] | None = None) -> Table:
    """A folder with a folder of images for each class."""
    files = _image_files(path, frozenset())
    if not files:
        raise InputError(f"{path} holds no images, and no table in a format that can be read.")
    shape = tuple(shape or _common_shape(files))
    if len(shape) != 3 or shape[0] not in _MODES:
        raise InputError(f"an image has 1, 3 or 4 channels, so it cannot get the shape {shape}.")
    require_room((len(files), *shape), path)
    pixels = np.empty((len(files), *shape), np.uint8)
    for row, file in enumerate(files):
        with _open(file) as image:
            try:
                pixels[row] = to_array(image, shape)
            except (OSError, ValueError, SyntaxError) as error:
                raise InputError(f"{file} is a damaged image: {error}.") from None
    names = [file.relative_to(path if path.is_dir() else path.parent) for file in files]
    labelled = all(len(name.parts) > 1 for name in names)
    table = array_table(pixels, np.array([n.parts[0] for n in names]) if labelled else None, path)
    column = Column(FILE_NAME, tuple(name.as_posix() for name in names))
    return table.with_column(column, np.arange(len(files), dtype=float))


def to_array(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """Upright, scaled to cover this shape, and cut to it around the centre."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are fractions. Save such images as NPZ")
    image = image.convert(_MODES[channels])
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def shape_of(image: Image.Image) -> tuple[int, int, int]:
    grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    return (1 if grey else 3), image.height, image.width


def _image_files(path: Path, above: frozenset[Path]) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() in IMAGE_ENDINGS else []
    if (real := path.resolve()) in above:  # a link that leads back up
        return []
    return [file for entry in visible(path) for file in _image_files(entry, above | {real})]


def _common_shape(files: list[Path]) -> tuple[int, ...]:
    shapes = []
    for file in files:
        with _open(file) as image:
            shapes.append(shape_of(image))
        if shapes[-1][1:] != shapes[0][1:]:
            raise InputError(
                f"{file} and {files[0]} differ in size. "
                "Set one for all, such as data.shape=[3,64,64]."
            )
    return max(shapes)


def _open(file: Path) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=_FORMATS)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}.") from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise InputError(f"{file} has more than the limit of {MAX_PIXELS:,} pixels.")
    return image
