"""Python files that are not installed: running them, and taking them to another process."""

import atexit
import importlib
import importlib.util
import re
import shutil
import site
import sys
import sysconfig
import tempfile
import traceback
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType

from fedlab.base.errors import InputError

# The content is part of the key, so a file that was edited between two runs is read again.
_modules: dict[tuple[Path, bytes], ModuleType] = {}
_copies: dict[Path, Path] = {}


def file_of(module: ModuleType | None) -> Path | None:
    """The source of a module that is the user's own, and neither installed nor fedlab's."""
    about = getattr(module, "__dict__", {})  # not getattr: a lazy module would start to import
    file, name = about.get("__file__"), str(about.get("__name__"))
    if not isinstance(file, str) or not file.endswith(".py") or file.startswith(_libraries()):
        return None
    if name.partition(".")[0] in ("fedlab", "__main__", "__mp_main__") or not Path(file).is_file():
        return None
    return Path(file).resolve()


def place_of(error: BaseException) -> str:
    """The innermost line of a user's own file in a traceback, as " (FILE, line N)", if any."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if not (
            file.startswith((*_libraries(), "<frozen")) or module.partition(".")[0] == "fedlab"
        ):
            return f" ({Path(file).name}, line {line})"
    return ""


def pin(path: Path, module: ModuleType) -> None:
    """Use a module that is already imported, until its file changes."""
    _modules[path, path.read_bytes()] = module


def run_file(named: Path) -> ModuleType:
    path = _located(named.resolve())
    key = path, path.read_bytes()
    if key not in _modules:
        root = _import_from(path)
        _modules[key] = _run_alone(*key) if root == path.parent else _import_member(path, root)
    return _modules[key]


def with_companions(path: Path) -> dict[str, str]:
    """The text of a file, of its package, and of the modules imported from beside it."""
    root, files = _root(path), {path}
    if root != path.parent:
        files |= {*(root / path.relative_to(root).parts[0]).rglob("*.py")}
    for name, module in list(sys.modules.items()):
        if (file := file_of(module)) and file.is_relative_to(root) and _dotted(file, root) == name:
            files.add(file)
    return {str(file): file.read_bytes().decode(errors="surrogateescape") for file in sorted(files)}


def adopt(sources: Mapping[str, str]) -> None:
    """Make another process's `registry.sources` load here, under the names that they had there."""
    files = {Path(path): text.encode(errors="surrogateescape") for path, text in sources.items()}
    for path in files:
        _copies.pop(path, None)
    if not all(path.is_file() and path.read_bytes() == text for path, text in files.items()):
        mirror = Path(tempfile.mkdtemp(prefix="fedlab-plugins-"))
        atexit.register(shutil.rmtree, mirror, ignore_errors=True)
        for path, text in files.items():
            copy = _copies[path] = mirror.joinpath(*path.resolve().parts[1:])
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)
    for path in files:
        _import_from(_copies.get(path, path))


def app_folder() -> Path | None:
    """Under `flwr run`, the unpacked bundle, which Flower puts ahead on the import path."""
    folders = [Path(entry) for entry in sys.path if entry]
    projects = [folder for folder in folders if (folder / "pyproject.toml").is_file()]
    return next(filter(_is_bundle, projects), next(iter(projects), None))


def _is_bundle(folder: Path) -> bool:
    """Flower unpacks it as apps/PUBLISHER.NAME.VERSION.HASH."""
    return folder.parent.name == "apps" and bool(re.fullmatch(r".+\.[0-9a-f]{8}", folder.name))


def _located(path: Path) -> Path:
    if path in _copies or path.is_file():
        return _copies.get(path, path)
    # Every machine unpacks a Flower bundle under the same name, but in a place of its own.
    if (app := app_folder()) and app.name in path.parts:
        here = app.joinpath(*path.parts[path.parts.index(app.name) + 1 :])
        if here.is_file():
            return here
    raise InputError(f"{path} does not exist. Name a plug-in as file.py:Object.")


def _import_from(path: Path) -> Path:
    """Let a file import its neighbours. They come last, so that they hide no library."""
    root = _root(path)
    # In Flower's workers the SuperLink's current folder comes before the bundle. It may hold
    # the same names: it is the project's own folder, or that of an earlier project.
    bundle = next(filter(_is_bundle, path.parents), None)
    if bundle and sys.path[:1] != [str(bundle)]:
        sys.path[:] = [str(bundle), *(entry for entry in sys.path if entry != str(bundle))]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    return root


def _run_alone(path: Path, text: bytes) -> ModuleType:
    module = ModuleType(f"fedlab_plugin_{path.stem}_{zlib.crc32(bytes(path) + text):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        # Compiled afresh: cached bytecode misses an edit that keeps the size and the second.
        exec(compile(text, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    return module


def _import_member(path: Path, root: Path) -> ModuleType:
    package = path.relative_to(root).parts[0]
    spec = importlib.util.find_spec(package)
    if spec and Path(spec.origin or "").resolve() != (root / package / "__init__.py").resolve():
        raise InputError(f"{path} is in the package '{package}', a name that is taken. Rename it.")
    return importlib.import_module(_dotted(path, root))


def _root(path: Path) -> Path:
    """The folder that holds a file, or its outermost package."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def _dotted(path: Path, root: Path) -> str:
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


@cache
def _libraries() -> tuple[str, ...]:
    installed = (entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
    return (sysconfig.get_path("stdlib"), site.getusersitepackages(), *installed)
