"""One module for each wire format. Each turns a stream into the whole reply, and back."""

from agentdb.recording.streams.anthropic import AnthropicStream
from agentdb.recording.streams.base import Stream
from agentdb.recording.streams.chat import ChatStream
from agentdb.recording.streams.ollama import OllamaStream
from agentdb.recording.streams.responses import ResponsesStream

STREAMS: dict[str, type[Stream]] = {
    "chat": ChatStream,
    "responses": ResponsesStream,
    "anthropic": AnthropicStream,
    "ollama": OllamaStream,
}

__all__ = ["STREAMS", "Stream"]
