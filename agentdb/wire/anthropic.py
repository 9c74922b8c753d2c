"""Anthropic's Messages format, with prompt caching."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from agentdb.base.records import PDF, Attached, Json, Message, Usage
from agentdb.host.settings import CHOICES
from agentdb.wire.messages import call_in, text_in
from agentdb.wire.replies import ParsedReply, count, ending_of
from agentdb.wire.requests import Builder, Request, arguments_object
from agentdb.wire.schemas import anthropic_format
from agentdb.wire.streams import Piece, Stream, append, given, in_pieces, without

_CACHE = {"cache_control": {"type": "ephemeral"}}
_OLLAMA_ID = re.compile(r"msg_[0-9a-f]{24}")
_COUNTED_APART = ("compaction", "advisor_message")  # iterations that the totals leave out
_ENDING = ("stop_reason", "stop_sequence")


class AnthropicBuilder(Builder):
    path = "/messages"
    valid_id = re.compile(r"[\w-]{1,128}", re.ASCII)
    settings: Mapping[str, str] = {
        "temperature": "temperature",
        "top_p": "top_p",
        "stop": "stop_sequences",
        "reasoning_effort": "output_config.effort",
        "tool_choice": "tool_choice",
    }

    @staticmethod
    def headers(key: str | None) -> dict[str, str]:
        version = {"anthropic-version": "2023-06-01"}  # the one that gateways know too
        return version | ({"x-api-key": key} if key else {})

    def _body(self, request: Request, max_output: int) -> Json:
        # All results of one turn go in one message.
        turns: list[Json] = [
            {"role": role, "content": [block for part in parts for block in part["content"]]}
            for role, parts in groupby(self._encoded(request.messages), itemgetter("role"))
        ]
        # One cache mark covers tools and system prompt; the other moves along with the history.
        turns[-1]["content"][-1] = turns[-1]["content"][-1] | _CACHE
        body: Json = {
            "model": self.recipient.model,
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


class AnthropicStream(Stream):
    names_events = True

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, Json] = {}
        self._has_final_usage = False

    @property
    def is_from_ollama(self) -> bool:
        return bool(_OLLAMA_ID.fullmatch(str(self._reply.get("id"))))

    def _take(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._reply = dict(event["message"])
            case "content_block_start":
                self._blocks[event["index"]] = block = dict(event["content_block"])
                self._note("text", block.get("text"))
            case "content_block_delta":
                self._extend(self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._reply |= event["delta"] | without(event, "type", "delta", "usage")
                # Counts are cumulative: a later one replaces an earlier one.
                self._reply["usage"] = given(self._reply.get("usage")) | given(event.get("usage"))
                self._has_final_usage |= bool(event.get("usage"))
                self._is_complete = bool(self._reply.get("stop_reason"))
            case "message_stop":
                self._is_complete = True
            case "message":
                self._reply, self._blocks = event, dict(enumerate(map(dict, event["content"])))
                self._is_complete = self._has_final_usage = True
                self._note("text", text_in(event["content"]))

    def _extend(self, block: Json, delta: Json) -> None:
        for name, piece in given(without(delta, "type")).items():
            if name == "citation":
                block["citations"] = [*(block.get("citations") or ()), piece]
            elif isinstance(piece, str):
                append(block, name, piece)
            else:
                block[name] = piece
        self._note("text", delta.get("text"))
        self._note("reasoning", delta.get("thinking"))
        self._note("arguments", delta.get("partial_json"))

    def _assembled(self) -> Json:
        content = list(map(_with_input_parsed, self._blocks.values()))
        return {"type": "message", **self._reply, "content": content}

    def read(self) -> ParsedReply:
        reply = super().read()
        reply.usage_is_final = self._has_final_usage
        return reply

    @classmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        if usage := body.get("usage"):
            reply.usage = _usage_in(usage)
            reply.take_bill(body, without(usage, "iterations"))
            for each in usage.get("iterations") or ():
                if each.get("type") in _COUNTED_APART:
                    model = each.get("model")
                    reply.bill.passes.append((str(model) if model else None, _usage_in(each)))
                elif each.get("type") != "message":
                    reply.bill.add("iterations")
        if body.get("container"):  # code ran in it, which is billed by the hour
            reply.bill.add("container")
        blocks = body.get("content") or []
        reply.text, reply.ending = text_in(blocks), ending_of(body.get("stop_reason"))
        reply.calls = [call_in(block) for block in blocks if block["type"] == "tool_use"]
        if reply.stop == "length" and blocks and blocks[-1]["type"] == "tool_use":
            reply.cut_calls = [reply.calls.pop()]
        if reply.ending == "refusal" and (details := body.get("stop_details")):
            reply.refusal = ": ".join(filter(None, map(details.get, ("category", "explanation"))))
        if any(block["type"].endswith("thinking") for block in blocks):
            # All blocks, with a gap for each call: thinking must go back in its place.
            reply.reasoning = [
                {"type": "tool_use"} if b["type"] == "tool_use" else b for b in blocks
            ]
            reply.reasoning_is_tied = True

    @classmethod
    def error_body(cls, message: str) -> Json:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    @classmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        for number, event in enumerate(events):
            holder, index = event.get("delta") or event.get("content_block"), event.get("index")
            yield from Piece.each(number, index, holder, "text", "thinking", "partial_json")

    @classmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        yield {"type": "message_start", "message": reply | dict.fromkeys(_ENDING) | {"content": []}}
        for index, block in enumerate(reply.get("content") or ()):
            empty, deltas = _taken_apart(block, pieces)
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        delta = {name: reply.get(name) for name in _ENDING}
        yield {"type": "message_delta", "delta": delta, "usage": reply.get("usage") or {}}
        yield {"type": "message_stop"}


def _usage_in(usage: Json) -> Usage:
    read = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    return Usage(
        count(usage, "input_tokens") + read + written,
        count(usage, "output_tokens"),
        cached_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
        reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
    )


def _with_input_parsed(block: Json) -> Json:
    """An input that is no JSON object, as when it was cut, stays text in `partial_json`."""
    if "partial_json" not in block:
        return block
    rest = without(block, "partial_json")
    arguments = call_in(block if block["partial_json"] else rest).arguments
    return rest | {"input": arguments} if isinstance(arguments, dict) else block


def _taken_apart(block: Json, pieces: Sequence[int]) -> tuple[Json, list[Json]]:
    """How the block starts, and its deltas."""
    if block.get("type") == "text":
        deltas = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or ()]
        deltas += ({"type": "text_delta", "text": t} for t in in_pieces(block["text"], pieces))
        return without(block, "citations") | {"text": ""}, deltas
    if block.get("type") == "thinking":
        names = [name for name in ("thinking", "signature") if block.get(name)]
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
        return block | dict.fromkeys(names, ""), deltas
    if "input" in block:
        text = block.get("partial_json") or msgspec.json.encode(block["input"]).decode()
        deltas = [{"type": "input_json_delta", "partial_json": text}]
        return without(block, "partial_json") | {"input": {}}, deltas
    return block, []
