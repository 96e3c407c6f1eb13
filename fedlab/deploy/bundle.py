"""The code that travels to the sites, and the hash by which a site pins it."""

import hashlib
import io
import json
import tomllib
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

import tomli_w

MAX_BYTES = 64 << 20
_OUTER_PACKAGES = ("clients", "experiments", "server", "strategies")
_NOT_CODE = (".toml", ".md")
_APPS = {"serverapp": "fedlab.apps:server", "clientapp": "fedlab.apps:client"}

Files = Mapping[str, bytes]


def own_files() -> dict[str, bytes]:
    """This fedlab, laid out as a checkout is, so that `flwr run .` gives the same hash."""
    project = {"name": "fedlab-flower", "version": version("fedlab-flower")}
    config = {"experiment": "", "set": "", "out": "", "resume": False, "sites": ""}
    app = {"publisher": "fedlab", "components": _APPS, "config": config}
    pyproject = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    files = {"pyproject.toml": pyproject.encode()}
    for package in ("fedlab", *_OUTER_PACKAGES):
        spec = find_spec(package if package == "fedlab" else f"fedlab.{package}")
        assert spec is not None and spec.origin is not None
        folder = Path(spec.origin).parent
        for path in (*folder.rglob("*.py"), *folder.rglob("*.toml")):
            inside = path.relative_to(folder)
            if package != "fedlab" or inside.parts[0] not in _OUTER_PACKAGES:
                files[f"{package}/{inside.as_posix()}"] = path.read_bytes()
    return files


def unpack(bundle: bytes) -> dict[str, bytes]:
    """Raises ValueError for a bundle that is too large, or has a path that leads out of it."""
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            if sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise ValueError("the bundle is too large")
            files = {entry.filename: archive.read(entry) for entry in entries}
    except zipfile.BadZipFile as error:
        raise ValueError("the bundle is damaged") from error
    if any(name.startswith("/") or ".." in name.split("/") for name in files):
        raise ValueError("the bundle has a path that leads out of it")
    files.pop(".info/CONTENT", None)  # Flower's own list of the files
    return files


def client_reference(files: Files) -> str:
    app = tomllib.loads(files["pyproject.toml"].decode())["tool"]["flwr"]["app"]
    return app["components"]["clientapp"]


def is_code(name: str) -> bool:
    return PurePosixPath(name).suffix not in _NOT_CODE and name != "LICENSE"


def is_older_fedlab(files: Files) -> bool:
    """Whether it is a fedlab that knows only the rules that release 1 had for a site."""
    return "fedlab/apps.py" in files and "clients/site/ledger.py" not in files


def code_hash(files: Files) -> str:
    """Over the entry point and every file but text and settings, which may change run by run."""
    code = {
        name: hashlib.sha256(content).hexdigest()
        for name, content in sorted(files.items())
        if is_code(name)
    }
    return hashlib.sha256(json.dumps([client_reference(files), code]).encode()).hexdigest()
