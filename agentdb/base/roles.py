"""Say what each stored field holds, so that no code has to guess that from the field's name.

A field declares its role in its type, as in `task: Text`. Redaction, erasure, sharing and
merging all go by those roles, through `changed` and `values_in`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import msgspec

T = TypeVar("T")


class Role(StrEnum):
    OURS = "an id, a digest, a time or a word of agentdb's own"
    NAME = "the name of a provider or a model"
    TEXT = "users' text"
    KEY = "users' text by which the entry is looked up"
    QUOTED = "agentdb's wording, around text that other entries of the run hold"
    DATA = "users' JSON, whose keys and numbers are theirs too"
    PROTOCOL = "a vendor's JSON, in which users' text stands among the protocol's own words"
    FRAMEWORK = "the names and counters by which a framework finds its state"
    SCHEMA = "a JSON Schema, in which only the descriptions and values are users' text"
    SIGNED = "a vendor's signed blocks, which it takes back only unchanged"
    REFERENCE = "the number of an earlier entry"
    NEEDED = "the number of an earlier entry, whose text a replay reads"


Ours = Annotated[str, Role.OURS]
Name = Annotated[str, Role.NAME]
Text = Annotated[str, Role.TEXT]
Key = Annotated[str, Role.KEY]
Quoted = Annotated[str, Role.QUOTED]
Data = Annotated[Any, Role.DATA]
DataObject = Annotated[dict[str, Any], Role.DATA]
Reference = Annotated[int, Role.REFERENCE]
Needed = Annotated[int, Role.NEEDED]

# Other roles apply to each item of a list.
TAKEN_WHOLE = {Role.DATA, Role.PROTOCOL, Role.FRAMEWORK, Role.SCHEMA, Role.SIGNED}

_CONTAINERS = (msgspec.Struct, list, tuple, dict)

Changes = Mapping[Role, Callable[[Any], Any]]


def unless(*defaults: str) -> re.Pattern[str]:
    """For a field's type, beside its role: patterns of the values that agentdb itself gives it."""
    return re.compile("|".join(defaults))


def changed(value: T, changes: Changes, role: Role | None = None) -> T:
    """A copy of a struct in which each value of these roles has been changed.

    An item that is changed to None leaves its list.
    """
    result: Any = value
    if value is None:
        return value
    if not isinstance(value, _CONTAINERS) or role in TAKEN_WHOLE:
        result = changes[role](value) if role and role in changes else value
    elif isinstance(value, msgspec.Struct):
        fields = {}
        for name, own, ours in roles_of(type(value)):
            field = getattr(value, name)
            if field is None or (type(field) is tuple and not field):
                continue
            if type(field) is str:  # most are, so they are dealt with here
                is_ours = own not in changes or (ours and ours.fullmatch(field))
                new = field if is_ours else changes[own](field)  # type: ignore[index]
            elif own is None or own is Role.TEXT or own in changes:  # a text's union has structs
                new = changed(field, changes, own)
            else:
                continue
            if new is not field:
                fields[name] = new
        result = msgspec.structs.replace(value, **fields) if fields else value
    elif isinstance(value, dict):
        result = {key: changed(item, changes, role) for key, item in value.items()}
    else:
        items = [(item, changed(item, changes, role)) for item in value]
        result = type(value)([new for old, new in items if new is not None or old is None])
    return result  # type: ignore[no-any-return]


def values_in(value: Any, role: Role | None = None) -> Iterator[tuple[Role, Any]]:
    """Each value in a struct that has a role, with that role."""
    if value is None:
        return
    if not isinstance(value, _CONTAINERS) or role in TAKEN_WHOLE:
        yield from [(role, value)] if role else []
    elif isinstance(value, msgspec.Struct):
        for name, own, _ in roles_of(type(value)):
            yield from values_in(getattr(value, name), own)
    else:
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item, role)


@cache
def roles_of(
    struct: type[msgspec.Struct],
) -> tuple[tuple[str, Role | None, re.Pattern[str] | None], ...]:
    """The fields that have a role, or hold structs whose fields may, each with its `unless`."""
    hints = get_type_hints(struct, include_extras=True)
    fields = []
    for name in struct.__struct_fields__:
        parts = list(parts_of_type(hints[name]))
        role = next((part for part in parts if isinstance(part, Role)), None)
        if role or any(isinstance(p, type) and issubclass(p, msgspec.Struct) for p in parts):
            fields.append((name, role, next((p for p in parts if isinstance(p, re.Pattern)), None)))
    return tuple(fields)


def parts_of_type(hint: Any) -> Iterator[Any]:
    """A type, and everything between its brackets."""
    yield hint
    for argument in get_args(hint):
        yield from parts_of_type(argument)
