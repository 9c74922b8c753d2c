"""What the streams of all wire formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from agentdb.base.records import Json
from agentdb.recording.bodies import decoded
from agentdb.redact.fields import each_field

_LINE_END = re.compile(rb"\r?\n")
_STREAMED = ("content", "text", "thinking", "arguments", "partial_json", "reasoning_content")
_LAST_WORD = re.compile(r"\S{12,}$")


class Stream(ABC):
    """`feed` it the bytes of a reply, and `whole` is what an unstreamed one would have been."""

    media_type: ClassVar[str] = "text/event-stream"
    names_events: ClassVar[bool] = False
    last_frame: ClassVar[bytes] = b""

    def __init__(self) -> None:
        self.has_ended = False  # a client may take the reply for complete from here on
        self.error: Json | None = None  # an event that reports one
        self.pieces: list[int] = []  # the length of each piece of its text
        self._reply: Json = {}
        self._rest = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> None:
        *lines, self._rest = _LINE_END.split(self._rest + chunk)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line.startswith(b"{"):  # JSON lines
                self._take_data(line)
            elif not line and self._data:
                data, self._data = b"\n".join(self._data), []
                self._take_data(data.strip())

    def close(self) -> None:
        """The last event may lack its blank line."""
        self.feed(b"\n\n")

    def whole(self) -> Json:
        """Of an unfinished reply, a long last word is left out: it may be half of a key."""
        reply = self._assembled()
        if self.has_ended:
            return reply
        cut: Json = each_field(reply, str, _without_long_last_word)
        return cut

    @classmethod
    def frame(cls, event: Json) -> bytes:
        name = f"event: {event.get('type', 'error')}\n".encode() if cls.names_events else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))

    @classmethod
    @abstractmethod
    def events(cls, reply: Json, request: Json, pieces: Sequence[int]) -> Iterator[Json]:
        """Those that make up a whole reply, but for the ones that end it."""

    @classmethod
    @abstractmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _take(self, event: Json) -> None: ...

    def _assembled(self) -> Json:
        return self._reply

    def _take_data(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.has_ended |= bool(self.last_frame)
            return
        try:
            event = decoded(data)
            if event.get("error") or event.get("type") == "error":
                self.error, self.has_ended = event, True
            else:
                self._take(event)
        except (ValueError, LookupError, TypeError, AttributeError):
            pass  # the client gets it all the same, and may know what to make of it


def _without_long_last_word(name: str, text: str) -> str:
    return _LAST_WORD.sub("", text) if name in _STREAMED else text


def in_pieces(text: str, lengths: Sequence[int]) -> Iterator[str]:
    start = 0
    for length in [*lengths, len(text)]:
        if piece := text[start : start + length]:
            yield piece
        start += length


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def given(fields: Json | None) -> dict[str, Any]:
    return {name: value for name, value in (fields or {}).items() if value is not None}
