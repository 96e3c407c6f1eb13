"""All that a program may rely on, as plain data that a later release is held against."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel

import fedlab
from fedlab.cli import app
from fedlab.core import Plugin, Settings
from fedlab.deploy.kits import ServerSettings, SiteSettings
from fedlab.plugins import registry

ROOT = Path(fedlab.__file__).parents[1]
NAMED_IN_THE_MANUAL = ["fedlab.core.matching.trust_region:TrustRegion"]


def public_interface():
    return {
        "names": {name: described(resolved(name)) for name in public_names()},
        "commands": dict(commands(typer.main.get_command(app), "fedlab")),
        "plugins": {
            f"{kind} {name}": keys(registry.find(kind, name))
            for kind in registry.kinds()
            for name in registry.names(kind)
        },
        "references": {name: keys(resolved(name)) for name in references()},
        "kits": {"server.toml": keys(ServerSettings), "site.toml": keys(SiteSettings)},
        "experiments": sorted(path.stem for path in (ROOT / "experiments").glob("*.toml")),
    }


def public_names():
    for section in (ROOT / "docs/api.md").read_text("utf-8").split("\n## ")[1:]:
        package = section.partition("\n")[0].strip("`")
        yield from (f"{package}:{name}" for name in importlib.import_module(package).__all__)
    yield from NAMED_IN_THE_MANUAL


def references():
    """The parts that the manual and the built-in experiments name as module:Object."""
    pages = [*(ROOT / "docs").rglob("*.md"), *(ROOT / "experiments").glob("*.toml")]
    text = "".join(page.read_text("utf-8") for page in pages)
    return sorted({*re.findall(r"fedlab\.experiments[\w.]*:\w+", text)})


def resolved(reference):
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(module), name)


def described(thing):
    """The arguments of a function, or those of each public member of a class."""
    if not inspect.isclass(thing) or not thing.__module__.startswith("fedlab"):
        return {"()": arguments(thing)} if inspect.isfunction(thing) else {}
    members = {}
    for owner in reversed([base for base in thing.__mro__ if base.__module__.startswith("fedlab")]):
        for name in (*vars(owner), *vars(owner).get("__annotations__", ())):
            if not name.startswith(("_", "model_")):
                member = getattr(thing, name, None)
                members[name] = arguments(member) if inspect.isroutine(member) else ""
    if dataclasses.is_dataclass(thing) or not issubclass(thing, BaseModel | dict | Exception):
        members["()"] = arguments(thing)
    return members


def arguments(function):
    """As in a signature, without annotations: "a, b=1, *c"."""
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    words = []
    for one in inspect.signature(function).parameters.values():
        plain = isinstance(one.default, str | int | float | None)
        default = "" if one.default is one.empty else f"={one.default!r}" if plain else "=..."
        if not one.name.startswith("_"):
            words.append(marks.get(one.kind, "") + one.name + default)
    return ", ".join(words)


def commands(command, path):
    yield path, [word for parameter in command.params for word in flags(parameter)]
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def flags(parameter):
    return [*parameter.opts, *parameter.secondary_opts]


def keys(settings, prefix=""):
    """Each dotted key of a table, with its default if that is a plain value."""
    if not (inspect.isclass(settings) and issubclass(settings, BaseModel)):
        return {}
    found = {}
    for key, field in settings.model_fields.items():
        plain = isinstance(field.default, str | int | float)
        found[prefix + key] = field.default if plain else None
        for inner in (field.annotation, *get_args(field.annotation)):
            is_table = inspect.isclass(inner) and issubclass(inner, Settings)
            if is_table and not issubclass(inner, Plugin):
                found |= keys(inner, f"{prefix}{key}.")
    return found
