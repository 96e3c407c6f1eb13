"""The wheels from which a machine without internet installs this very fedlab."""

import base64
import hashlib
import platform
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from fedlab.base.errors import InputError, RunError, suggest

from . import bundle

DISTRIBUTION = "fedlab-flower"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_WHEEL = "Wheel-Version: 1.0\nGenerator: fedlab\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_bundle(folder: Path, extras: Sequence[str], more: Sequence[str]) -> list[Path]:
    """folder/wheels, requirements.txt and install.sh. `more` are further requirements."""
    known = metadata.metadata(DISTRIBUTION).get_all("Provides-Extra") or []
    for extra in extras:
        if extra not in known:
            raise InputError(f"fedlab has no extra '{extra}'. {suggest(extra, known)}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}.") from None
    # A bundle that fails or is interrupted leaves nothing that could pass for a whole one.
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as name:
        scratch = Path(name)
        own = f"{own_wheel(scratch)}[{','.join(extras)}]" if extras else str(own_wheel(scratch))
        _fetch([own, *more], scratch)
        wheels = sorted((scratch / "wheels").rename(folder / "wheels").iterdir())
    (folder / "requirements.txt").write_text("".join(map(_pin, wheels)))
    (folder / "install.sh").write_text(_install_script())
    return wheels


def own_wheel(folder: Path) -> Path:
    """From the installed files, so that it needs no checkout and has this code's hash."""
    installed = metadata.distribution(DISTRIBUTION)
    stem = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    files = {
        name if name.startswith("fedlab/") else f"fedlab/{name}": content
        for name, content in bundle.own_files().items()
        if name != "pyproject.toml"
    }
    about = {"WHEEL": _WHEEL, "METADATA": _metadata(installed)}
    for name in ("entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            about[name] = text
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in about.items()}
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(own)},{len(own)}\n" for name, own in sorted(files.items())]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content, zipfile.ZIP_DEFLATED)
    return path


def _metadata(installed: metadata.Distribution) -> str:
    """Field by field, as a checkout's egg-info has no METADATA to copy."""
    keys = "Metadata-Version Name Version Summary License-Expression Requires-Python Provides-Extra"
    fields = {key: installed.metadata.get_all(key) for key in keys.split()}
    fields["Requires-Dist"] = installed.requires
    return "".join(f"{key}: {one}\n" for key, values in fields.items() for one in values or ())


def _fetch(requirements: list[str], scratch: Path) -> None:
    """In the versions that are installed here, down to the build of PyTorch."""
    versions = {own.name: metadata.version(own.name) for own in metadata.distributions()}
    constraints = scratch / "constraints.txt"
    constraints.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    options = "--quiet", "--wheel-dir", scratch / "wheels", "--constraint", constraints
    command = [sys.executable, "-m", "pip", "wheel", *options, "--", *requirements]
    if subprocess.run([*map(str, command)], check=False).returncode:
        raise RunError(
            "pip could not fetch the versions that are installed here, for the reason above. If "
            "one came from another index, as a CPU build of torch does, set PIP_EXTRA_INDEX_URL."
        )


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _pin(wheel: Path) -> str:
    name, version, *_ = wheel.name.split("-")
    with wheel.open("rb") as file:
        return (
            f"{name}=={version} --hash=sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}\n"
        )


def target() -> str:
    """The machines that the wheels fit."""
    return (
        f"Python {PYTHON} on Linux {platform.machine()}, {' '.join(platform.libc_ver())} or later"
    )


def _install_script() -> str:
    return f"""\
#!/bin/sh
# Installs fedlab into a new virtual environment, without a network: sh install.sh /opt/fedlab
# It is for {target()}. Set PYTHON to use another command than python{PYTHON}.
set -eu
environment=${{1:?Name a folder for the environment, such as /opt/fedlab}}
here=$(dirname "$0")
python=${{PYTHON:-python{PYTHON}}}
case $("$python" --version) in
    "Python {PYTHON}."*) ;;
    *) echo {shlex.quote(f"These wheels need {target()}.")} >&2; exit 2 ;;
esac
"$python" -m venv "$environment"
# No setting of this machine's pip may add a source.
export PIP_CONFIG_FILE=/dev/null
"$environment/bin/python" -I -m pip --isolated --disable-pip-version-check install --quiet \\
    --no-index --no-deps --find-links "$here/wheels" --require-hashes -r "$here/requirements.txt"
"$environment/bin/python" -I -m pip --isolated check
echo "Installed $environment/bin/fedlab"
"""
