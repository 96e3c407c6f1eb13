"""Keeps an experiment that came in a message from naming a site's own code and files."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from fedlab.core import Experiment, InputError, Settings, SiteRule
from fedlab.plugins import registry, user_code
from fedlab.plugins.compatibility import check_compatible
from fedlab.plugins.settings import absolute

_FEDLABS_OWN = ("fedlab", "clients", "server", "strategies")

S = TypeVar("S", bound=Settings)


@contextmanager
def only_allowed_code(own: Mapping[str, Any]) -> Iterator[None]:
    """`modules` is "*" at a site that pins no code, and else the installed ones that it allows."""
    modules = str(own.get("modules", "")).split()

    def admit(reference: str) -> str:
        home, _, name = reference.rpartition(":")
        if is_file := home.endswith(".py"):
            reference = f"{_bundled(PurePosixPath(home))}:{name}"
        if "*" in modules:
            return reference
        may_import = is_file or _within(home, ["fedlab", *modules])
        if may_import and "." not in name and _is_agreed(registry.load(reference), modules):
            return reference
        raise SiteRule(f"it pins its code, and its site.toml does not allow '{home}:{name}'.")

    before, registry.admit = registry.admit, admit
    try:
        with only_allowed_bases(own):
            yield
    finally:
        registry.admit = before


@contextmanager
def only_allowed_bases(own: Mapping[str, Any]) -> Iterator[None]:
    """`models` maps each pretrained model that a site allows to its folder, or to its own name."""
    allowed = json.loads(own.get("models", "{}"))

    def admit(wanted: str) -> str:
        # A folder on the server's machine goes by its last part.
        name = PurePosixPath(wanted).name if wanted.startswith("/") else wanted
        if name not in allowed:
            raise SiteRule(f"its site.toml lists '{name}' neither in models nor in model_folders.")
        return str(allowed[name])

    before, registry.admit_base = registry.admit_base, admit
    try:
        yield
    finally:
        registry.admit_base = before


def _is_agreed(found: Any, modules: list[str]) -> bool:
    """An experiment calls it with arguments of its choice, so not just any function will do."""
    home = str(getattr(found, "__module__", ""))
    if isinstance(found, type) and issubclass(found, Settings):
        return True
    if _within(home, ["fedlab.experiments", *modules]):
        return True
    file, bundle = getattr(sys.modules.get(home), "__file__", None), user_code.app_folder()
    if not (file and bundle and Path(file).is_relative_to(bundle)):
        return False
    return Path(file).relative_to(bundle).parts[0] not in _FEDLABS_OWN


def _within(module: str, packages: list[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _bundled(path: PurePosixPath) -> Path:
    """The copy of a plug-in file that came with the bundle, and so is under the bundle's hash."""
    parts = path.parts[1:] if path.is_absolute() else path.parts
    if (bundle := user_code.app_folder()) and ".." not in parts:
        for start in range(len(parts)):
            for root in (bundle / "plugins", bundle):
                if (copy := root.joinpath(*parts[start:])).is_file():
                    return copy
    raise SiteRule(
        f"{path.name} did not come with the run's code. Start it with `fedlab deploy submit`."
    )


def confined_experiment(raw: Mapping[str, Any], folder: Path) -> Experiment:
    """Without the defaults: the server has applied them, and some would look into named files."""
    if _has_a_driver(raw):  # before validation, which reads a folder that the message names
        raise SiteRule("this workload runs only in a simulation.")
    try:
        experiment = Experiment.model_validate(raw)
    except ValidationError as error:
        problem = error.errors()[0]
        key, text = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        raise SiteRule(f"{key}: {text}" if key else text) from None
    try:
        check_compatible(experiment.part_traits())
    except InputError as error:
        raise SiteRule(str(error)) from None
    return _without_files(experiment, folder)


def _has_a_driver(raw: Mapping[str, Any]) -> bool:
    try:
        return bool(Experiment.chosen_by(raw)[1].driver)
    except InputError:  # validation reports it
        return False


def _without_files(settings: S, folder: Path) -> S:
    """Every path setting points at nothing. The file's name stays, as it may tell a format."""

    def cleaned(value: Any, is_path: bool) -> Any:
        if isinstance(value, Settings):
            return _without_files(value, folder)
        if isinstance(value, list | tuple):
            return type(value)(cleaned(item, is_path) for item in value)
        if isinstance(value, dict):
            return {key: cleaned(item, is_path) for key, item in value.items()}
        if is_path and isinstance(value, str):
            return str(folder / "not-shared" / Path(value).name)
        return value

    changes = {
        key: cleaned(getattr(settings, key), _holds_path([field.annotation, *field.metadata]))
        for key, field in type(settings).model_fields.items()
    }
    return settings.model_copy(update=changes)


def _holds_path(annotations: Any) -> bool:
    return any(
        getattr(one, "func", None) is absolute or _holds_path(get_args(one)) for one in annotations
    )
