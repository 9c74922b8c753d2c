"""Tool use where it is broken: a model refuses tools, or a server passes calls on as text."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from msgspec.structs import replace

from agentdb.base.records import Completion, Message, ToolCall, new_id
from agentdb.base.text import start_of
from agentdb.wire.faults import Fault
from agentdb.wire.messages import make_call
from agentdb.wire.requests import Request

_NO_TOOLS = "\n\nYou have no tools here. Work from the material in the conversation."
_QUERY_CHARS = 1000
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


def search_first(request: Request) -> Completion | None:
    """A call of `search`, if the run has that tool and has not used a tool yet."""
    has_search = any(tool.name == "search" for tool in request.tools)
    if not has_search or request.results:
        return None
    call = ToolCall("call_search", "search", {"query": start_of(request.subject, _QUERY_CHARS)})
    return Completion(Message("assistant", tool_calls=(call,)))


def without_tools(request: Request) -> Request:
    """Show results as text, before the question they serve: small models heed what comes last."""
    messages: list[Message] = []
    for message in request.messages:
        if message.role == "tool":
            question = messages.pop() if messages[-1].role == "user" else Message("user")
            text = f"Result of {message.tool}:\n{message.text}\n\n{question.text}"
            attachments = (*question.attachments, *message.attachments)
            messages.append(Message("user", text, attachments=attachments))
        elif not message.tool_calls:
            messages.append(message)
    return replace(request, system=request.system + _NO_TOOLS, messages=messages, tools=())


def with_leaked_calls(message: Message, tools: Collection[str]) -> Message | None:
    """The message with the calls that its text ends in, if any. One in a code block is none."""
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
