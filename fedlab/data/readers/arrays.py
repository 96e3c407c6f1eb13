"""Data that comes as arrays: NumPy's NPZ, and the IDX files of MNIST and its kin."""

import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import Literal

import numpy as np

from fedlab.base.errors import InputError
from fedlab.base.text import read_bytes

from ..table import Column, Table, as_categories, require_room

MAX_NPZ_BYTES = 4 << 30

_INPUT_KEYS = ("x", "inputs", "images", "features", "data", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def array_table(inputs: np.ndarray, labels: np.ndarray | None, source: object) -> Table:
    """Inputs of any shape, and a label or a vector of labels for each."""
    if inputs.dtype.kind not in "buif" or not inputs.ndim or 0 in inputs.shape[1:]:
        raise InputError(f"the inputs of {source} must be an array of numbers with a row for each.")
    require_room(inputs.shape, source)
    for values in (inputs, labels):
        if values is not None and values.dtype.kind == "f" and np.isinf(values).any():
            raise InputError(f"{source} holds an infinite number. Write NaN if it is missing.")
    arrays = inputs[:, None] if inputs.ndim == 1 else inputs
    table = Table(np.zeros((len(inputs), 0)), [], source=str(source), arrays=arrays)
    if labels is None:
        return table
    if labels.ndim not in (1, 2) or len(labels) != len(inputs):
        raise InputError(f"{source} has {len(inputs)} rows, but labels of shape {labels.shape}.")
    if labels.ndim == 1 or labels.shape[1] == 1:
        table = with_array_column(table, "label", labels.reshape(-1))
    elif labels.dtype.kind in "buif":
        table.values = labels.astype(np.float64)
        table.columns = [Column(f"label {index}") for index in range(labels.shape[1])]
    else:
        raise InputError(f"the labels of {source} have several columns, so they must be numbers.")
    table.labels = table.names
    return table


def with_array_column(table: Table, name: str, values: np.ndarray) -> Table:
    if values.dtype.kind == "M":
        return table.with_column(
            Column(name), (values - np.datetime64(0, "D")) / np.timedelta64(1, "D")
        )
    if values.dtype.kind in "buif":
        return table.with_column(Column(name), values.astype(np.float64))
    texts = np.strings.decode(values, errors="replace") if values.dtype.kind == "S" else values
    categories, codes = np.unique(texts.astype(str), return_inverse=True)
    return table.with_column(Column(name, tuple(categories.tolist())), codes.astype(np.float64))


def channels_first(images: np.ndarray) -> np.ndarray:
    """Rows of height × width, or of height × width × 1, 3 or 4, as channels × height × width."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3):
        return images.transpose(0, 3, 1, 2)
    return images


def read_npz(path: Path, *, part: Literal["train", "test"] = "train") -> Table | None:
    """NumPy arrays named x and y, or x_train, y_train, x_test and y_test."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_NPZ_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of 4 GiB.")
            arrays = {
                key: _read_npy(archive, entry)
                for entry in archive.infolist()
                if (key := _key(entry.filename, part))
            }
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"cannot read {path} as NPZ: {error}.") from None
    inputs, labels = (
        next((k for k in keys if k in arrays), "") for keys in (_INPUT_KEYS, _LABEL_KEYS)
    )
    if not inputs:
        if part == "test":
            return None
        raise InputError(f"{path} has no array named x. Save it as np.savez(path, x=..., y=...).")
    table = array_table(channels_first(arrays.pop(inputs)), arrays.pop(labels, None), path)
    for name, values in arrays.items():
        if values.shape == (len(table),):
            table = with_array_column(table, name, values)
    return table


def _key(filename: str, part: str) -> str | None:
    """An array's name without its part, if it belongs to this part."""
    words = filename.lower().removesuffix(".npy").split("_")
    own = next((word for word in words if word in ("train", "test", "val", "valid")), "train")
    return "_".join(word for word in words if word != part) if own == part else None


def _read_npy(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    npy = np.lib.format
    with archive.open(entry) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise ValueError(f"{entry.filename} holds Python objects. Save numbers or strings")
        if math.prod(shape) * max(dtype.itemsize, 1) > entry.file_size:
            raise ValueError(f"{entry.filename} is shorter than its header says")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def read_idx(path: Path) -> Table:
    """IDX images, with the labels from the file beside them, as in MNIST."""
    name = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels"))
    plain = name.removesuffix(".gz")
    beside = (path.with_name(own) for own in (name, plain, f"{plain}.gz") if name != path.name)
    labels = next((other for other in beside if other.exists()), None)
    return idx_table(path, labels)


def idx_table(images: Path, labels: Path | None) -> Table:
    table = array_table(channels_first(_idx(images)), _idx(labels) if labels else None, images)
    return (
        table.with_column(*as_categories(*table.column("label")))
        if table.names == ["label"]
        else table
    )


def _idx(path: Path) -> np.ndarray:
    content = read_bytes(path)
    if (
        len(content) < 8
        or content[:2] != b"\0\0"
        or content[2] not in _IDX_TYPES
        or not 0 < content[3] < 9
    ):
        raise InputError(f"{path} is not an IDX file.")
    dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != (expected := start + math.prod(shape) * dtype.itemsize) or 0 in shape:
        raise InputError(f"{path} has {len(content)} bytes, but its header asks for {expected}.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
