"""Ollama's own `/api/chat`, the only one of its formats that can set the context window."""

from agentdb.base.records import Json, Message, ToolCall, Usage
from agentdb.providers.exchange import Request
from agentdb.providers.vendors import Route
from agentdb.providers.wire.base import Wire, arguments_object, count, function_tool, make_call


class OllamaChat(Wire):
    path = "/api/chat"

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self._tool_calls: list[ToolCall] = []
        self._thinking = ""

    def body(self, request: Request, max_output: int) -> Json:
        messages = [_encode(*outgoing) for outgoing in self._outgoing(request.messages)]
        window = {"num_ctx": self.route.context_window} if self.route.context_window else {}
        body = {
            "model": self.route.model,
            "messages": [{"role": "system", "content": request.system}, *messages],
            "stream": True,
            "options": {"num_predict": max_output, **window},
            "truncate": False,  # else it drops old messages without a word
            "shift": False,
        }
        if request.tools:
            body["tools"] = [function_tool(tool) for tool in request.tools]
        return body

    def _read(self, event: Json) -> str:
        message = event.get("message") or {}
        for call in message.get("tool_calls") or ():
            function = call["function"]
            self._tool_calls.append(
                make_call(call.get("id"), function.get("name"), function.get("arguments"))
            )
            self.generated.append(str(function))
        if thinking := message.get("thinking"):
            self._thinking += thinking
            self.generated.append(thinking)
        if event.get("done"):
            self.finished = True
            self._stop = "length" if event.get("done_reason") == "length" else "end"
            usage = Usage(count(event, "prompt_eval_count"), count(event, "eval_count"))
            if usage.total:
                self.usage, self.usage_is_final = usage, True
        return str(message.get("content") or "")

    def _calls(self) -> list[ToolCall]:
        return self._tool_calls

    def _reasoning(self) -> list[Json]:
        return [{"thinking": self._thinking}] if self._thinking else []


def _encode(message: Message, reasoning: list[Json]) -> Json:
    encoded: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        encoded |= {"tool_name": message.tool, "tool_call_id": message.call_id}
    if message.tool_calls:
        encoded["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": arguments_object(call)}}
            for call in message.tool_calls
        ]
    return encoded | (reasoning[0] if reasoning else {})
