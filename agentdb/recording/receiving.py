"""Take in an upstream's reply, and pass on what the program may see before the call is saved."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import httpx
import msgspec
from msgspec.structs import replace

from agentdb.base.records import nested_too_deeply
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import ProgramRequest, as_text, storable
from agentdb.recording.client import Client, Headers
from agentdb.recording.events import joined
from agentdb.recording.writer import Received
from agentdb.wire.formats import APIS, OTHER
from agentdb.wire.replies import ParsedReply
from agentdb.wire.streams import (
    EVENTS,
    JSON_LINES,
    JSON_LIST,
    Frame,
    Stream,
    starts_a_document,
    written,
)


class Receiver:
    def __init__(self, client: Client, request: ProgramRequest) -> None:
        self.stream: Stream | None = None
        self.held = b""  # what the client gets once the call is committed
        self.added_usage = False  # the relay has asked for it, and the program has not
        self._client = client
        self._request = request
        self._form = APIS[request.api].stream
        self._media_type = ""
        self._frames_sent = 0

    def receive(self, response: httpx.Response, chunks: Iterator[bytes], headers: Headers) -> None:
        first = b""
        while not first.strip() and (chunk := next(chunks, None)):  # some send blanks as they wait
            first += chunk
        self._media_type = response.headers.get("content-type", "")
        if not (response.is_success and (media_type := self._kind_of_stream(first))):
            self.held = first + b"".join(chunks)
            return
        self._media_type = media_type
        self.stream = stream = self._form()
        self._client.begin(response.status_code, headers)
        for chunk in chain([first], chunks):
            stream.feed(chunk)
            self.held += chunk
            if not stream.has_ended:
                if self.added_usage:  # only whole events go out, as the last ones will be changed
                    self.held = written(stream.frames[self._frames_sent :], EVENTS)
                self._client.send(self.held)
                self.held, self._frames_sent = b"", len(stream.frames)

    def streamed(self, stream: Stream, delivery: Delivery) -> Received:
        stream.close()
        frames = stream.frames
        if self.added_usage:
            last = _with_usage_moved(frames[self._frames_sent :])
            frames, self.held = frames[: self._frames_sent] + last, written(last, EVENTS)
        has_ended = stream.has_ended or not (stream.marks_its_end or delivery.cut)
        if has_ended and delivery.cut != "client":  # at most its farewell was lost
            delivery = replace(delivery, cut=None, error=stream.error)
        else:
            frames = frames[: self._frames_sent] if stream.has_ended else frames
            delivery = replace(delivery, cut=delivery.cut or "unfinished")
        events = joined(self._form, frames, is_cut=bool(delivery.cut))
        delivery = replace(delivery, events=tuple(events), media_type=self._media_type)
        whole = stream.whole()
        return Received({} if nested_too_deeply(whole) else whole, stream.read(), delivery)

    def whole(self, body: bytes, delivery: Delivery) -> Received:
        is_good = delivery.status < 300
        with suppress(ValueError):
            if isinstance(value := storable(body), dict) and not self._is_a_download:
                parsed = self._form.read_whole(value) if is_good else ParsedReply()
                return Received(value, parsed, delivery)
            if isinstance(value, list) and is_good and self._request.wants_a_stream:
                stream, self._media_type = self._form(), JSON_LIST  # Gemini's, without `alt=sse`
                stream.feed(written(map(Frame, map(msgspec.json.encode, value)), EVENTS))
                return self.streamed(stream, delivery)
        if not delivery.cut:
            text, is_binary = as_text(body)
            media_type = self._media_type or None
            delivery = replace(delivery, text=text, is_binary=is_binary, media_type=media_type)
        return Received({}, ParsedReply(), delivery)

    @property
    def _is_a_download(self) -> bool:
        """A file must come back byte for byte, even if it happens to be JSON."""
        path = self._request.path.partition("?")[0]
        return self._request.api == OTHER and path.endswith(("/content", "/results", ":download"))

    def _kind_of_stream(self, first: bytes) -> str | None:
        """Its media type. Servers mislabel the streams of the formats that we know."""
        if self._request.api == OTHER:
            found = (kind for kind in (EVENTS, JSON_LINES) if self._media_type.startswith(kind))
            return None if self._is_a_download else next(found, None)
        if self._form.media_type == JSON_LINES and self._request.wants_a_stream:
            return JSON_LINES
        has_events = first.strip() and not starts_a_document(first)
        return EVENTS if has_events and self._request.api != "embeddings" else None


def _with_usage_moved(frames: list[Frame]) -> list[Frame]:
    """Into the chunk before it: a program that has not asked expects a choice in every chunk."""
    for number in range(1, len(frames)):
        with suppress(ValueError, AttributeError, TypeError):
            before, chunk = (storable(frame.data) for frame in frames[number - 1 : number + 1])
            if chunk.get("usage") and not chunk.get("choices"):
                both = Frame(msgspec.json.encode(before | {"usage": chunk["usage"]}))
                return [*frames[: number - 1], both, *frames[number + 1 :]]
    return frames
