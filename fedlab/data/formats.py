"""Tells what a path holds: a file of some format, a folder of images, or a folder of clients."""

import re
from pathlib import Path

from fedlab.base.errors import InputError
from fedlab.base.text import read_start
from fedlab.plugins import registry

IMAGE_ENDINGS = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}

JSON_LINES = ("jsonl", "ndjson")

_ALIASES = {
    "tsv": "csv",
    "tab": "csv",
    "pq": "parquet",
    "svm": "libsvm",
    "svmlight": "libsvm",
    "xlsm": "xlsx",
    "ndjson": "jsonl",
    "json": "jsonl",
}
_UNTELLING = {"", "txt", "data", "dat", "train", "test", "t"}
_METADATA = re.compile(r"(?i)meta(data)?|(dataset_)?infos?|state|config|manifest|schema")
_SIGNATURES = {
    "parquet": rb"\APAR1",
    "xlsx": rb"(?s)\APK\x03\x04.*xl/",
    "idx": rb"\A\0\0[\x08-\x0e][\x01-\x08]",
    "jsonl": rb'\A\s*(\[\s*)?{\s*"[^"\n]*"\s*:',
    "arff": rb"(?im)^\s*@attribute\s",
    "libsvm": rb"(?m)^[-+.,\deE]*[ \t]+(qid:\d+ )?\d+:[-+.,\deE]+([ \t]+\d+:|[ \t]*\r?$)",
}


def ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]


def format_of(path: Path, chosen: str | None) -> str:
    """The name of the reader: the one chosen, the one of the ending, or else by the content."""
    if chosen:
        return _ALIASES.get(chosen.lower(), chosen)
    if path.is_dir() or path.suffix.lower() in IMAGE_ENDINGS:
        return "images"
    if (name := _ALIASES.get(ending(path), ending(path))) in registry.names("reader"):
        return name
    if name in ("xls", "ods", "zip", "npy", "pkl", "pt"):
        raise InputError(
            f"{path}: .{name} files cannot be read. Save the table as CSV, .xlsx or Parquet."
        )
    start = read_start(path)
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\r", b"\n")
    found = (n for n, sign in _SIGNATURES.items() if re.search(sign, start if n == "idx" else text))
    return next(found, "csv")


def visible(folder: Path) -> list[Path]:
    """A folder's entries by name, less those that systems and office programs leave in it."""
    try:
        entries = [p for p in folder.iterdir() if not p.name.startswith((".", "~$", "_"))]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.") from None
    return sorted(entries)


def holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(p.suffix.lower() in IMAGE_ENDINGS for p in folder.iterdir())


def published_split(folder: Path) -> tuple[Path, Path] | None:
    """The training and test parts of a folder that has both, such as train/ and test/."""
    parts = {re.sub(r"[-.]idx3.*", "", stem(path).lower()): path for path in visible(folder)}
    for train, tests in (("train", ("test", "val", "valid")), ("train-images", ("t10k-images",))):
        if train in parts and (test := next((parts[t] for t in tests if t in parts), None)):
            return parts[train], test
    return None


def stem(path: Path) -> str:
    return path.name if path.is_dir() else Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def client_files(folder: Path) -> dict[str, Path]:
    """Each client's file or folder, in the order of their ids. Empty for anything else."""
    if not folder.is_dir() or published_split(folder):
        return {}
    entries = visible(folder)
    folders = [path for path in entries if path.is_dir()]
    if any(map(holds_images, folders)):
        return {}
    files = [p for p in entries if p.is_file() and not re.match("(?i)readme|licen[cs]e", p.name)]
    readers = {*registry.names("reader"), *_ALIASES} - {"json", *JSON_LINES}
    has_images = holds_images(folder)
    files = [path for path in files if not _is_metadata(path, has_images)]
    # JSON often describes the data beside it, so such files are clients only if nothing else is.
    chosen = (
        [path for path in files if ending(path) in readers]
        or [path for path in files if ending(path) in _UNTELLING]
        or folders
        or [path for path in files if ending(path) in JSON_LINES]
        or [path for path in files if ending(path) == "json"]
    )
    named: dict[str, Path] = {}
    for path in chosen:
        if (other := named.setdefault(stem(path), path)) != path:
            raise InputError(f"{other} and {path.name} are the same client. Keep one.")
    return dict(sorted(named.items()))


def _is_metadata(path: Path, has_images: bool) -> bool:
    is_json = _ALIASES.get(ending(path), ending(path)) == "jsonl"
    return is_json and (has_images or bool(_METADATA.fullmatch(stem(path))))
