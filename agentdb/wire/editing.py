"""Change another program's request, and leave the rest of it as it is."""

from collections.abc import Iterator
from typing import Any

from agentdb.base.records import Json, Message
from agentdb.wire.messages import messages_in

_GOOGLES = ("functionResponse", "function_response")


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


def results_in(messages: list[Any]) -> list[Message]:
    return [result for result, _ in _results(messages)]


def put_result(messages: list[Any], place: int, text: str) -> None:
    """In place of the result that has `place` others before it."""
    _, holder = list(_results(messages))[place]
    if name := next(filter(holder.get, _GOOGLES), None):
        holder[name]["response"] = {"result": text}
    else:
        holder.pop("is_error", None)
        holder["output" if "output" in holder else "content"] = text


def _results(messages: list[Any]) -> Iterator[tuple[Message, Json]]:
    """Each with the message or the block that holds it."""
    for item in (item for item in messages if isinstance(item, dict)):
        name = "parts" if "parts" in item else "content"
        is_one = name == "content" and item.get("role") in (None, "tool", "function")
        if is_one or not isinstance(item.get(name), list):
            holders = [(item, item)]
        else:
            holders = [(item | {name: [block]}, block) for block in item[name]]
        for alone, holder in holders:
            yield from ((said, holder) for said in messages_in(alone) if said.role == "tool")


def _extended(content: Any, text: str) -> Any:
    if isinstance(content, list):
        return [*content, {"type": "text", "text": text}]
    return f"{content}\n\n{text}" if content else text
