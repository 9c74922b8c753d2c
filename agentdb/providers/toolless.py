"""Serve a model that refuses tools: search on its behalf, then show it the results as text."""

from msgspec.structs import replace

from agentdb.base.records import Completion, Message, ToolCall
from agentdb.base.text import start_of
from agentdb.providers.exchange import Request

_NO_TOOLS = "\n\nYou have no tools here. Work from the material in the conversation."
_QUERY_CHARS = 1000


def search_first(request: Request) -> Completion | None:
    """A call of `search`, if the run has that tool and has not used a tool yet."""
    has_search = any(tool.name == "search" for tool in request.tools)
    if not has_search or request.results:
        return None
    call = ToolCall("call_search", "search", {"query": start_of(request.subject, _QUERY_CHARS)})
    return Completion(Message("assistant", tool_calls=(call,)))


def without_tools(request: Request) -> Request:
    """Results go before the question that they serve: small models heed what comes last."""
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
