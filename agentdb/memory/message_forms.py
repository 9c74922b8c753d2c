"""Read one message of an imported history, whatever its fields are called."""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agentdb.base.attachments import Attachment, media_type_of
from agentdb.base.records import Json, json_object
from agentdb.base.times import read_time
from agentdb.errors import UsageError
from agentdb.wire.messages import (
    CallPart,
    MessagePart,
    ResultPart,
    is_tool_item,
    parts_in,
    parts_of,
)

_ROLES = {"human": "user"} | dict.fromkeys(("ai", "model", "bot", "gpt", "chatgpt"), "assistant")
_KNOWN_ROLES = {*_ROLES, "user", "assistant", "system", "developer", "tool", "function"}
_WHO = ("sender", "author", "from", "type")  # where there is no `role`
_CONTENT = ("content", "text", "parts", "value", "message")
_TIME = ("at", "timestamp", "created_at")
_OTHER_TIMES = ("create_time", "sent_at", "time", "date", "ts")
_APART = ("date", "time")
_DIGITS_OF_A_DATE = re.compile(r"(?:19|20)\d{10}(?:\d\d)?")  # such as 202603011000
# A reader that splits a message, or changes its role or text, leaves the original under this key.
VERBATIM = "$verbatim"
_READ = {
    VERBATIM,
    *(
        "role",
        "speaker",
        "name",
        "metadata",
        "attachments",
        "conversation",
        "conversation_id",
        "id",
    ),
    *("refusal", "tool_calls", "function_call", "tool_call_id", *_WHO, *_CONTENT, *_TIME),
}


def _bare(key: Any) -> str:
    return re.sub("[ _-]", "", str(key)).lower()


# Spreadsheets and other languages write "Role" or "CreatedAt".
_SPELLINGS = {
    _bare(key): key for key in ("role", "speaker", *_WHO, *_CONTENT, *_OTHER_TIMES, *_TIME)
}


class Abandoned(dict[str, Any]):
    """A message that its history shows to have been edited away, or taken back."""


class Draft(NamedTuple):
    role: str
    speaker: str | None
    content: str  # with each tool call as a line
    metadata: Json
    attachments: list[Any]
    at: str | datetime | None


def drafts_of(message: Any, unread: set[str]) -> list[Draft]:
    """A tool's result is a message of its own. What is left out is named in `unread`."""
    if not isinstance(message, Mapping):
        raise UsageError('it is not an object with "role" and "content".')
    message = {_SPELLINGS.get(_bare(key), key): value for key, value in message.items()} | {
        key: message[key] for key in message.keys() & _SPELLINGS.values()
    }
    if message.get("type") == "reasoning":
        unread.add("items of the type reasoning")
        return []
    role, speaker = _who(message)
    at, time_keys = _time(message)
    unread.update(
        f'the key "{key}"' for key in message.keys() - {*_READ, *time_keys} if message[key]
    )
    metadata = json_object(message.get("metadata"), "metadata")
    if call_id := message.get("tool_call_id"):
        metadata["tool_call_id"] = str(call_id)
    content = _Content(unread)
    for part in _parts(message):
        content.add(part)
    if content.calls:
        metadata["tool_calls"] = json_object({"all": content.calls}, "tool call")["all"]
    if role == "assistant" and content.attachments:
        unread.add("images in the assistant's messages")
        content.attachments.clear()
    given = message.get("attachments") or ()
    attachments = [*(given if isinstance(given, list | tuple) else [given]), *content.attachments]
    own = Draft(role, speaker, "\n".join(content.lines), metadata, attachments, at)
    results = [Draft("tool", None, text, about, [], at) for text, about in content.results]
    if not (results and (own.content or attachments)):
        return results or [own]
    return [own, *results] if role == "assistant" else [*results, own]


