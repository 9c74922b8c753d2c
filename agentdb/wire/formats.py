"""The wire formats by name. To add one, write a module like `chat.py`, and list it here.

A recorded call names its API, which is one of these formats or "embeddings".
"""

import re
from typing import NamedTuple

from agentdb.base.records import Json, Usage
from agentdb.wire.anthropic import AnthropicBuilder, AnthropicStream
from agentdb.wire.chat import ChatBuilder, ChatStream
from agentdb.wire.ollama import OllamaBuilder, OllamaStream
from agentdb.wire.replies import ParsedReply, count
from agentdb.wire.requests import Builder
from agentdb.wire.responses import ResponsesBuilder, ResponsesStream
from agentdb.wire.streams import Stream


class Format(NamedTuple):
    builder: type[Builder]  # writes our own requests
    stream: type[Stream]  # assembles and reads a reply, and writes one back as events
    paths: str  # a pattern for the paths to which programs post it
    messages_field: str = "messages"  # the field of a request that holds the history
    streams_by_default: bool = False


FORMATS = {
    "chat": Format(ChatBuilder, ChatStream, r".*/chat/completions"),
    "responses": Format(ResponsesBuilder, ResponsesStream, r".*/responses", "input"),
    "anthropic": Format(AnthropicBuilder, AnthropicStream, r"(?:/v1)?/messages"),
    "ollama": Format(OllamaBuilder, OllamaStream, r"/api/chat", streams_by_default=True),
}
_PATHS = {name: format.paths for name, format in FORMATS.items()}
_PATHS["embeddings"] = r".*/embeddings|/api/embed"


def api_of(method: str, path: str) -> str | None:
    """None for a request that is no call of a model."""
    path = path.partition("?")[0].rstrip("/")
    found = (api for api, pattern in _PATHS.items() if re.fullmatch(pattern, path))
    return next(found, None) if method == "POST" else None


def read_reply(api: str, body: Json) -> ParsedReply:
    """Read a reply that was not streamed."""
    if api in FORMATS:
        return FORMATS[api].stream.read_whole(body)
    tokens = count(body, "usage", "prompt_tokens") or count(body, "prompt_eval_count")
    return ParsedReply(
        usage=Usage(tokens) if tokens else None, error=body if body.get("error") else None
    )


def error_body(api: str | None, message: str) -> Json:
    """An error of ours, in the shape that the clients of that API can show."""
    return FORMATS.get(api or "", FORMATS["chat"]).stream.error_body(f"agentdb: {message}")
