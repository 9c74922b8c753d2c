"""OpenAI's Responses format. Our own requests keep no state on the server."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from agentdb.base.records import PDF, Attached, Json, Message, Usage
from agentdb.host.settings import CHOICES
from agentdb.wire.messages import call_in, text_in
from agentdb.wire.replies import WHOLE, ParsedReply, count, ending_of
from agentdb.wire.requests import Builder, Request, arguments_text
from agentdb.wire.schemas import openai_format
from agentdb.wire.streams import Piece, Stream, in_pieces

_OLLAMA_ID = re.compile(r"resp_\d{2,6}")
_ENDINGS = ("completed", "incomplete", "failed")
_CALL_INPUTS = {  # by the item's type: its field, and the name of that field's events
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
_FREE_CALLS = (
    *("mcp_call", "computer_call", "local_shell_call", "apply_patch_call", "tool_search_call"),
)


class ResponsesBuilder(Builder):
    path = "/responses"
    valid_id = re.compile(r"[\w-]{1,64}", re.ASCII)
    settings: Mapping[str, str] = {
        **{name: name for name in ("temperature", "top_p", "tool_choice")},
        "reasoning_effort": "reasoning.effort",
    }

    def _body(self, request: Request, max_output: int) -> Json:
        body: Json = {
            "model": self.recipient.model,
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


class ResponsesStream(Stream):
    names_events = True

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []
        self._open_text: list[str] = []  # of a message that is not done yet

    @property
    def is_from_ollama(self) -> bool:
        return bool(_OLLAMA_ID.fullmatch(str(self._reply.get("id"))))

    def _take(self, event: Json) -> None:
        kind = (event.get("type") or "").removeprefix("response.")
        self._reply |= event.get("response") or {}
        if kind == "output_text.delta":
            self._open_text.append(str(event["delta"]))
            self._note("text", event["delta"])
        elif kind.endswith(".delta"):
            is_thought = kind.startswith("reasoning") and kind.endswith("text.delta")
            self._note("reasoning" if is_thought else "arguments", event.get("delta"))
        elif kind == "output_item.done":
            if event["item"]["type"] == "message":
                self._open_text = []
            self._items.append(event["item"])
        elif kind in _ENDINGS or "output" in event:
            self._reply |= {"status": kind} if kind in _ENDINGS else event
            self._is_complete = True
            if not self.texts:
                self._note("text", self.read_whole(self._assembled()).text)

    def _assembled(self) -> Json:
        """Some servers leave the output out of their last event."""
        items = list(self._items)
        if self._open_text:
            part = {"type": "output_text", "text": "".join(self._open_text), "annotations": []}
            items.append({"type": "message", "id": "msg", "role": "assistant", "content": [part]})
        return self._reply | {"output": self._reply.get("output") or items}

    def read(self) -> ParsedReply:
        reply = super().read()
        if self._items and self.has_ended:  # the last event's copy of them may lack parts
            done = self.read_whole({"output": self._items})
            reply.calls, reply.cut_calls, reply.reasoning = (
                done.calls,
                done.cut_calls,
                done.reasoning,
            )
        return reply

    @classmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        if usage := body.get("usage"):
            reply.usage = Usage(
                count(usage, "input_tokens"),
                count(usage, "output_tokens"),
                cached_tokens=count(usage, "input_tokens_details", "cached_tokens"),
                cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
                reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
            )
            reply.take_bill(body, usage)
        if body.get("status") == "failed":
            reply.error = {"error": body.get("error") or "the response failed"}
        reason = (body.get("incomplete_details") or {}).get("reason")
        reply.ending = ending_of(reason or body.get("status"))
        # Ollama calls a reply complete even if it cut it at the cap.
        is_at_cap = 0 < count(body, "max_output_tokens") <= count(usage, "output_tokens")
        if is_at_cap and reply.ending in WHOLE:
            reply.ending = "max_output_tokens"
        items = body.get("output") or []
        for item in filter(_is_billed, items) if usage else ():
            reply.bill.add(item["type"])
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        reply.text = text_in(parts)
        if refusals := [part["refusal"] for part in parts if part["type"] == "refusal"]:
            reply.refusal = " ".join(refusals)
        for item in (item for item in items if item["type"] in _CALL_INPUTS):
            is_cut = item.get("status") == "incomplete"
            (reply.cut_calls if is_cut else reply.calls).append(call_in(item))
        reply.reasoning = _to_send_back(items)

    @classmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        for number, event in enumerate(events):
            if event.get("type") != "response.audio.delta":  # each is base64 by itself
                place = [
                    v for name, v in event.items() if name == "type" or name.endswith("_index")
                ]
                yield from Piece.each(number, (*place, event.get("item_id")), event, "delta")

    @classmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None}
        events = [_event(kind, response=begun) for kind in ("created", "in_progress")]
        for index, item in enumerate(reply.get("output") or ()):
            events += (event | {"output_index": index} for event in _item_events(item, pieces))
        return (event | {"sequence_number": number} for number, event in enumerate(events))

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        ending = reply["status"] if reply.get("status") in _ENDINGS else "completed"
        number = sum(1 for _ in cls.events(reply, ()))
        yield _event(ending, response=reply, sequence_number=number)


def _is_billed(item: Json) -> bool:
    """Whether it is a call of a tool that the vendor runs, and charges for beside the tokens."""
    if item["type"] == "web_search_call":  # to open a page or look in it is free
        return (item.get("action") or {}).get("type") not in ("open_page", "find", "find_in_page")
    if item["type"] == "shell_call":
        return (item.get("environment") or {}).get("type") == "container_reference"
    return item["type"].endswith("_call") and item["type"] not in (*_CALL_INPUTS, *_FREE_CALLS)


def _to_send_back(items: list[Json]) -> list[Json]:
    """All items: a reasoning item is refused without the one that followed it."""
    thoughts = [item for item in items if item["type"] == "reasoning"]
    usable = thoughts and all(item.get("encrypted_content") for item in thoughts)
    if usable and items[-1]["type"] != "reasoning":
        return items
    if not any(item.get("phase") for item in items):
        return []
    # Without its phase, the model takes its own commentary for a final answer.
    kept = (item for item in items if item["type"] in ("message", "function_call"))
    return list(map(_without_id, kept))


def _without_id(item: Json) -> Json:
    """With its id, the item would be refused for lack of the reasoning that came before it."""
    if item["type"] == "function_call":
        return {"type": "function_call"}
    text = text_in(item["content"])
    return {"type": "message", "role": "assistant", "content": text, "phase": item.get("phase")}


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _item_events(item: Json, pieces: Sequence[int]) -> Iterator[Json]:
    emptied: Json = {name: [] for name in ("content", "summary") if item.get(name)}
    field, name = _CALL_INPUTS.get(item.get("type", ""), ("", ""))
    emptied |= {field: ""} if field else {}
    emptied |= {"status": "in_progress"} if item.get("status") else {}
    yield _event("output_item.added", item=item | emptied)
    place = {"item_id": item.get("id")}
    if field:
        yield _event(f"{name}.delta", **place, delta=item.get(field))
        yield _event(f"{name}.done", **place, name=item.get("name")) | {field: item.get(field)}
    for index, part in enumerate(item.get("summary") or ()):
        events = _part_events(part, "reasoning_summary_part", "reasoning_summary_text", ())
        yield from (event | place | {"summary_index": index} for event in events)
    for index, part in enumerate(item.get("content") or ()):
        events = _part_events(part, "content_part", part["type"], pieces)
        yield from (event | place | {"content_index": index} for event in events)
    yield _event("output_item.done", item=item)


def _part_events(part: Json, holder: str, kind: str, pieces: Sequence[int]) -> Iterator[Json]:
    field = "refusal" if kind == "refusal" else "text"
    text = part.get(field) or ""
    more: Json = {"logprobs": []} if kind == "output_text" else {}
    yield _event(f"{holder}.added", part=part | {field: ""})
    yield from (_event(f"{kind}.delta", delta=piece, **more) for piece in in_pieces(text, pieces))
    yield _event(f"{kind}.done", **more) | {field: text}
    yield _event(f"{holder}.done", part=part)
