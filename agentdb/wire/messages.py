"""Read the messages of a request or a history.

One reader serves all formats: a history does not name its own, and no two of them clash.
"""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Attached, Json, Message, ToolCall, ToolSpec, nested_too_deeply
from agentdb.wire.requests import Request

_SYSTEM = ("system", "developer")
_CALLS = ("tool_use", "server_tool_use", "tool_call", "function_call", "custom_tool_call")
_ARGUMENTS = ("partial_json", "arguments", "input", "args")
_SCHEMAS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_REASONING = ("thinking", "redacted_thinking", "reasoning")


class CallPart(NamedTuple):
    """A tool call, as it was written."""

    id: Any
    name: Any
    arguments: Any


class ResultPart(NamedTuple):
    call_id: str
    content: Any
    is_error: bool


MessagePart = (
    str | CallPart | ResultPart | Mapping[str, Any]
)  # the last is any other, such as an image


def is_tool_item(item: Mapping[str, Any]) -> bool:
    """Whether it is a call or a result, which in Responses stands outside any message."""
    return item.get("type") in _CALLS or _is_a_result(item)


def parts_of(message: Mapping[str, Any]) -> list[MessagePart]:
    """Its content, its refusal and its calls, in that order."""
    if is_tool_item(message):
        return parts_in(message)
    if _has_parts(message):
        return [_gemini_part(part) for part in message["parts"] if not part.get("thought")]
    calls = [*_list(message.get("tool_calls")), message.get("function_call")]
    return [
        *parts_in(message.get("content") or None),
        *parts_in(message.get("refusal")),
        *(_call_part(call) for call in calls if isinstance(call, Mapping)),
    ]


def parts_in(content: Any) -> list[MessagePart]:
    blocks = content if isinstance(content, list) else [content]
    return [_part(block) for block in blocks if block is not None]


def call_in(item: Mapping[str, Any]) -> ToolCall:
    return make_call(*_call_part(item))


def text_in(content: Any) -> str:
    """The text of a reply. Its blocks join without a gap, as when they are streamed."""
    if isinstance(content, str):
        return content
    texts = (_field(block, "text") for block in _list(content))
    return "".join(text for text in texts if isinstance(text, str))


def _number(text: str) -> float | str:
    """Text, if a float would lose digits of it. A tool's `Decimal` or `float` reads either."""
    return text if Decimal(text) != Decimal(repr(number := float(text))) else number


_decode_arguments = msgspec.json.Decoder(float_hook=_number).decode


def make_call(id: Any, name: Any, arguments: Any) -> ToolCall:
    """Arguments that are no JSON object stay text, so the model can be told what was wrong."""
    parsed = arguments
    if isinstance(arguments, str) and arguments.strip():
        try:
            parsed = _decode_arguments(arguments)
        except (msgspec.DecodeError, RecursionError):
            parsed = arguments
    elif isinstance(arguments, str):
        parsed = None
    if parsed is None:
        parsed = {}
    if not isinstance(parsed, dict) or nested_too_deeply(parsed):
        parsed = arguments if isinstance(arguments, str) else msgspec.json.encode(parsed).decode()
    return ToolCall(str(id or ""), str(name or "unnamed"), parsed)


def read_request(fields: Json, history: Sequence[Any], files: Mapping[str, Attached]) -> Request:
    """Another program's request, for showing it. `files` are its attachments, by digest."""
    items = list(history)
    googles = (
        parts_of(fields["systemInstruction"]) if _has_parts(fields.get("systemInstruction")) else []
    )
    system = [_shown(fields.get("system") or fields.get("instructions")), _joined(googles)]
    while items and _field(items[0], "role") in _SYSTEM:
        system.append(_shown(items.pop(0).get("content")))
    inputs = fields.get("input") or fields.get("prompt") or []  # of embeddings, or a bare prompt
    messages: list[Message] = []
    tools_called: dict[str, str] = {}
    for item in [*items, *(inputs if isinstance(inputs, list) else [inputs])]:
        as_text = msgspec.json.encode(item).decode() if files else ""
        attached = tuple(file for digest, file in files.items() if digest in as_text)
        for message in messages_in(item):
            tools_called |= {call.id: call.name for call in message.tool_calls}
            if message.role == "tool" and not message.tool:
                message = replace(message, tool=tools_called.get(message.call_id, ""))
            messages.append(replace(message, attachments=attached))
            attached = ()
    return Request("\n\n".join(filter(None, system)), messages, _tools_in(fields))


