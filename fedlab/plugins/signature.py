"""The arguments of a class or function that knows nothing of fedlab, as validated settings."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, create_model

from fedlab.base.errors import InputError

from . import registry
from .settings import PluginName, Settings
from .user_code import place_of

_SCALARS = (bool, int, float, str)
_CONTAINERS = (list, tuple, dict, Sequence, Mapping)


class Wrapper(Settings):
    """Settings that stand for a foreign class, function or instance."""

    target: ClassVar[Any]
    parameters: ClassVar[dict[str, Parameter]]
    """The target's arguments, by the name of their setting."""
    objects: ClassVar[set[str]]
    """The settings that name an object, such as an activation."""

    @classmethod
    def around(
        cls, target: Any, special: Callable[[Parameter], Any], is_instance: bool
    ) -> type["Wrapper"]:
        """A subclass with a setting for each argument. `special` may give one its own field."""
        found = [] if is_instance else list(_parameters(target))
        parameters, objects = {}, set()
        fields: dict[str, Any] = {}
        for parameter in found:
            if parameter.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
                continue
            key = parameter.name.lstrip("_")
            key += "_" * (hasattr(cls, key) or key in {*cls.model_fields, *cls.__class_vars__})
            parameters[key] = parameter
            fields[key] = special(parameter) or _plain_field(parameter)
            if fields[key] is None:
                objects.add(key)
                default = ... if parameter.default is Parameter.empty else None
                fields[key] = PluginName | None, Field(default, description="A module:Object.")
        open_ended = inspect.isfunction(target) and any(p.kind is p.VAR_KEYWORD for p in found)
        made: Any = create_model(
            getattr(target, "__name__", type(target).__name__),
            __base__=cls,
            __doc__=inspect.getdoc(target) if target.__doc__ else cls.__doc__,
            __cls_kwargs__={"extra": "allow" if open_ended else "forbid"},
            **fields,
        )
        made.target, made.parameters, made.objects = staticmethod(target), parameters, objects
        return made

    def arguments(self) -> dict[str, Any]:
        """What to call the target with. It fills in its own defaults."""
        given = dict(self.model_extra or {})
        for key, parameter in self.parameters.items():
            value = getattr(self, key)
            if value is not None and key in self.objects:
                given[parameter.name] = registry.find_object(value)
            elif value is not None and value != parameter.default:
                given[parameter.name] = value
        return given

    def construct_target(self, key: str, arguments: Mapping[str, Any]) -> Any:
        try:
            return self.target(**arguments)
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"{key}: cannot build {type(self).__name__} from these settings: "
                f"{type(error).__name__}: {error}{place_of(error)}"
            ) from error


def _parameters(target: Any) -> Iterator[Parameter]:
    """With those of the base classes that a constructor hands its **kwargs to."""
    functions = [target]
    if isinstance(target, type):
        functions = [vars(c)["__init__"] for c in target.__mro__[:-1] if "__init__" in vars(c)]
    seen: set[str] = set()
    for depth, function in enumerate(functions):
        try:
            own = list(inspect.signature(function).parameters.values())[function is not target :]
        except ValueError:  # written in C
            return
        for parameter in own:
            # The subclass may supply what its base requires.
            if parameter.name not in seen and not (depth and parameter.default is Parameter.empty):
                seen.add(parameter.name)
                yield _evaluated(parameter, function)
        if all(parameter.kind is not Parameter.VAR_KEYWORD for parameter in own):
            return


def _evaluated(parameter: Parameter, function: Any) -> Parameter:
    """One by one, since a postponed annotation may name what only a type checker imports."""
    if not isinstance(parameter.annotation, str):
        return parameter
    annotation = Parameter.empty
    with suppress(Exception):
        annotation = eval(parameter.annotation, inspect.unwrap(function).__globals__)
    return parameter.replace(annotation=annotation)


def _plain_field(parameter: Parameter) -> tuple[Any, Any] | None:
    """The type and default of an argument that TOML can hold."""
    default = ... if parameter.default is Parameter.empty else parameter.default
    kind = parameter.annotation
    if kind in (Parameter.empty, Any):
        kind = _guessed(default)
    elif get_origin(kind) in (Union, UnionType):
        plain = tuple(option for option in get_args(kind) if _is_plain(option))
        kind = Union[plain] if {*plain} - {NoneType} else object  # noqa: UP007
    if not _is_plain(kind) or (callable(default) and kind is Any):
        return None
    default = default if _is_stored(default) else None
    if _wants_tuple(kind) or (kind is Any and isinstance(default, tuple)):
        kind, default = Annotated[kind, BeforeValidator(_as_tuple)], _as_tuple(default)
    elif isinstance(default, tuple):
        default = list(default)
    try:
        if default not in (None, ...):
            default = TypeAdapter(kind).validate_python(default, strict=True)
    except ValidationError:  # as in `flag: bool = 0`; config.toml must still read it back
        kind = Any
    return kind, default


def _guessed(default: Any) -> Any:
    # `dropout=0` takes 0.5 too.
    guesses = {bool: bool, int: int | float, float: float, str: str}
    return guesses.get(type(default), Any)


def _is_plain(kind: Any) -> bool:
    origin = get_origin(kind) or kind
    if origin is Literal or kind in (*_SCALARS, NoneType, Any, ...):
        return True
    return origin in (*_CONTAINERS, Union, UnionType) and all(map(_is_plain, get_args(kind)))


def _is_stored(default: Any) -> bool:
    """Whether config.toml can hold a default, and read it back."""
    if isinstance(default, list | tuple):
        return all(type(item) in _SCALARS and _is_stored(item) for item in default)
    if isinstance(default, float):
        return math.isfinite(default)
    return default is ... or type(default) in _SCALARS


def _wants_tuple(kind: Any) -> bool:
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return any((get_origin(option) or option) is tuple for option in options)


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
