"""The wire formats by name. To add one, write a module like `chat.py`, and list it here.

A recorded call names its API, which is one of `APIS`.
"""

import re
from dataclasses import dataclass

from agentdb.base.records import Json
from agentdb.wire.anthropic import AnthropicBuilder, AnthropicStream
from agentdb.wire.chat import ChatBuilder, ChatStream
from agentdb.wire.gemini import GeminiStream
from agentdb.wire.ollama import OllamaBuilder, OllamaStream
from agentdb.wire.other import OtherStream
from agentdb.wire.requests import Builder
from agentdb.wire.responses import ResponsesBuilder, ResponsesStream
from agentdb.wire.streams import Stream

OTHER = "other"
RETRIEVAL = "retrieval"  # of a response that was begun earlier, as in the background


@dataclass(frozen=True)
class Api:
    stream: type[Stream]  # assembles and reads a reply, and writes one back as events
    requests: str  # a pattern for the method and the path by which programs call it
    messages_field: str = "messages"  # the field of a request that holds the history
    streams_by_default: bool = False


@dataclass(frozen=True, kw_only=True)
class Format(Api):
    builder: type[Builder]  # writes our own requests


FORMATS = {
    "chat": Format(ChatStream, r"POST .*/chat/completions", builder=ChatBuilder),
    "responses": Format(ResponsesStream, r"POST .*/responses", "input", builder=ResponsesBuilder),
    "anthropic": Format(AnthropicStream, r"POST (?:/v1)?/messages", builder=AnthropicBuilder),
    "ollama": Format(
        OllamaStream, "POST /api/chat", streams_by_default=True, builder=OllamaBuilder
    ),
}
APIS: dict[str, Api] = {
    **FORMATS,
    "gemini": Api(GeminiStream, r"POST .*:(?:g|streamG)enerateContent", "contents"),
    "embeddings": Api(OtherStream, r"POST (?:.*/embeddings|/api/embed|.*[eE]mbedContents?)", ""),
    RETRIEVAL: Api(ResponsesStream, r"GET .*/responses/[^/]+|POST .*/responses/[^/]+/cancel"),
    OTHER: Api(OtherStream, ".*"),
}
CONVERSATIONS = (*FORMATS, "gemini")  # the APIs whose requests hold a history


def api_of(method: str, path: str) -> str:
    request = f"{method} {path.partition('?')[0].rstrip('/')}"
    return next(name for name, api in APIS.items() if re.fullmatch(api.requests, request))


def calls_a_model(api: str) -> bool:
    """Whether such a request is known to make a model work, and so to cost something."""
    return api not in (RETRIEVAL, OTHER)


def error_body(api: str, message: str) -> Json:
    """An error of ours, in the shape that the clients of that API can show."""
    return APIS[api].stream.error_body(f"agentdb: {message}")
