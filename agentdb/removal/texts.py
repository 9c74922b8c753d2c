"""The users' text in a payload, by the roles that its fields declare."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from agentdb.base.records import each_description
from agentdb.base.roles import Role, changed, values_in

T = TypeVar("T")

_BLOB = re.compile(r"[\w+/=-]{64,}")  # a signature, or encrypted reasoning


def texts_in(payload: Any) -> Iterator[str]:
    """Of users' data, that includes keys and numbers."""
    for role, value in values_in(
        payload, None if isinstance(payload, msgspec.Struct) else Role.DATA
    ):
        if role is Role.TEXT:
            yield value
        elif role is Role.DATA:
            yield from _leaves(value)
        elif role is Role.SEALED:
            yield from (text for text in _leaves(value.blocks) if not _BLOB.fullmatch(text))
        elif role is Role.SCHEMA:
            found: list[str] = []
            each_description(value, found.append)
            yield from found


def with_texts_changed(payload: T, change: Callable[[str], str]) -> T:
    def in_data(value: Any) -> Any:
        if isinstance(value, dict):
            return {change(key): in_data(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(in_data, value))
        text = _as_text(value)
        return value if (new := change(text)) == text else new

    return changed(payload, {Role.TEXT: change, Role.DATA: in_data})


def _leaves(data: Any) -> Iterator[str]:
    pending = [data]
    for value in pending:
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list):
            pending += value
        else:
            yield _as_text(value)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
