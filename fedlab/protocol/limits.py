"""The limits that hold for the settings of every workload."""

import re
from collections.abc import Mapping
from typing import Any

from fedlab.base.errors import InputError

MAX_NESTING = 32
MAX_TEXT = 65_536
MAX_INTEGER = 2**63 - 1
MAX_ROUNDS = 1_000_000_000

_DEEP_KEY = re.compile(rf"""(?m)^[ \t\[]*+(?:[\w"' \t-]++\.){{{MAX_NESTING}}}""")


def too_deep(what: object) -> InputError:
    return InputError(f"{what} nests its values too deeply: the limit is {MAX_NESTING} levels.")


def check_dotted_keys(toml: str, what: object) -> None:
    """Before parsing, which takes time that grows with the square of a key's depth."""
    if _DEEP_KEY.search(toml):
        raise too_deep(what)


def check_values(value: Any, key: str = "", depth: int = 0) -> None:
    """Refuse settings that are too deep or too long to handle, or that TOML cannot hold."""
    if depth > MAX_NESTING:
        raise too_deep(key.partition(".")[0][:100] or "a setting")
    if isinstance(value, Mapping):
        for name, item in value.items():
            check_values(name, f"a key in {key or 'the settings'}")
            levels = 1 + (name.count(".") if isinstance(name, str) else 0)
            check_values(item, f"{key}.{name}" if key else str(name), depth + levels)
    elif isinstance(value, list | tuple):
        for item in value:
            check_values(item, key, depth + 1)
    elif isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise InputError(f"{key} is too large: a whole number must be below 2⁶³.")
    elif isinstance(value, str) and len(value) > MAX_TEXT:
        raise InputError(f"{key} has {len(value):,} characters, and the limit is {MAX_TEXT:,}.")
    elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{key} is not UTF-8 text: {value!a}. Rename what it names.")