def verbatim(message: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """As files of formats 1 and 2 have read it, if that may differ from today's reading."""
    if isinstance(original := message.get(VERBATIM), Mapping):
        return {**original, "at": message.get("at")}
    unread = {key for key in message if _SPELLINGS.get(_bare(key), key) != key}
    unread |= {"time"} if _has_date_and_time(message) else set()
    return {key: message[key] for key in message if key not in unread} if unread else None


class _Content:
    def __init__(self, unread: set[str]) -> None:
        self.lines: list[str] = []
        self.calls: list[Json] = []
        self.results: list[tuple[str, Json]] = []
        self.attachments: list[Attachment] = []
        self._unread = unread

    def add(self, part: MessagePart) -> None:
        if isinstance(part, str):
            self.lines.append(part)
        elif isinstance(part, CallPart):
            self._add_call(part)
        elif isinstance(part, ResultPart):
            self._add_result(part)
        elif attachment := _attachment_in(part):
            self.attachments.append(attachment)
        else:
            self._unread.add(f"parts of the type {part.get('type', part.get('content_type'))}")

    def _add_call(self, call: CallPart) -> None:
        with suppress(TypeError, ValueError, RecursionError):
            call = call._replace(arguments=json.loads(call.arguments))
        self.calls.append(call._asdict())
        self.lines.append(f"{call.name}({_as_json(call.arguments)})")

    def _add_result(self, result: ResultPart) -> None:
        inner = _Content(self._unread)
        for item in result.content if isinstance(result.content, list) else [result.content]:
            is_data = isinstance(item, Mapping) and "type" not in item
            for part in parts_in([_as_json(item) if is_data else item]):
                inner.add(part)
        if inner.attachments:
            self._unread.add("images in tools' results")
        about = {"tool_call_id": result.call_id} if result.call_id else {}
        self.results.append(("\n".join(inner.lines), about))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _who(message: Mapping[str, Any]) -> tuple[str, str | None]:
    """The role and the speaker. A sender that is no role is a person's name."""
    speaker, role = message.get("speaker") or message.get("name"), message.get("role")
    if isinstance(role, Mapping):
        role = role.get("role") or role.get("name")
    for key in () if role else filter(message.get, _WHO):
        given = message[key]
        if isinstance(given, Mapping):
            role, speaker = role or given.get("role"), speaker or given.get("name")
        elif str(given).strip().lower() in _KNOWN_ROLES:
            role = role or str(given).strip().lower()
        elif key != "type":
            speaker = speaker or given
    if not role and str(speaker).strip().lower() in _KNOWN_ROLES:
        role = speaker
    role = str(role or "user").strip().lower()
    return _ROLES.get(role, role), speaker and str(speaker)


def _parts(message: Mapping[str, Any]) -> list[MessagePart]:
    if is_tool_item(message):
        return parts_of(message)
    content = next((message[key] for key in _CONTENT if message.get(key) is not None), None)
    calls = [*_calls_in(message.get("tool_calls")), *_calls_in(message.get("function_call"))]
    is_silent = message.get("role") == "assistant" and "content" in message and content is None
    if not (isinstance(content, str | list) or calls or message.get("refusal") or is_silent):
        raise UsageError('it has no "content" that is text.')
    return parts_of({"content": content, "refusal": message.get("refusal"), "tool_calls": calls})


def _calls_in(given: Any) -> list[Mapping[str, Any]]:
    with suppress(TypeError, ValueError, RecursionError):
        given = json.loads(given)
    calls = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if not all(isinstance(call, Mapping) for call in calls):
        raise UsageError("its tool calls are not objects.")
    return calls


def _has_date_and_time(message: Mapping[str, Any]) -> bool:
    return all(isinstance(message.get(key), str) for key in _APART)


def _time(message: Mapping[str, Any]) -> tuple[str | datetime | None, tuple[str, ...]]:
    """The time and its keys. Under a less usual key, a value that is no time is left alone."""
    if _has_date_and_time(message) and not any(map(message.get, _TIME)):
        with suppress(ValueError):
            return read_time(" ".join(message[key] for key in _APART)), _APART
    for key in filter(message.get, (*_TIME, *_OTHER_TIMES)):
        at = message[key]
        if isinstance(at, datetime):
            return at, (key,)
        with suppress(ValueError):
            return _unix_time(at) or read_time(str(at)), (key,)
        if key in _TIME:
            return str(at), (key,)
    return None, ()


def _unix_time(at: Any) -> str | None:
    """In seconds, or in thousandths, millionths or billionths of one."""
    with suppress(TypeError, ValueError, OverflowError):
        for seconds in (float(at) / 1000**power for power in range(4)):
            if 10**8 < seconds < 10**10 and not _DIGITS_OF_A_DATE.fullmatch(str(at)):
                return datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("+00:00")
    return None


def _attachment_in(part: Mapping[str, Any]) -> Attachment | None:
    """Only bytes that the part holds itself. No address is fetched."""
    inner = part.get("source") or part.get("file") or part.get("image_url") or part
    fields = inner if isinstance(inner, Mapping) else {"url": inner}
    encoded = fields.get("data") or fields.get("file_data") or fields.get("url") or ""
    with suppress(ValueError):
        data = base64.b64decode(str(encoded).rpartition("base64,")[2], validate=True)
        if media_type := media_type_of(data):
            return Attachment(data, media_type, fields.get("filename"))
    return None
