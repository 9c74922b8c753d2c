"""OpenAI's Responses format, without state on the server."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from agentdb.base.records import PDF, Attached, Json, Message, ToolCall, Usage
from agentdb.host.model_settings import CHOICES
from agentdb.providers.exchange import Request
from agentdb.providers.faults import classify
from agentdb.providers.wire.base import Wire, arguments_text, count, make_call
from agentdb.providers.wire.schemas import openai_format

_OLLAMA_ID = re.compile(r"resp_\d{2,6}")


class Responses(Wire):
    path = "/responses"
    valid_id = re.compile(r"[\w-]{1,64}", re.ASCII)
    settings: Mapping[str, str] = {
        **{name: name for name in ("temperature", "top_p", "tool_choice")},
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._items: list[Json] = []

    def _body(self, request: Request, max_output: int) -> Json:
        body: Json = {
            "model": self.route.model,
            "instructions": request.system,
            "input": self._encoded(request.messages),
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
        if request.output_schema and (format := openai_format(request.output_schema)):
            body["text"] = {"format": {"type": "json_schema", **format}}
        return body

    def _setting(self, name: str, value: Any) -> Any:
        if name == "tool_choice" and value not in CHOICES:
            return {"type": "function", "name": value}
        return value

    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        content: str | list[Json] = message.text
        if message.attachments:
            text = [{"type": "input_text", "text": message.text}] if message.text else []
            content = [*text, *map(self._part, message.attachments)]
        if message.role == "tool":
            return [{"type": "function_call_output", "call_id": message.call_id, "output": content}]
        calls = [
            {
                "type": "function_call",
                "call_id": c.id,
                "name": c.name,
                "arguments": arguments_text(c),
            }
            for c in message.tool_calls
        ]
        if reasoning:
            return [
                item | calls.pop(0) if item["type"] == "function_call" and calls else item
                for item in reasoning
            ]
        return [{"role": message.role, "content": content}, *calls] if content else calls

    def _part(self, item: Attached) -> Json:
        url = self._data_url(item)
        if item.media_type == PDF:
            return {"type": "input_file", "filename": item.name or "document.pdf", "file_data": url}
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    def _read(self, event: Json) -> str:
        kind = event.get("type") or ""
        if kind == "response.created":
            self.is_ollama = bool(_OLLAMA_ID.fullmatch(str(event["response"].get("id"))))
        if kind == "response.output_text.delta":
            return str(event["delta"])
        if kind.startswith("response.reasoning") and kind.endswith("text.delta"):
            self._think(str(event["delta"]))
        elif kind.endswith(".delta") and isinstance(event.get("delta"), str):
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
        reason = (response.get("incomplete_details") or {}).get("reason")
        self._take_ending(reason or response.get("status"))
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
        if usable and self._items[-1]["type"] != "reasoning":
            return self._items
        if not any(item.get("phase") for item in self._items):
            return []
        # Without its phase, the model takes its own commentary for a final answer.
        kept = (item for item in self._items if item["type"] in ("message", "function_call"))
        return list(map(_without_id, kept))


def _without_id(item: Json) -> Json:
    """With one, it would be refused for lack of the reasoning that came before it."""
    if item["type"] == "function_call":
        return {"type": "function_call"}
    text = "".join(part.get("text", "") for part in item["content"])
    return {"type": "message", "role": "assistant", "content": text, "phase": item.get("phase")}
