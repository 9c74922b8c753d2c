"""Recognise tool calls that a local server has passed on as text, for want of a parser."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from agentdb.base.records import Message, ToolCall, new_id
from agentdb.providers.faults import Fault
from agentdb.providers.wire.base import make_call

# How the chat templates of Qwen, Hermes, Granite, Mistral and Llama begin a call.
_MARK = re.compile(
    r"(?:^|(?<=[.:!] ))[ \t]*(?:<\|?tool_call\|?>|\[TOOL_CALLS\]|<\|python_tag\|>|(?=<function=))",
    re.MULTILINE,
)
_FRAME = re.compile(r"(?:\s|</?\|?tool_call\|?>|\[TOOL_CALLS\]|<\|\w+\|>|```(?:json)?)*")
_FUNCTION = re.compile(r"<function=([\w.-]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_NAMED = re.compile(r"([\w.-]+)(?:\[ARGS\])?(?=\{)")
_decode = json.JSONDecoder(strict=False).raw_decode


def with_leaked_calls(message: Message, tools: Collection[str]) -> Message | None:
    """None if its text does not end in calls. A call in a block of code is only an example."""
    text = message.text
    marks = (m for m in _MARK.finditer(text) if text.count("```", 0, m.start()) % 2 == 0)
    mark = next(marks, None)
    start = mark.start() if mark else 0
    try:
        calls = list(_calls_in(text[start:], is_marked=mark is not None))
    except (ValueError, LookupError, TypeError, RecursionError):
        calls = []
    if calls and (mark or all(call.name in tools for call in calls)):
        return Message("assistant", text[:start].strip(), tuple(calls))
    if mark and any(name in text[start:] for name in tools):
        raise Fault("bad_tool_call", "the reply has a tool call as text, which cannot be read")
    return None


def _calls_in(text: str, *, is_marked: bool) -> Iterator[ToolCall]:
    at = 0
    while (frame := _FRAME.match(text, at)) and (at := frame.end()) < len(text):
        if is_marked and (function := _FUNCTION.match(text, at)):
            named = {name: _value(given) for name, given in _PARAMETER.findall(function[2])}
            yield _call(function[1], named or function[2])
            at = function.end()
        elif is_marked and (name := _NAMED.match(text, at)):
            arguments, at = _decode(text, name.end())
            yield _call(name[1], arguments)
        else:
            value, at = _decode(text, at)
            for item in value if isinstance(value, list) else [value]:
                key = "arguments" if "arguments" in item else "parameters"
                yield _call(item["name"], item[key])


def _call(name: str, arguments: Any) -> ToolCall:
    return make_call(f"call_{new_id()}", name, arguments)


def _value(text: str) -> Any:
    """That format does not say which values are strings. Only plain numbers and flags are not."""
    return json.loads(text) if re.fullmatch(r"-?(?:0|[1-9]\d{0,8})|true|false", text) else text
