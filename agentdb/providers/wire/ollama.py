"""Ollama's own `/api/chat`, the only one of its formats that can set the context window."""

from collections.abc import Mapping
from typing import Any

from agentdb.base.records import Json, Message, ToolCall, Usage
from agentdb.providers.exchange import Request
from agentdb.providers.wire.base import (
    Wire,
    arguments_object,
    count,
    function_tool,
    make_call,
    system_message,
)


class OllamaChat(Wire):
    path = "/api/chat"
    takes_pdfs = False
    settings: Mapping[str, str] = {
        **{name: f"options.{name}" for name in ("temperature", "top_p", "seed", "stop")},
        "reasoning_effort": "think",
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tool_calls: list[ToolCall] = []
        self._thinking = ""

    def _body(self, request: Request, max_output: int) -> Json:
        window = {"num_ctx": self.route.context_window} if self.route.context_window else {}
        body = {
            "model": self.route.model,
            "messages": [*system_message(request), *self._encoded(request.messages)],
            "stream": True,
            "options": {"num_predict": max_output, **window},
            "truncate": False,  # else it drops old messages without a word
            "shift": False,
        }
        if request.tools:
            body["tools"] = [function_tool(tool) for tool in request.tools]
        if request.output_schema:
            body["format"] = request.output_schema
        return body

    def _setting(self, name: str, value: Any) -> Any:
        return False if (name, value) == ("reasoning_effort", "none") else value

    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        encoded: Json = {"role": message.role, "content": message.text}
        if message.role == "tool":
            encoded |= {"tool_name": message.tool, "tool_call_id": message.call_id}
        if message.attachments:
            encoded["images"] = list(map(self._base64, message.attachments))
        if message.tool_calls:
            encoded["tool_calls"] = [
                {"id": c.id, "function": {"name": c.name, "arguments": arguments_object(c)}}
                for c in message.tool_calls
            ]
        return [encoded | (reasoning[0] if reasoning else {})]

    def _read(self, event: Json) -> str:
        message, self.is_ollama = event.get("message") or {}, "created_at" in event
        for call in message.get("tool_calls") or ():
            function = call["function"]
            self._tool_calls.append(
                make_call(call.get("id"), function.get("name"), function.get("arguments"))
            )
            self.generated.append(str(function))
        if thinking := message.get("thinking"):
            self._thinking += thinking
            self._think(thinking)
        if event.get("done"):
            self.finished = True
            self._take_ending(event.get("done_reason"))
            usage = Usage(count(event, "prompt_eval_count"), count(event, "eval_count"))
            if usage.total:
                self.usage, self.usage_is_final = usage, True
        return str(message.get("content") or "")

    def _calls(self) -> list[ToolCall]:
        return self._tool_calls

    def _reasoning(self) -> list[Json]:
        return [{"thinking": self._thinking}] if self._thinking else []