def messages_in(item: Any) -> Iterator[Message]:
    """One item of a request's history. Each tool result in it is a message of its own."""
    if not isinstance(item, dict):
        yield Message("user", _shown(item))
        return
    role = item.get("role") or ("user" if _has_parts(item) else "assistant")
    if role in ("tool", "function") and not _has_parts(item):
        id, tool = item.get("tool_call_id"), item.get("tool_name") or item.get("name")
        yield Message(
            "tool", _shown(item.get("content")), call_id=str(id or ""), tool=str(tool or "")
        )
        return
    if not (item.get("type") in (None, "message") or is_tool_item(item)):
        return
    parts = parts_of(item)
    results = [part for part in parts if isinstance(part, ResultPart)]
    for id, content, is_error in results:
        yield Message("tool", _shown(content), call_id=id, is_error=is_error)
    text = _joined(parts)
    calls = tuple(make_call(*part) for part in parts if isinstance(part, CallPart))
    if results and not (text or calls):
        return
    if role in ("assistant", "model"):
        yield Message("assistant", text, calls)
    else:
        yield Message("user", f"{role}: {text}" if role in _SYSTEM else text)


def _tools_in(fields: Json) -> tuple[ToolSpec, ...]:
    tools = (
        _field(tool, "function") or tool
        for group in _list(fields.get("tools"))
        for tool in _list(_field(group, "functionDeclarations")) or [group]
    )
    return tuple(
        ToolSpec(
            str(tool.get("name") or tool.get("type")),
            str(tool.get("description") or ""),
            next(filter(None, map(tool.get, _SCHEMAS)), {}),
        )
        for tool in tools
        if isinstance(tool, dict)
    )


def _part(block: Any) -> MessagePart:
    if not isinstance(block, Mapping):
        return str(block)
    if block.get("type") in _CALLS or isinstance(block.get("function"), Mapping):
        return _call_part(block)
    if _is_a_result(block):
        id = str(block.get("tool_use_id") or block.get("call_id") or "")
        return ResultPart(
            id, block.get("content", block.get("output")), bool(block.get("is_error"))
        )
    text = block.get("text", block.get("refusal"))
    return text if isinstance(text, str) else block


def _has_parts(message: Any) -> bool:
    """Whether it is in Gemini's own format."""
    parts = _field(message, "parts")
    return isinstance(parts, list) and all(isinstance(part, dict) for part in parts)


def _gemini_part(part: Json) -> MessagePart:
    if isinstance(call := part.get("functionCall") or part.get("function_call"), dict):
        return _call_part(call)
    if isinstance(result := part.get("functionResponse") or part.get("function_response"), dict):
        response = result.get("response")
        return ResultPart(str(result.get("id") or ""), response, bool(_field(response, "error")))
    text = part.get("text")
    return text if isinstance(text, str) else {"type": next(iter(part), "part")}


def _is_a_result(block: Mapping[str, Any]) -> bool:
    kind = str(block.get("type"))
    return kind == "tool_result" or kind.endswith("_call_output")


def _call_part(item: Mapping[str, Any]) -> CallPart:
    inner = item.get("function") or item.get("custom")
    call = inner if isinstance(inner, Mapping) else item
    arguments: Any = next((call[key] for key in _ARGUMENTS if key in call), {})
    return CallPart(item.get("call_id") or item.get("id"), call.get("name"), arguments)


def _shown(content: Any) -> str:
    """Content that is neither text nor blocks, such as a list of token ids, is shown as JSON."""
    blocks = content if isinstance(content, list) else [content]
    if all(block is None or isinstance(block, str) or _field(block, "type") for block in blocks):
        return _joined(parts_in(content))
    return msgspec.json.encode(content).decode()


def _joined(parts: list[MessagePart]) -> str:
    """One line for each text. An image or the like is shown by its type."""
    lines = []
    for part in parts:
        if isinstance(part, str):
            lines.append(part)
        elif isinstance(part, Mapping) and part.get("type") not in _REASONING:
            lines.append(f"[{part['type']}]" if "type" in part else _shown(part))
    return "\n".join(lines)


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
