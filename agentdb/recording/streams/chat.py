"""Streams of OpenAI's Chat Completions."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from agentdb.base.records import Json
from agentdb.recording.streams.base import Stream, given, in_pieces, without

_SENT_WHOLE = ("id", "role", "type", "name", "format", "channel")  # some servers repeat them


class ChatStream(Stream):
    last_frame = b"data: [DONE]\n\n"

    def __init__(self) -> None:
        super().__init__()
        self._choices: dict[int, Json] = {}

    def _take(self, event: Json) -> None:
        self._reply |= given(without(event, "choices", "obfuscation"))
        for part in event.get("choices") or ():
            index = part.get("index") or 0
            empty = {"index": index, "message": {"role": "assistant", "content": None}}
            choice = self._choices.setdefault(index, empty | {"finish_reason": None})
            delta = part.get("delta") or {}
            _merge(choice["message"], delta)
            _merge(choice, {"logprobs": part.get("logprobs")})
            choice |= given(without(part, "delta", "logprobs"))
            if not index and isinstance(text := delta.get("content"), str) and text:
                self.pieces.append(len(text))
        reasons = [choice["finish_reason"] for choice in self._choices.values()]
        self.has_ended = bool(reasons) and all(reasons)

    def _assembled(self) -> Json:
        choices = [self._choices[index] for index in sorted(self._choices)]
        for choice in choices:
            for call in choice["message"].get("tool_calls") or ():
                call.pop("index", None)
                call.setdefault("type", "function")
        return self._reply | {"object": "chat.completion", "choices": choices}

    @classmethod
    def events(cls, reply: Json, request: Json, pieces: Sequence[int]) -> Iterator[Json]:
        for choice in reply.get("choices") or ():
            message = choice.get("message") or {}
            text, calls = message.get("content"), message.get("tool_calls") or ()
            opening = without(message, "tool_calls")
            deltas = [opening | {"content": ""} if isinstance(text, str) else opening]
            if isinstance(text, str):
                deltas += ({"content": piece} for piece in in_pieces(text, pieces))
            deltas += ({"tool_calls": [{**call, "index": n}]} for n, call in enumerate(calls))
            for delta in deltas:
                part = {"index": choice.get("index", 0), "delta": delta, "finish_reason": None}
                yield _chunk(reply, [part])

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        ends: list[Json] = [
            without(choice, "message") | {"delta": {}} for choice in reply.get("choices") or ()
        ]
        usage = given({"usage": reply.get("usage")})
        if usage and (request.get("stream_options") or {}).get("include_usage"):
            yield from (_chunk(reply, ends), _chunk(reply, []) | usage)
        else:
            yield _chunk(reply, ends) | usage


def _chunk(reply: Json, choices: list[Json]) -> Json:
    return without(reply, "usage") | {"object": "chat.completion.chunk", "choices": choices}


def _merge(so_far: Json, delta: Json) -> None:
    for name, value in given(delta).items():
        old = so_far.get(name)
        if isinstance(value, str) and isinstance(old, str):
            so_far[name] = (old or value) if name in _SENT_WHOLE else old + value
        elif isinstance(value, dict) and isinstance(old, dict):
            _merge(old, value)
        elif isinstance(value, list):
            so_far[name] = items = old if isinstance(old, list) else []
            for item in value:
                if (begun := _continued_by(item, items, name)) is None:
                    items.append(item)
                else:
                    _merge(begun, item)
        else:
            so_far[name] = value


def _continued_by(item: Any, items: list[Any], name: str) -> Json | None:
    """The id counts before the index: servers omit and reuse both."""
    if not isinstance(item, dict) or not (name == "tool_calls" or "index" in item):
        return None
    for earlier in reversed(items):
        if all(item.get(key) in (None, "", earlier.get(key)) for key in ("id", "index", "type")):
            return cast(Json, earlier)
    return None
