"""Split a reply's bytes into events, and what all formats share in assembling those."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from agentdb.base.records import Json, each_string
from agentdb.errors import UsageError
from agentdb.redact.fields import each_field
from agentdb.redact.redactor import without_surrogates
from agentdb.wire.replies import ParsedReply

EVENTS, JSON_LINES, JSON_LIST = "text/event-stream", "application/x-ndjson", "application/json"
NOT_IN_ITS_FORMAT = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_STREAMED = ("content", "text", "thinking", "arguments", "partial_json", "reasoning_content")
_LAST_WORD = re.compile(r"\S{12,}$")


def decoded(data: bytes) -> Any:
    """Parse JSON, even with NaN, bad UTF-8 or half of a surrogate pair. Raises ValueError."""
    try:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return each_string(json.loads(data.decode(errors="replace")), without_surrogates)
    except (RecursionError, UsageError):
        raise ValueError("it is nested too deeply") from None


def starts_a_document(data: bytes) -> bool:
    """Whether it is JSON or HTML, and not server-sent events. Servers mislabel them, so look."""
    return data.lstrip()[:1] in (b"{", b"[", b"<")


class Frame(NamedTuple):
    """An event as it was sent."""

    data: bytes
    name: str = ""  # from its `event:` line


def written(frames: Iterable[Frame], media_type: str) -> bytes:
    if media_type == JSON_LIST:
        return b"[%b]" % b",".join(frame.data for frame in frames)
    if media_type == JSON_LINES:
        return b"".join(frame.data + b"\n" for frame in frames)
    return b"".join(
        b"%bdata: %b\n\n"
        % (f"event: {name}\n".encode() if name else b"", data.replace(b"\n", b"\ndata: "))
        for data, name in frames
    )


class EventReader:
    """Splits bytes into the data of server-sent events, JSON lines, or one whole document."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._after_return = False
        self._data: list[bytes] = []  # the lines of the event under way
        self._name = b""
        self._has_events = False
        self._is_document = False

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        if self._after_return:  # a CRLF may be split between two chunks
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        for piece in chunk.splitlines(keepends=True):
            self._line += piece
            if piece.endswith((b"\n", b"\r")):
                line = bytes(self._line).removeprefix(b"\xef\xbb\xbf").strip()
                self._line.clear()
                if event := self._take_line(line):
                    self._has_events = True
                    yield Frame(event, self._name.decode(errors="replace"))
                if event or not line:
                    self._name = b""

    def close(self) -> Iterator[Frame]:
        """The last event may lack its blank line."""
        yield from self.feed(b"\n\n\n")
        if self._data:
            yield Frame(self._take_data())

    def _take_line(self, line: bytes) -> bytes | None:
        if self._is_document:
            self._data.append(line)
        elif line.startswith(b"data:"):
            self._data.append(line[5:])
        elif line.startswith(b"event:"):
            self._name = line[6:].strip()
        elif not line:
            return self._take_data()
        elif line.startswith(b"{") and (line.endswith(b"}") or self._has_events):
            return line
        elif starts_a_document(line) and not self._has_events:
            self._is_document, self._data = True, [line]
        return None

    def _take_data(self) -> bytes:
        data, self._data = b"\n".join(self._data), []
        return data.strip()


class Delta(NamedTuple):
    """A new piece of what the model writes."""

    kind: Literal["text", "reasoning", "arguments"]
    text: str


class Piece(NamedTuple):
    """Where an event holds a piece of a longer text."""

    event: int  # its position in the stream
    text: Hashable  # the same for all pieces of one text
    holder: Json
    field: str

    @classmethod
    def each(cls, event: int, place: Hashable, holder: Any, *fields: str) -> Iterator["Piece"]:
        """Those of the fields that have text."""
        for field in fields if isinstance(holder, dict) else ():
            if holder.get(field) and isinstance(holder[field], str):
                yield cls(event, (place, field), holder, field)


