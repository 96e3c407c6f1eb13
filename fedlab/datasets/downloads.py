"""Files of data sets that go by a name: found on this machine, or else downloaded, and checked."""

import hashlib
import os
import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path

from platformdirs.unix import Unix

from fedlab.core import InputError, read_bytes

MAX_BYTES = 256 << 20


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDLAB_CACHE"):
        return Path(chosen).expanduser()
    return Unix("fedlab").user_cache_path  # on macOS too, where existing caches lie in ~/.cache


def fetch(address: str, sha256: str, folders: Sequence[Path]) -> Path:
    """A checked copy from one of the folders, or else a download into the first.

    The checksum is that of the unpacked content, so a copy may be gzipped or not.
    """
    name = address.rpartition("/")[2]
    plain = name.removesuffix(".gz")
    copies = [f / own for f in folders for own in (plain, f"{plain}.gz") if (f / own).is_file()]
    for copy in copies:
        if _matches(copy, sha256):
            return copy
    if damaged := [copy for copy in copies if copy.parent == folders[0]]:
        raise InputError(f"{damaged[0]} has the wrong checksum. Delete it, to download it again.")
    target = folders[0] / name
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Several workers may download at once; each renames a whole file into place.
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            _download(address, partial := Path(scratch) / name)
            if not _matches(partial, sha256):
                raise OSError("it came with the wrong checksum")
            partial.replace(target)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {address}: {error}. Fetch it another way, and save it as {target}."
        ) from None
    return target


def _matches(path: Path, sha256: str) -> bool:
    try:
        return hashlib.sha256(read_bytes(path, MAX_BYTES)).hexdigest() == sha256
    except InputError:
        return False


def _download(address: str, target: Path) -> None:
    from pooch import HTTPDownloader
    from tqdm import tqdm

    class LimitedProgress(tqdm):
        def update(self, size: int) -> None:
            if target.stat().st_size > MAX_BYTES:
                raise OSError(f"it is larger than {MAX_BYTES >> 20} MiB")
            super().update(size)

    # The system's certificates, which a company's mirror or proxy may need.
    trusted = ssl.get_default_verify_paths().cafile or True
    with LimitedProgress(desc=target.name, total=1, unit="B", unit_scale=True) as progress:
        HTTPDownloader(progress, 1 << 16, timeout=30, verify=trusted)(address, target, None)
