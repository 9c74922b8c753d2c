"""Streams of OpenAI's Responses."""

from collections.abc import Iterator, Sequence

from agentdb.base.records import Json
from agentdb.recording.streams.base import Stream, in_pieces

_ENDINGS = ("completed", "incomplete", "failed")
_CALL_INPUTS = {  # by the item's type: its field, and the name of that field's events
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class ResponsesStream(Stream):
    names_events = True

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []
        self._text: list[str] = []  # of a message that is not done yet

    def _take(self, event: Json) -> None:
        kind = event["type"].removeprefix("response.")
        self._reply |= event.get("response") or {}
        if kind == "output_text.delta":
            self._text.append(event["delta"])
            self.pieces.append(len(event["delta"]))
        elif kind == "output_item.done":
            self._items.append(event["item"])
            self._text = [] if event["item"]["type"] == "message" else self._text
        elif kind in _ENDINGS:
            self._reply["status"], self.has_ended = kind, True

    def _assembled(self) -> Json:
        """Some servers leave the output out of their last event."""
        items = list(self._items)
        if self._text:
            part = {"type": "output_text", "text": "".join(self._text), "annotations": []}
            items.append({"type": "message", "id": "msg", "role": "assistant", "content": [part]})
        return self._reply | {"output": self._reply.get("output") or items}

    @classmethod
    def events(cls, reply: Json, request: Json, pieces: Sequence[int]) -> Iterator[Json]:
        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None}
        events = [_event(kind, response=begun) for kind in ("created", "in_progress")]
        for index, item in enumerate(reply.get("output") or ()):
            events += (event | {"output_index": index} for event in _of_item(item, pieces))
        return (event | {"sequence_number": number} for number, event in enumerate(events))

    @classmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        ending = reply["status"] if reply.get("status") in _ENDINGS else "completed"
        number = sum(1 for _ in cls.events(reply, request, ()))
        yield _event(ending, response=reply, sequence_number=number)


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _of_item(item: Json, pieces: Sequence[int]) -> Iterator[Json]:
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
        events = _of_part(part, "reasoning_summary_part", "reasoning_summary_text", ())
        yield from (event | place | {"summary_index": index} for event in events)
    for index, part in enumerate(item.get("content") or ()):
        events = _of_part(part, "content_part", part["type"], pieces)
        yield from (event | place | {"content_index": index} for event in events)
    yield _event("output_item.done", item=item)


def _of_part(part: Json, holder: str, kind: str, pieces: Sequence[int]) -> Iterator[Json]:
    field = "refusal" if kind == "refusal" else "text"
    text = part.get(field) or ""
    more: Json = {"logprobs": []} if kind == "output_text" else {}
    yield _event(f"{holder}.added", part=part | {field: ""})
    yield from (_event(f"{kind}.delta", delta=piece, **more) for piece in in_pieces(text, pieces))
    yield _event(f"{kind}.done", **more) | {field: text}
    yield _event(f"{holder}.done", part=part)
