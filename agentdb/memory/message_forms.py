"""Read one message, in the forms that chat APIs and their clients write."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agentdb.base.attachments import Attachment, media_type_of
from agentdb.base.records import Json, json_object
from agentdb.errors import UsageError

_ROLES = {"human": "user"} | dict.fromkeys(("ai", "model", "bot", "gpt", "chatgpt"), "assistant")
_KNOWN_ROLES = {*_ROLES, "user", "assistant", "system", "developer", "tool", "function"}
_WHO = ("sender", "author", "from", "type")  # where there is no `role`
_CONTENT = ("content", "text", "parts", "value", "message")
_TIME = ("at", "timestamp", "created_at")
_OTHER_TIMES = ("create_time", "createdAt", "sent_at", "time", "date", "ts")
_READ = {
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
_CALLS = ("tool_use", "server_tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")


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
    if message.get("type") == "reasoning":
        unread.add("items of the type reasoning")
        return []
    role, speaker = _who(message)
    at, time_key = _time(message)
    unread.update(f'the key "{key}"' for key in message.keys() - {*_READ, time_key} if message[key])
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


class _Content:
    def __init__(self, unread: set[str]) -> None:
        self.lines: list[str] = []
        self.calls: list[Json] = []
        self.results: list[tuple[str, Json]] = []
        self.attachments: list[Attachment] = []
        self._unread = unread

    def add(self, part: Any) -> None:
        if not isinstance(part, Mapping):
            self.lines += [] if part is None else [str(part)]
        elif part.get("type") in _CALLS or isinstance(part.get("function"), Mapping):
            self._add_call(part)
        elif part.get("type") in _RESULTS:
            self._add_result(part)
        elif isinstance(text := part.get("text", part.get("refusal")), str):
            self.lines.append(text)
        elif attachment := _attachment_in(part):
            self.attachments.append(attachment)
        else:
            self._unread.add(f"parts of the type {part.get('type', part.get('content_type'))}")

    def _add_call(self, part: Mapping[str, Any]) -> None:
        call = part["function"] if isinstance(part.get("function"), Mapping) else part
        arguments: Any = next(
            (call[key] for key in ("arguments", "input", "args") if key in call), {}
        )
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        id = part.get("call_id") or part.get("id")
        self.calls.append({"id": id, "name": call.get("name"), "arguments": arguments})
        self.lines.append(
            f"{call.get('name')}({json.dumps(arguments, ensure_ascii=False, default=str)})"
        )

    def _add_result(self, part: Mapping[str, Any]) -> None:
        inner, given = _Content(self._unread), part.get("content", part.get("output"))
        for item in given if isinstance(given, list) else [given]:
            is_data = isinstance(item, Mapping) and "type" not in item
            inner.add(json.dumps(item, ensure_ascii=False, default=str) if is_data else item)
        if inner.attachments:
            self._unread.add("images in tools' results")
        id = part.get("tool_use_id") or part.get("call_id")
        self.results.append(("\n".join(inner.lines), {"tool_call_id": str(id)} if id else {}))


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


def _parts(message: Mapping[str, Any]) -> list[Any]:
    if message.get("type") in (*_CALLS, *_RESULTS):  # an item of OpenAI's Responses
        return [message]
    content = next((message[key] for key in _CONTENT if message.get(key) is not None), None)
    calls = [*_calls_in(message.get("tool_calls")), *_calls_in(message.get("function_call"))]
    is_silent = message.get("role") == "assistant" and "content" in message and content is None
    if not (isinstance(content, str | list) or calls or message.get("refusal") or is_silent):
        raise UsageError('it has no "content" that is text.')
    parts = content if isinstance(content, list) else [content or None]
    return [*parts, message.get("refusal"), *({**call, "type": "tool_call"} for call in calls)]


def _calls_in(given: Any) -> list[Mapping[str, Any]]:
    with suppress(TypeError, ValueError, RecursionError):
        given = json.loads(given)
    calls = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if not all(isinstance(call, Mapping) for call in calls):
        raise UsageError("its tool calls are not objects.")
    return calls


def _time(message: Mapping[str, Any]) -> tuple[str | datetime | None, str | None]:
    """With its key. Under a less usual key, what is no time may mean something else."""
    for key in filter(message.get, (*_TIME, *_OTHER_TIMES)):
        at = message[key]
        with suppress(TypeError, ValueError, OverflowError, OSError):
            if float(at) > 10**8:  # Unix time, in s or in ms
                seconds = float(at) / 1000 if float(at) > 10**11 else float(at)
                return datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("+00:00"), key
        with suppress(TypeError, ValueError):
            return datetime.fromisoformat(str(at) if type(at) is int else at), key
        if key in _TIME or isinstance(at, datetime):
            return (at if isinstance(at, datetime) else str(at)), key
    return None, None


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
