"""A user's function of a model and a loader, which asks for more by the names of its arguments."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from fedlab.base.errors import InputError, suggest

from . import registry

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class UserFunction:
    """`offered` names what fedlab can fill in, and `arguments` holds the user's own settings."""

    def __init__(
        self, reference: str, offered: Collection[str], arguments: Mapping[str, Any] | None
    ) -> None:
        self._function, self._arguments = registry.find_object(reference), dict(arguments or {})
        self.name = reference.rpartition(":")[2]
        try:
            signature = inspect.signature(self._function)
            taken = signature.bind_partial("model", "loader").arguments
        except (TypeError, ValueError):
            raise InputError(f"{self.name} must be a function of (model, loader).") from None
        named = {n: p for n, p in signature.parameters.items() if p.kind in _NAMED}
        rest = {name: parameter for name, parameter in named.items() if name not in taken}
        self.asks = {*rest} & {*offered}
        for name in self._arguments:
            if name in self.asks:
                raise InputError(f"fedlab fills in '{name}', so remove it from `arguments`.")
            if name not in rest:
                raise InputError(f"{self.name} has no argument '{name}'. {suggest(name, rest)}")
        for name, parameter in rest.items():
            if parameter.default is parameter.empty and name not in {*self.asks, *self._arguments}:
                raise InputError(
                    f"{self.name} needs '{name}', but fedlab fills in only {', '.join(offered)}. "
                    f"Rename it, or set it as arguments.{name}."
                )

    def __call__(self, model: Any, loader: Any, values: Mapping[str, Any]) -> Any:
        asked = {name: values[name] for name in self.asks}
        return self._function(model, loader, **asked, **self._arguments)
