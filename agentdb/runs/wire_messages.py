"""Read another program's request or reply, in any wire format, as plain messages."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Attached, Json, Message, ToolCall, ToolSpec
from agentdb.providers.exchange import Request
from agentdb.providers.wire.base import make_call
from agentdb.runs.exchanges import Rebuilt, merged

_SYSTEM = ("system", "developer")
_CALLS = ("tool_use", "function_call", "custom_tool_call")
_UNSAID = ("thinking", "redacted_thinking", "reasoning", "tool_use", "tool_result")


def request_of(rebuilt: Rebuilt, files: Mapping[str, Attached]) -> Request:
    """`files` are the run's attachments, by digest."""
    fields, items = merged(rebuilt.fields), list(rebuilt.messages)
    system = [_text(fields.get("system") or fields.get("instructions"))]
    while items and _field(items[0], "role") in _SYSTEM:
        system.append(_text(items.pop(0).get("content")))
    inputs = fields.get("input") or fields.get("prompt") or []  # of embeddings, or a bare prompt
    messages: list[Message] = []
    tools_called: dict[str, str] = {}
    for item in [*items, *(inputs if isinstance(inputs, list) else [inputs])]:
        as_text = msgspec.json.encode(item).decode() if files else ""
        attached = tuple(file for digest, file in files.items() if digest in as_text)
        for message in messages_in(item):
            tools_called |= {call.id: call.name for call in message.tool_calls}
            tool = message.tool or tools_called.get(message.call_id, "") * (message.role == "tool")
            messages.append(replace(message, tool=tool, attachments=attached))
            attached = ()
    return Request("\n\n".join(filter(None, system)), messages, tools_in(fields))


def tools_in(fields: Json) -> tuple[ToolSpec, ...]:
    tools = (_field(tool, "function") or tool for tool in _list(fields.get("tools")))
    return tuple(
        ToolSpec(
            str(tool.get("name") or tool.get("type")),
            str(tool.get("description") or ""),
            tool.get("parameters") or tool.get("input_schema") or {},
        )
        for tool in tools
        if isinstance(tool, dict)
    )


def said_in(reply: Json) -> Message:
    """Of several choices, the first."""
    choices = _list(reply.get("choices"))
    message = _field(choices[0], "message") if choices else reply.get("message")
    items = _list(reply.get("output")) or [message or {"content": reply.get("content")}]
    said = [message for item in items for message in messages_in(item)]
    calls = tuple(call for message in said for call in message.tool_calls)
    return Message("assistant", "".join(message.text for message in said), calls)


def messages_in(item: Any) -> Iterator[Message]:
    if not isinstance(item, dict):
        yield Message("user", _text(item))
        return
    kind, role, content = str(item.get("type")), item.get("role"), item.get("content")
    if kind in _CALLS:
        yield Message("assistant", tool_calls=(_call(item),))
    elif kind.endswith("_call_output") or role in ("tool", "function"):
        id = str(item.get("call_id") or item.get("tool_call_id") or "")
        tool = str(item.get("tool_name") or item.get("name") or "")
        yield Message("tool", _text(item.get("output", content)), call_id=id, tool=tool)
    elif kind in ("None", "message"):
        yield from _spoken(item)


def _spoken(item: Json) -> Iterator[Message]:
    role, blocks = item.get("role"), _list(item.get("content"))
    results = [block for block in blocks if _field(block, "type") == "tool_result"]
    for result in results:
        id, failed = str(result.get("tool_use_id")), bool(result.get("is_error"))
        yield Message("tool", _text(result.get("content")), call_id=id, is_error=failed)
    calls = [*_list(item.get("tool_calls")), *(b for b in blocks if _field(b, "type") in _CALLS)]
    text = _text(item.get("content") or item.get("refusal"))
    if role == "assistant" or role is None:
        yield Message("assistant", text, tuple(_call(c) for c in calls if isinstance(c, dict)))
    elif text or not results:
        yield Message("user", f"{role}: {text}" if role in _SYSTEM else text)


def _call(item: Json) -> ToolCall:
    inner = item.get("function") or item.get("custom") or item
    arguments = _field(inner, "arguments") or _field(inner, "input")
    return make_call(item.get("call_id") or item.get("id"), _field(inner, "name"), arguments)


def _text(content: Any) -> str:
    """A block that is no text is shown by its type."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, dict) and "type" in content:
        return _text(content.get("text", content.get("refusal", f"[{content['type']}]")))
    if isinstance(content, list) and all(isinstance(block, dict | str) for block in content):
        return "\n".join(_text(b) for b in content if _field(b, "type") not in _UNSAID)
    return msgspec.json.encode(content).decode()


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
