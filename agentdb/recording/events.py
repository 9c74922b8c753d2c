"""Keep a stream as the events that were sent, and give those back.

The pieces of each text are joined in the first of its events, so that redaction and erasure see
the whole text. What the reply or an earlier event holds already is a reference to that.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Json
from agentdb.journal.kinds.steps import SentEvent
from agentdb.recording.bodies import storable
from agentdb.wire.streams import (
    NOT_IN_ITS_FORMAT,
    Frame,
    Piece,
    Stream,
    decoded,
    in_pieces,
    without,
    without_long_last_word,
)

_SAME, _AS_JSON = "$=", "$~"
_LIKE_A_MARK = re.compile(r"\$+[=~]")
_WORTH_A_MARK = 40  # bytes
# These change from piece to piece, and a later event has the last word on them.
_RUNNING = ("sequence_number", "obfuscation", "created", "created_at", "usage", "usageMetadata")
_SPELLING = ("logprobs", "logprobsResult")
_A_TOKENS_ODDS = re.compile(rb'"(?:logprob|logProbability|token_logprobs)":')


def joined(form: type[Stream], frames: Sequence[Frame], *, is_cut: bool) -> list[SentEvent]:
    """A cut stream keeps its cuts, since a program may have hung up after so many pieces."""
    events = list(map(_event_in, frames))
    if is_cut and events and events[-1].data is None:  # it may be half of an event
        events.pop()
    data = [event.data or {} for event in events]
    texts: dict[str, list[tuple[Piece, str]]] = defaultdict(list)
    for piece in _pieces_in(form, data):
        texts[repr(piece.text)].append((piece, piece.holder[piece.field]))
        piece.holder[piece.field] = ""
    rests = [msgspec.json.encode(without(event, *_RUNNING)) for event in data]
    emptied: set[int] = set()
    last = max((number for number, event in enumerate(data) if event), default=0)
    needed = set() if is_cut else {last}
    for pieces in texts.values():
        first, text = pieces[0][0], "".join(text for _, text in pieces)
        first.holder[first.field] = without_long_last_word(text) if is_cut else text
        emptied.update(piece.event for piece, _ in pieces)
        # Of the events that differ in nothing but their text, the first stands for all.
        needed.update({rests[piece.event]: piece.event for piece, _ in reversed(pieces)}.values())
        if is_cut and any(rests[piece.event] == rests[first.event] for piece, _ in pieces[1:]):
            cuts = tuple(len(text) for _, text in pieces)
            events[first.event] = replace(events[first.event], cuts=cuts)
    return [event for n, event in enumerate(events) if n in needed or n not in emptied]


def shortened(events: Sequence[SentEvent], reply: Json) -> tuple[SentEvent, ...]:
    """Values are numbered as they end, from the reply on. A reference has no number."""
    numbers = count()
    marks: dict[bytes, Json] = {}

    def walk(value: Any, may_refer: bool, name: str = "") -> Any:
        encoded, result = msgspec.json.encode(value), value
        if may_refer and encoded in marks:
            return marks[encoded]
        if isinstance(value, list):
            result = [walk(item, may_refer) for item in value]
        elif isinstance(value, dict):
            result = {
                f"${key}" if _LIKE_A_MARK.fullmatch(key) else key: walk(item, may_refer, key)
                for key, item in value.items()
            }
        number = next(numbers)
        if len(encoded) >= _WORTH_A_MARK:
            marks[encoded] = {_SAME: number}
            if name == "input" and isinstance(value, dict):  # Anthropic streams it as text
                marks[msgspec.json.encode(_as_json(value))] = {_AS_JSON: number}
        return result

    walk(reply, may_refer=False)
    return tuple(replace(event, data=walk(event.data, may_refer=True)) for event in events)


def frames_of(form: type[Stream], events: Sequence[SentEvent], reply: Json) -> Iterator[Frame]:
    """The way back from `joined` and `shortened`."""
    known: list[Any] = []

    def walk(value: Any, may_refer: bool) -> Any:
        if isinstance(value, list):
            value = [walk(item, may_refer) for item in value]
        elif isinstance(value, dict):
            if may_refer and _SAME in value:
                return known[value[_SAME]]
            if may_refer and _AS_JSON in value:
                return _as_json(known[value[_AS_JSON]])
            value = {
                key[1:] if _LIKE_A_MARK.fullmatch(key) else key: walk(item, may_refer)
                for key, item in value.items()
            }
        known.append(value)
        return value

    walk(reply, may_refer=False)
    for event in events:
        data = msgspec.json.encode(walk(event.data, may_refer=True))
        if event.text is not None:
            data = event.text.encode()
        for part in _cut(form, data, event.cuts) if event.cuts else [data]:
            yield Frame(part, event.name)


def may_spell(value: Any) -> bool:
    """Whether it has the log probabilities of some tokens."""
    return bool(_A_TOKENS_ODDS.search(msgspec.json.encode(value)))


def without_spelling(value: Any) -> Any:
    """Log probabilities spell out the text, in pieces that redaction cannot recognise."""
    if isinstance(value, list):
        return list(map(without_spelling, value))
    if not isinstance(value, dict):
        return value
    return {
        key: ([] if isinstance(item, list) else None)
        if key in _SPELLING
        else without_spelling(item)
        for key, item in value.items()
    }


def _event_in(frame: Frame) -> SentEvent:
    with suppress(ValueError):
        if isinstance(data := storable(frame.data), dict):
            return SentEvent(data, frame.name)
    return SentEvent(None, frame.name, frame.data.decode(errors="replace"))


def _pieces_in(form: type[Stream], events: Sequence[Json]) -> list[Piece]:
    """An event that is not in the format is passed over, and kept as it is."""
    events = list(events)
    try:
        return list(form.pieces_in(events))
    except NOT_IN_ITS_FORMAT:
        for number, event in enumerate(events):
            try:
                list(form.pieces_in([event]))
            except NOT_IN_ITS_FORMAT:
                events[number] = {}
    with suppress(*NOT_IN_ITS_FORMAT):
        return list(form.pieces_in(events))
    return []


def _cut(form: type[Stream], data: bytes, lengths: Sequence[int]) -> Iterator[bytes]:
    pieces = _pieces_in(form, [event := decoded(data)])
    if len(pieces) != 1:
        yield data
        return
    _, _, holder, field = pieces[0]
    for text in in_pieces(holder[field], lengths):
        holder[field] = text
        yield msgspec.json.encode(event)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
