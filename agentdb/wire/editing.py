"""Change another program's request, and leave the rest of it as it is."""

from typing import Any

from agentdb.base.records import Json
from agentdb.wire.messages import messages_in, text_in

_IDS = ("tool_call_id", "tool_use_id", "call_id")


def with_instruction(
    api: str, fields: Json, messages: list[Any], instruction: str
) -> tuple[Json, list[Any]]:
    """It follows the system prompt."""
    if api == "gemini":
        name = "system_instruction" if "system_instruction" in fields else "systemInstruction"
        told = fields.get(name) or {}
        parts = [*told.get("parts", ()), {"text": instruction}]
        return fields | {name: told | {"parts": parts}}, messages
    if name := {"anthropic": "system", "responses": "instructions"}.get(api, ""):
        return fields | {name: _extended(fields.get(name), instruction)}, messages
    match messages:
        case [{"role": "system" | "developer", **rest} as first, *later]:
            return fields, [
                first | {"content": _extended(rest.get("content"), instruction)},
                *later,
            ]
    return fields, [{"role": "system", "content": instruction}, *messages]


def with_result(item: Any, call_id: str, old: str | None, new: str) -> Any:
    """Some formats give calls no ids. There the result is known by what it says."""
    if isinstance(item, list):
        return [with_result(each, call_id, old, new) for each in item]
    if not isinstance(item, dict):
        return item
    if isinstance(called := item.get("functionResponse"), dict):
        said = called.get("response")
        is_meant = called["id"] == call_id if called.get("id") else _says(said, old)
        return (
            item | {"functionResponse": called | {"response": {"result": new}}}
            if is_meant
            else item
        )
    place = "output" if "output" in item else "content"
    id = next(filter(None, map(item.get, _IDS)), None)
    if place in item and (id or item.get("role") == "tool"):
        is_meant = id == call_id if id and call_id else text_in(item[place]) == old
        kept = {name: value for name, value in item.items() if name != "is_error"}
        return kept | {place: new} if is_meant else item
    inner = (name for name in ("content", "parts") if name in item)
    return item | {name: with_result(item[name], call_id, old, new) for name in inner}


def _says(response: Any, text: str | None) -> bool:
    shown = next(
        messages_in({"role": "user", "parts": [{"functionResponse": {"response": response}}]})
    )
    return shown.text == text


def _extended(content: Any, text: str) -> Any:
    if isinstance(content, list):
        return [*content, {"type": "text", "text": text}]
    return f"{content}\n\n{text}" if content else text
