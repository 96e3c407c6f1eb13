"""The upper bounds of the built-in parts' whole numbers, from their JSON schemas."""

from collections import defaultdict

from pydantic import TypeAdapter

from fedlab.plugins import registry
from fedlab.plugins.settings import Plugin, Settings
from fedlab.protocol.config import table_class


def rows():
    """As docs/limits.md lists them."""
    found = defaultdict(list)
    for kind in registry.kinds():
        for name in registry.builtins(kind):
            part = registry.find(kind, name)
            if isinstance(part, type) and issubclass(part, Settings):
                prefix = {"workload": "", "partitioner": "clients."}.get(kind, f"{kind}.")
                for bound in _bounds(part, prefix):
                    found[bound].append(f"`{name}`")
    return [
        f"| `{key}` | {', '.join(names) if len(names) < 6 else 'All that have it'} | {most:,} |"
        for (key, most), names in sorted(found.items())
    ]


def _bounds(owner, prefix):
    for key, field in owner.model_fields.items():
        if inner := table_class(owner, key):
            if not issubclass(inner, Plugin):
                yield from _bounds(inner, f"{prefix}{key}.")
        elif "int" in str(field.annotation):
            yield from {
                (prefix + key, most)
                for most in _maxima(TypeAdapter(field.rebuild_annotation()).json_schema())
            }


def _maxima(schema):
    if schema.get("type") == "integer" and "maximum" in schema:
        yield schema["maximum"]
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _maxima(inner)