class Stream(ABC):
    """One reply in one format. `feed` it the bytes, `close` it, and take `whole` or `read`.

    The class methods work on a whole reply: they read it, or turn it back into events.
    """

    media_type: ClassVar[str] = EVENTS
    names_events: ClassVar[bool] = False  # in an `event:` line
    last_frame: ClassVar[bytes] = b""
    marks_its_end: ClassVar[bool] = True  # if not, it may just stop

    def __init__(self) -> None:
        self.error: Json | None = None  # an event that reports one
        self.unreadable: str | None = None  # the first event that was not in the format
        self.frames: list[Frame] = []
        self._reader = EventReader()
        self._deltas: list[Delta] = []
        self._reply: Json = {}
        self._is_complete = False
        self._has_last_frame = False
        self._cost: Any = None

    @property
    def has_ended(self) -> bool:
        """Whether a client may stop reading here. Usage and cost may still follow."""
        return self._is_complete or self._has_last_frame or self.error is not None

    @property
    def texts(self) -> list[str]:
        """The pieces of the reply's text, as they came."""
        return [delta.text for delta in self._deltas if delta.kind == "text"]

    def feed(self, chunk: bytes) -> list[Delta]:
        """Returns what is new. It never raises: see `error` and `unreadable`."""
        return self._take_all(self._reader.feed(chunk))

    def close(self) -> list[Delta]:
        return self._take_all(self._reader.close())

    def whole(self) -> Json:
        """The reply as it would have been unstreamed.

        If it is unfinished, a long last word is left out: it may be half of a key.
        """
        reply = self._assembled()
        if self.has_ended:
            return reply
        try:
            return dict(each_field(reply, str, _without_half_a_key))
        except UsageError:  # it is nested too deeply
            return {}

    def read(self) -> ParsedReply:
        # The event that reports an error may have the usage too.
        reply = self.read_whole(given(self.error) | given(self.whole()))
        reply.error = self.error or reply.error
        reply.unreadable = self.unreadable or reply.unreadable
        reply.is_complete = self.has_ended
        reply.streamed = "".join(delta.text for delta in self._deltas)
        reply.take_cost(self._cost)
        if self.has_ended:  # some servers leave the text out of their last event
            reply.text = "".join(self.texts) or reply.text
        return reply

    @classmethod
    def read_whole(cls, body: Json) -> ParsedReply:
        """If the body is not in the format, the reply has what could be read up to there."""
        reply = ParsedReply(error=body if _is_an_error(body) else None)
        try:
            cls._read(body, reply)
        except NOT_IN_ITS_FORMAT:
            reply.unreadable = msgspec.json.encode(body).decode()
        reply.take_cost(body.get("cost"))
        return reply

    @classmethod
    def frame(cls, event: Json) -> bytes:
        name = str(event.get("type", "error")) if cls.names_events else ""
        return written([Frame(msgspec.json.encode(event), name)], cls.media_type)

    @classmethod
    def error_body(cls, message: str) -> Json:
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
        return {"error": error}

    @classmethod
    @abstractmethod
    def events(cls, reply: Json, pieces: Sequence[int]) -> Iterator[Json]:
        """The events of a reply, short of its `last_events`. Its text is cut to those lengths."""

    @classmethod
    @abstractmethod
    def last_events(cls, reply: Json, request: Json) -> Iterator[Json]:
        """The events that tell a client that the reply is complete."""

    @classmethod
    @abstractmethod
    def pieces_in(cls, events: Sequence[Json]) -> Iterator[Piece]:
        """Each piece of each text that these events bring bit by bit."""

    @property
    def is_from_ollama(self) -> bool:
        """Ollama speaks most formats, and in each it may drop parts of a prompt without a word."""
        return False

    @classmethod
    @abstractmethod
    def _read(cls, body: Json, reply: ParsedReply) -> None:
        """Fill in `reply` from a whole body: the usage first, since that is owed in any case."""

    @abstractmethod
    def _take(self, event: Json) -> None:
        """Add an event to the reply. A server that does not stream sends its body as one."""

    def _assembled(self) -> Json:
        return self._reply

    def _note(self, kind: Literal["text", "reasoning", "arguments"], text: Any) -> None:
        if text and isinstance(text, str):
            self._deltas.append(Delta(kind, text))

    def _take_all(self, frames: Iterator[Frame]) -> list[Delta]:
        known = len(self._deltas)
        for frame in frames:
            self.frames.append(frame)
            if (data := frame.data) == b"[DONE]":
                self._has_last_frame = bool(self.last_frame)
                continue
            try:
                event = decoded(data)
                self._cost = event.get("cost", self._cost)  # OpenCode's, in any of its formats
                if _is_an_error(event):
                    self.error = self.error or event
                else:
                    self._take(event)
            except NOT_IN_ITS_FORMAT:
                self.unreadable = self.unreadable or data.decode(errors="replace")
        return self._deltas[known:]


def _is_an_error(event: Json) -> bool:
    return bool(event.get("error")) or event.get("type") == "error"


def _without_half_a_key(name: str, text: str) -> str:
    return without_long_last_word(text) if name in _STREAMED else text


def without_long_last_word(text: str) -> str:
    return _LAST_WORD.sub("", text)


def append(fields: Json, name: str, piece: str) -> None:
    # With its only reference here, a long text grows in place and is not copied each time.
    text, fields[name] = fields.get(name) or "", None
    text += piece
    fields[name] = text


def in_pieces(text: str, lengths: Sequence[int]) -> Iterator[str]:
    start = 0
    for length in [*lengths, len(text)]:
        if piece := text[start : start + length]:
            yield piece
        start += length


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def given(fields: Json | None) -> Json:
    """The fields that are not null."""
    return {name: value for name, value in (fields or {}).items() if value is not None}
