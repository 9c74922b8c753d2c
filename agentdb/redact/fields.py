"""Find credentials in data by the name that stands beside them: a key, or a pair's first item."""

from collections.abc import Callable
from typing import Any

from agentdb.base.records import MAX_NESTING
from agentdb.errors import UsageError
from agentdb.redact.credentials import Found, find_credentials
from agentdb.redact.values import is_wording, kind_of_name

_HEADERS = ("authorization", "proxy-authorization", "cookie", "set-cookie")
_TYPE = "$type"  # base/portable.py writes bytes, tuples and sets as {"$type": ..., "value": ...}
_LONGEST_NAME = 100


def find_in_field(name: str, value: str) -> list[Found]:
    """What would be found in the value if the field were written as JSON text."""
    if not _is_a_credentials(name):
        return []
    opening = f'"{name}": "'
    found = find_credentials(f'{opening}{value}"')
    shift = len(opening)
    return [
        Found(label, start - shift, min(end - shift, len(value)))
        for label, start, end in found
        if start >= shift
    ]


def each_field(
    data: Any, change: Callable[[str], str], change_named: Callable[[str, str], str]
) -> Any:
    """A copy of JSON data with its strings changed. `change_named` gets those that have a name."""

    def walk(value: Any, name: str | None, is_listed: bool, depth: int) -> Any:
        if isinstance(value, str):
            # In a list it may as well be the next field's name, or a message about the field.
            is_plain = name is None or (is_listed and is_wording(value))
            return change(value) if is_plain else change_named(str(name), value)
        if depth == 0:
            raise UsageError("The data is nested too deeply to store.")
        if isinstance(value, dict):
            copy = {}
            for key, item in value.items():
                own, listed = str(key), False
                if key == "value" and (label := _name_in(value.get("name", value.get("key")))):
                    own, listed = label, True
                elif key == "value" and name and _TYPE in value:
                    own, listed = name, is_listed
                copy[change(str(key))] = walk(item, own, listed, depth - 1)
            return copy
        if not isinstance(value, list | tuple):
            return value
        names = [name] * len(value)
        if len(value) == 2 and (first := _name_in(value[0])) and _is_a_credentials(first):
            names = [None, first]
        return [walk(item, n, True, depth - 1) for item, n in zip(value, names, strict=True)]

    return walk(data, None, False, 2 * MAX_NESTING)


def _name_in(item: Any) -> str | None:
    text = item.get("value") if isinstance(item, dict) and _TYPE in item else item
    return text if isinstance(text, str) and len(text) <= _LONGEST_NAME else None


def _is_a_credentials(name: str) -> bool:
    return kind_of_name(name) in ("password", "key") or name.lower() in _HEADERS
