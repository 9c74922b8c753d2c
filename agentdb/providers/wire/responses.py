"""OpenAI's Responses format, without state on the server."""

import re

import msgspec

from agentdb.base.records import Json, Message, ToolCall, Usage
from agentdb.providers.exchange import Request
from agentdb.providers.faults import classify
from agentdb.providers.vendors import Route
from agentdb.providers.wire.base import Wire, arguments_text, count, make_call


class Responses(Wire):
    path = "/responses"
    valid_id = re.compile(r"[\w-]{1,64}", re.ASCII)

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self._items: list[Json] = []

    def body(self, request: Request, max_output: int) -> Json:
        body: Json = {
            "model": self.route.model,
            "instructions": request.system,
            "input": [item for pair in self._outgoing(request.messages) for item in _encode(*pair)],
            "max_output_tokens": max_output,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if request.tools:
            body["tools"] = [
                {"type": "function", **msgspec.structs.asdict(tool), "strict": False}
                for tool in request.tools
            ]
        return body

    def _read(self, event: Json) -> str:
        kind = event.get("type") or ""
        if kind == "response.output_text.delta":
            return str(event["delta"])
        if kind.endswith(".delta") and isinstance(event.get("delta"), str):
            self.generated.append(event["delta"])
        elif kind == "response.output_item.done":  # only here is a reasoning item complete
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            return self._finish(event["response"], failed=kind == "response.failed")
        elif "output" in event:
            return self._finish(event, failed=event.get("status") == "failed")
        return ""

    def _finish(self, response: Json, *, failed: bool) -> str:
        if usage := response.get("usage"):
            self.usage_is_final = True
            self.usage = Usage(
                count(usage, "input_tokens"),
                count(usage, "output_tokens"),
                cached_tokens=count(usage, "input_tokens_details", "cached_tokens"),
                cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
                reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
            )
        if failed:
            raise classify({"error": response.get("error") or "the response failed"})
        self.finished = True
        self._items = self._items or response.get("output") or []
        if reason := (response.get("incomplete_details") or {}).get("reason"):
            self._stop = "length"
            if reason == "content_filter":
                self._refusal = "the provider's content filter stopped the reply"
        # Ollama calls a reply complete even if it cut it at the cap.
        if 0 < count(response, "max_output_tokens") <= count(usage, "output_tokens"):
            self._stop = "length"
        parts = [p for item in self._items if item["type"] == "message" for p in item["content"]]
        if refusals := [part["refusal"] for part in parts if part["type"] == "refusal"]:
            self._refusal = " ".join(refusals)
        return "" if self._text else "".join(part.get("text", "") for part in parts)

    def _calls(self) -> list[ToolCall]:
        return [
            make_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in self._items
            if item["type"] == "function_call" and item.get("status") != "incomplete"
        ]

    def _reasoning(self) -> list[Json]:
        """All items: a reasoning item is refused without the one that followed it."""
        thoughts = [item for item in self._items if item["type"] == "reasoning"]
        usable = thoughts and all(item.get("encrypted_content") for item in thoughts)
        return self._items if usable and self._items[-1]["type"] != "reasoning" else []


def _encode(message: Message, own_items: list[Json]) -> list[Json]:
    if message.role == "tool":
        return [
            {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
        ]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": arguments_text(c)}
        for c in message.tool_calls
    ]
    if own_items:
        return [
            item | calls.pop(0) if item["type"] == "function_call" and calls else item
            for item in own_items
        ]
    return [{"role": message.role, "content": message.text}, *calls] if message.text else calls
