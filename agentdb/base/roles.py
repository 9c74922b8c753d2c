"""Say what each stored field holds, so that no code has to guess that from the field's name.

A field declares its role in its type, as in `task: Text`. Redaction, erasure, snapshots and shards
all go by those roles, through `changed` and `values_in`.
"""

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
    DATA = "users' JSON, whose keys and numbers are theirs too"
    SCHEMA = "a JSON Schema, in which only the descriptions and values are users' text"
    SEALED = "a vendor's signed blocks, which are kept whole or not at all"
    REFERENCE = "the number of an earlier entry"
    NEEDED = "the number of an earlier entry, whose text a replay reads"


Ours = Annotated[str, Role.OURS]
Name = Annotated[str, Role.NAME]
Text = Annotated[str, Role.TEXT]
Data = Annotated[Any, Role.DATA]
DataObject = Annotated[dict[str, Any], Role.DATA]
Reference = Annotated[int, Role.REFERENCE]
Needed = Annotated[int, Role.NEEDED]

_TAKEN_WHOLE = (Role.DATA, Role.SCHEMA, Role.SEALED)  # others apply to each item of a list

_CONTAINERS = (msgspec.Struct, list, tuple, dict)

Changes = Mapping[Role, Callable[[Any], Any]]


def changed(value: T, changes: Changes, role: Role | None = None) -> T:
    """A copy of a struct in which each value of these roles has been changed.

    An item that is changed to None leaves its list.
    """
    result: Any = value
    if value is None:
        return value
    if not isinstance(value, _CONTAINERS) or role in _TAKEN_WHOLE:
        result = changes[role](value) if role and role in changes else value
    elif isinstance(value, msgspec.Struct):
        fields = {}
        for name, own in roles_of(type(value)):
            field = getattr(value, name)
            if field is not None and (own is None or own in changes):
                fields[name] = changed(field, changes, own)
        result = msgspec.structs.replace(value, **fields) if fields else value
    elif isinstance(value, dict):
        result = {key: changed(item, changes, role) for key, item in value.items()}
    else:
        items = ((item, changed(item, changes, role)) for item in value)
        result = type(value)(new for old, new in items if new is not None or old is None)
    return result  # type: ignore[no-any-return]


def values_in(value: Any, role: Role | None = None) -> Iterator[tuple[Role, Any]]:
    """Each value in a struct that has a role, with that role."""
    if value is None:
        return
    if not isinstance(value, _CONTAINERS) or role in _TAKEN_WHOLE:
        yield from [(role, value)] if role else []
    elif isinstance(value, msgspec.Struct):
        for name, own in roles_of(type(value)):
            yield from values_in(getattr(value, name), own)
    else:
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item, role)


@cache
def roles_of(struct: type[msgspec.Struct]) -> tuple[tuple[str, Role | None], ...]:
    """The fields that have a role, or that hold structs whose fields may have one."""
    hints = get_type_hints(struct, include_extras=True)
    fields = []
    for name in struct.__struct_fields__:
        parts = list(parts_of_type(hints[name]))
        role = next((part for part in parts if isinstance(part, Role)), None)
        if role or any(isinstance(p, type) and issubclass(p, msgspec.Struct) for p in parts):
            fields.append((name, role))
    return tuple(fields)


def parts_of_type(hint: Any) -> Iterator[Any]:
    """A type, and everything between its brackets."""
    yield hint
    for argument in get_args(hint):
        yield from parts_of_type(argument)
