"""The users' text in an entry, by the roles that its fields declare."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.base.records import each_description
from agentdb.base.roles import Role, changed
from agentdb.journal import Entry
from agentdb.journal.kinds.knowledge import Remembered, is_from_a_file
from agentdb.journal.kinds.threads import Checkpoint
from agentdb.memory.tiers import STORE

T = TypeVar("T")
Change = Callable[[str], str]

_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")  # bytes that hold one are no text
_OF_THE_CLASS = ("$type", "$unset")
# In a vendor's or LangChain's messages: the fields that hold users' JSON, and the protocol's words.
_USERS_JSON = ("input", "arguments", "args", "metadata", "additional_kwargs", "artifact", "$extra")
_PROTOCOLS = re.compile(r"type|role|object|status|model|format|(\w+_reason)")
_LANGGRAPHS = re.compile(r"source|step|parents|(langgraph|checkpoint|counters|ls|lc)_\w+")


def texts_of(entry: Entry, *, quoted: bool = True) -> list[str]:
    found: list[str] = []
    with_texts_changed(entry, partial(_note, found), quoted=quoted)
    return found


def texts_in(value: Any, *, quoted: bool = True) -> list[str]:
    """Of a struct, or of users' data, whose keys and numbers count too."""
    found: list[str] = []
    _changed(value, partial(_note, found), quoted)
    return found


def with_texts_changed(entry: Entry, change: Change, *, quoted: bool = True) -> Any:
    """Its payload. The metadata that agentdb or LangGraph gave it is left as it is."""
    body, data = entry.body, partial(_data, change=change)
    if isinstance(body, Checkpoint) and isinstance(body.metadata, dict):
        ours = {key: value for key, value in body.metadata.items() if _LANGGRAPHS.fullmatch(key)}
        metadata = ours | data({k: v for k, v in body.metadata.items() if k not in ours})
    elif isinstance(body, Remembered) and entry.name == STORE:
        metadata = body.metadata | {"value": data(body.metadata.get("value"))}
    elif isinstance(body, Remembered) and (is_from_a_file(body) or _is_derived(entry)):
        metadata = body.metadata
    else:
        return _changed(body, change, quoted)
    return replace(_changed(replace(body, metadata={}), change, True), metadata=metadata)


def _is_derived(memory: Entry) -> bool:
    """A distilled fact, or a run that was judged."""
    return bool(memory.reads) or (memory.name == "pattern" and memory.run_id is not None)


def _note(found: list[str], text: str) -> str:
    found.append(text)
    return text


def _changed(value: T, change: Change, quoted: bool) -> T:
    changes: dict[Role, Callable[[Any], Any]] = {
        Role.TEXT: change,
        Role.KEY: change,
        Role.DATA: partial(_data, change=change),
        Role.PROTOCOL: partial(_protocol, change=change),
        Role.SCHEMA: partial(each_description, change=change),
        Role.SIGNED: lambda sealed: replace(sealed, blocks=_protocol(sealed.blocks, change)),
    }
    if quoted:
        changes[Role.QUOTED] = change
    return changed(value, changes, None if isinstance(value, msgspec.Struct) else Role.DATA)


def _data(value: Any, change: Change) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_data(item, change) for item in value]
    if isinstance(value, dict):
        if isinstance(value.get("$type"), str):
            return _python_value(value, change)
        return {change(key): _data(item, change) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        return _changed(value, change, True)
    if value is None or isinstance(value, bool):
        return value
    return value if (new := change(str(value))) == str(value) else new


def _python_value(value: dict[str, Any], change: Change) -> Any:
    """As `base/portable.py` writes it. The names of its class and its fields are the program's."""
    kind, content = value["$type"], value.get("value")
    if kind.startswith("langchain_core.messages"):
        return _protocol(value, change)
    if kind in ("bytes", "bytearray") and _CONTROL.search(str(content)):
        return value
    if kind == "int" and re.fullmatch("-?0x[0-9a-f]{1,99}", str(content)):
        digits = str(int(str(content), 16))
        return value if (new := change(digits)) == digits else new
    return {
        key: item if key in _OF_THE_CLASS else _data(item, change) for key, item in value.items()
    }


def _protocol(value: Any, change: Change) -> Any:
    """Its keys and numbers are the protocol's."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_protocol(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item
        if key in _OF_THE_CLASS or (_PROTOCOLS.fullmatch(key) and isinstance(item, str))
        else (_data if key in _USERS_JSON else _protocol)(item, change)
        for key, item in value.items()
    }
