"""One module for each wire format. Each turns a request into JSON, and events into a reply."""

from agentdb.host.settings import WireFormat
from agentdb.providers.wire.anthropic import AnthropicMessages
from agentdb.providers.wire.base import Wire
from agentdb.providers.wire.chat import ChatCompletions
from agentdb.providers.wire.ollama import OllamaChat
from agentdb.providers.wire.responses import Responses

WIRES: dict[WireFormat, type[Wire]] = {
    "chat": ChatCompletions,
    "responses": Responses,
    "anthropic": AnthropicMessages,
    "ollama": OllamaChat,
}

__all__ = ["WIRES", "Wire"]
