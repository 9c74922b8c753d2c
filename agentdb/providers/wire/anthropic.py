"""Anthropic's Messages format, with prompt caching."""

import re
from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from agentdb.base.records import PDF, Attached, Json, Message, ToolCall, Usage
from agentdb.host.model_settings import CHOICES
from agentdb.providers.exchange import Request
from agentdb.providers.wire.base import Wire, arguments_object, count, make_call
from agentdb.providers.wire.schemas import anthropic_format

_CACHE = {"cache_control": {"type": "ephemeral"}}
_OLLAMA_ID = re.compile(r"msg_[0-9a-f]{24}")
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


class AnthropicMessages(Wire):
    path = "/messages"
    valid_id = re.compile(r"[\w-]{1,128}", re.ASCII)
    ties_reasoning_to_history = True
    settings: Mapping[str, str] = {
        "temperature": "temperature",
        "top_p": "top_p",
        "stop": "stop_sequences",
        "reasoning_effort": "output_config.effort",
        "tool_choice": "tool_choice",
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks: dict[int, Json] = {}
        self._counts: Json = {}

    def headers(self) -> dict[str, str]:
        key = {"x-api-key": self.route.key} if self.route.key else {}
        return {"anthropic-version": "2023-06-01", **key}  # the version that gateways know too

    def _body(self, request: Request, max_output: int) -> Json:
        # All results of one turn go in one message.
        turns: list[Json] = [
            {"role": role, "content": [block for part in parts for block in part["content"]]}
            for role, parts in groupby(self._encoded(request.messages), itemgetter("role"))
        ]
        # One cache mark covers tools and system prompt; the other moves along with the history.
        turns[-1]["content"][-1] = turns[-1]["content"][-1] | _CACHE
        body: Json = {
            "model": self.route.model,
            "messages": turns,
            "max_tokens": max_output,
            "stream": True,
        }
        if request.system.strip():
            body["system"] = [{"type": "text", "text": request.system, **_CACHE}]
        if request.output_schema and (format := anthropic_format(request.output_schema)):
            body["output_config"] = {"format": format}
        if request.tools:
            body["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in request.tools
            ]
        return body

    def _setting(self, name: str, value: Any) -> Any:
        if name != "tool_choice":
            return value
        if value in CHOICES:
            return {"type": "any" if value == "required" else value}
        return {"type": "tool", "name": value}

    def _encode(self, message: Message, reasoning: list[Json]) -> list[Json]:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = self._content(message, reasoning)
        return [{"role": role, "content": blocks}] if blocks else []

    def _content(self, message: Message, own_blocks: list[Json]) -> list[Json]:
        attached = list(map(self._block, message.attachments))
        text = {"type": "text", "text": message.text}
        if message.role == "tool":
            content = [text, *attached] if attached else message.text
            result = {"tool_use_id": message.call_id, "content": content}
            return [{"type": "tool_result", **result, "is_error": message.is_error}]
        calls: list[Json] = [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(call)}
            for call in message.tool_calls
        ]
        if own_blocks:
            blocks = [calls.pop(0) if b["type"] == "tool_use" else dict(b) for b in own_blocks]
        else:
            blocks = [*attached, text, *calls]
        return [block for block in blocks if block["type"] != "text" or block["text"].strip()]

    def _block(self, item: Attached) -> Json:
        source = {"type": "base64", "media_type": item.media_type, "data": self._base64(item)}
        return {"type": "document" if item.media_type == PDF else "image", "source": source}

    def _read(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                self.is_ollama = bool(_OLLAMA_ID.fullmatch(str(event["message"].get("id"))))
                self._take_usage(event["message"].get("usage"), final=False)
            case "content_block_start":
                self._blocks[event["index"]] = block = dict(event["content_block"])
                return str(block.get("text") or "")
            case "content_block_delta":
                return self._extend(self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._take_usage(event.get("usage"), final=True)
                self._take_stop(event["delta"])
            case "message_stop":
                self.finished = True
            case "message":
                self._blocks = dict(enumerate(event["content"]))
                self._take_usage(event.get("usage"), final=True)
                self._take_stop(event)
                self.finished = True
                return "".join(block.get("text", "") for block in event["content"])
        return ""

    def _extend(self, block: Json, delta: Json) -> str:
        for name in _DELTA_FIELDS:
            if piece := delta.get(name):
                block[name] = (block.get(name) or "") + piece
                if name == "thinking":
                    self._think(piece)
                elif name == "partial_json":
                    self.generated.append(piece)
        return str(delta.get("text") or "")

    def _take_stop(self, ending: Json) -> None:
        if ending.get("stop_reason") == "refusal" and (details := ending.get("stop_details")):
            self._refusal = ": ".join(filter(None, map(details.get, ("category", "explanation"))))
        self._take_ending(ending.get("stop_reason"))
        if self._stop == "length":
            last = self._blocks[max(self._blocks)] if self._blocks else {}
            if last.get("type") == "tool_use":  # what arrived of its input may look complete
                self._blocks.pop(max(self._blocks))

    def _take_usage(self, usage: Json | None, *, final: bool) -> None:
        if not usage:
            return
        # Counts are cumulative: a later one replaces an earlier one.
        self._counts |= {name: value for name, value in usage.items() if value is not None}
        counts = self._counts
        read = count(counts, "cache_read_input_tokens")
        written = count(counts, "cache_creation_input_tokens")
        self.usage_is_final = final
        self.usage = Usage(
            count(counts, "input_tokens") + read + written,
            count(counts, "output_tokens"),
            cached_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=count(counts, "cache_creation", "ephemeral_1h_input_tokens"),
            reasoning_tokens=count(counts, "output_tokens_details", "thinking_tokens"),
        )

    def _calls(self) -> list[ToolCall]:
        return [
            make_call(b.get("id"), b.get("name"), b.get("partial_json") or b.get("input"))
            for b in self._blocks.values()
            if b["type"] == "tool_use"
        ]

    def _reasoning(self) -> list[Json]:
        """All blocks, with a gap for each call: thinking must go back in its place."""
        blocks = list(self._blocks.values())
        if not any(block["type"].endswith("thinking") for block in blocks):
            return []
        return [{"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks]
