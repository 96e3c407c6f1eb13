"""An app's own modules. Its server and its nodes each get a set, as in two processes."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from fedlab.base.errors import InputError
from fedlab.plugins import user_code

T = TypeVar("T")


class AppModules:
    """They are in `sys.modules` only while active, so each run imports its app afresh."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()
        names = {entry.name.removesuffix(".py") for entry in Path(folder).iterdir()}
        self._names = {name for name in names if name.isidentifier() and self._is_own(name)}

    @contextmanager
    def active(self) -> Iterator[None]:
        others, writing = self._take_out(), sys.dont_write_bytecode
        sys.modules.update(self._modules)
        sys.path.insert(0, self._folder)
        sys.dont_write_bytecode = True  # it would miss an edit that keeps the size and the second
        try:
            yield
        finally:
            sys.dont_write_bytecode = writing
            if self._folder in sys.path:
                sys.path.remove(self._folder)
            self._modules = self._take_out()
            sys.modules.update(others)

    def load(self, reference: str, kind: type[T]) -> T:
        """While active: the object that pyproject.toml names as `module:attribute`."""
        module, _, attributes = reference.partition(":")
        try:
            found = reduce(getattr, attributes.split("."), importlib.import_module(module))
        except (Exception, SystemExit) as error:  # the user's module may raise anything
            advice = " Install the app's dependencies." * isinstance(error, ModuleNotFoundError)
            raise InputError(
                f"cannot load the {kind.__name__} '{reference}': {described(error)}.{advice}"
            ) from error
        if not isinstance(found, kind):
            raise InputError(f"'{reference}' is a {type(found).__name__}, not a {kind.__name__}.")
        return found

    def _take_out(self) -> dict[str, ModuleType]:
        own = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in own}

    def _is_own(self, name: str) -> bool:
        """A folder such as wandb/, which a library writes, must not pass for that library."""
        if name in sys.stdlib_module_names or name in ("fedlab", "__main__"):
            return False
        spec = PathFinder.find_spec(name, [self._folder, *sys.path])
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return any(place and Path(place).parent == Path(self._folder) for place in places)


def described(error: BaseException) -> str:
    """With the file and the line of the user's own code."""
    return f"{type(error).__name__}: {error}{user_code.place_of(error)}"
