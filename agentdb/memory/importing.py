"""Read chat histories from other tools' exports."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentdb.base.files import decode_text, read_text
from agentdb.base.parsing import read_lines
from agentdb.base.records import Json
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.memory.chat_exports import chatgpt_messages, claude_messages
from agentdb.memory.coding_sessions import claude_code_messages, codex_messages

_IN_AN_ARCHIVE = re.compile(r"(?:^|/)conversations(?:-\d+)?\.json$")


def read_history(path: Path, conversation: str, host: Host) -> dict[str, list[Json]]:
    """Messages by conversation. `conversation` is for those that name none.

    Those that the file shows to have been edited away or taken back are `Abandoned`.
    """
    values, unread = _values_in(path, host.config.limits.file_bytes), set[str]()
    found: dict[str, list[Json]] = {}
    try:
        for name, message in _messages(values, conversation, unread):
            found.setdefault(name, []).append(message)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} looks like an export, but is damaged ({error!r}).") from error
    if not found:
        raise UsageError(f"{path} holds no messages.")
    if unread:
        host.listener.notice(f"Left out of {path}: {', '.join(sorted(unread))}.")
    return found


def _messages(values: list[Any], default: str, unread: set[str]) -> Iterator[tuple[str, Json]]:
    """A file that is one list holds its records there. Several lists are a chat each."""
    is_one_list = len(values) == 1 and isinstance(values[0], list)
    records = values[0] if is_one_list else values
    objects = [record for record in records if isinstance(record, dict)]
    if any("sessionId" in record and isinstance(record.get("message"), dict) for record in objects):
        yield from claude_code_messages(objects, unread)
    elif any(record.get("type") in ("session_meta", "response_item") for record in objects):
        yield from codex_messages(objects, default, unread)
    else:
        names = _names_of_chats(records, default, is_one_list)
        for record, name in zip(records, names, strict=True):
            for message in _chat(record, unread):
                yield _named_in(message) or name, message


def _names_of_chats(records: list[Any], default: str, may_grow: bool) -> list[str]:
    """Several chats in one file stay apart, even if they have no ids."""
    is_one = sum(map(_is_chat, records)) < 2
    names = []
    for number, record in enumerate(records, 1):
        fields = record if isinstance(record, dict) else {}
        is_export = "mapping" in fields or "chat_messages" in fields
        own = (
            (fields.get("uuid") or fields.get("id"))
            if is_export or may_grow or not is_one
            else None
        )
        if not _is_chat(record):
            names.append(default)
        else:
            names.append(
                _named_in(record) or str(own or (default if is_one else f"{default}-{number}"))
            )
    return names


def _is_chat(record: Any) -> bool:
    keys = ("messages", "chat_messages", "conversations", "mapping")
    return isinstance(record, list) or (
        isinstance(record, dict) and any(isinstance(record.get(key), list | dict) for key in keys)
    )


def _chat(record: Any, unread: set[str]) -> list[Any]:
    if not _is_chat(record):
        return [record]
    if isinstance(record, list):
        return record
    if "mapping" in record:
        return list(chatgpt_messages(record, unread))
    if "chat_messages" in record:
        return claude_messages(record, unread)
    if record.get("system"):
        unread.add("system prompts outside the messages")
    return list(record.get("messages") or record.get("conversations") or ())


def _named_in(record: Any) -> str | None:
    fields = record if isinstance(record, dict) else {}
    name = fields.get("conversation") or fields.get("conversation_id")
    return str(name) if name else None


def _values_in(path: Path, max_bytes: int) -> list[Any]:
    if zipfile.is_zipfile(path):
        return [[chat for text in _from_archive(path, max_bytes) for chat in _chats(text, path)]]
    text = read_text(path, UsageError, max_bytes)
    try:
        return _values(text, path)
    except UsageError as error:
        lines = list(read_lines(path, max_bytes))  # it takes comments and stray commas
        if not (bad := next((line for line in lines if line.problem), None)):
            return [line.value for line in lines]
        if not isinstance(lines[0].value, dict):
            raise
        raise UsageError(f"{path}, line {bad.number}: {bad.problem}.") from error


def _from_archive(path: Path, max_bytes: int) -> Iterator[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            if not (names := [n for n in archive.namelist() if _IN_AN_ARCHIVE.search(n)]):
                raise UsageError(f"{path} holds no conversations.json.")
            room = max_bytes
            for name in names:
                with archive.open(name) as file:
                    data = file.read(room + 1)
                if (room := room - len(data)) < 0:
                    raise UsageError(
                        f"{name} is over the limit of {max_bytes:,} bytes (limits.fileBytes)."
                    )
                yield decode_text(data) or ""
    except (zipfile.BadZipFile, OSError, RuntimeError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error


def _chats(text: str, path: Path) -> Iterator[Any]:
    for value in _values(text, path):
        yield from value if isinstance(value, list) else [value]


def _values(text: str, path: Path) -> list[Any]:
    """One JSON value after another, however they are spread over lines."""
    decoder, position = json.JSONDecoder(strict=False), 0
    values: list[Any] = []
    while True:
        while position < len(text) and text[position] in " \t\n\ufeff":
            position += 1
        if position == len(text):
            return values
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path} is not valid JSON: line {error.lineno}: {error.msg}."
            ) from None
        except ValueError:  # Python's limit on the digits of an integer
            raise UsageError(f"{path} holds a number that is too long to read.") from None
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply.") from None
        values.append(value)
