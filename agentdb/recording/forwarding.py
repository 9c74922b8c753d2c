"""Pass a request to its upstream and the reply back, and commit the call before its end is seen."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import Literal

from msgspec.structs import replace

from agentdb.base.cancel import Cancel, Cancelled
from agentdb.base.records import Json
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import Asked, decoded, error_body
from agentdb.recording.client import Client, HungUp
from agentdb.recording.program import Program
from agentdb.recording.streams import STREAMS, Stream
from agentdb.recording.upstream_http import BrokeOff, Connections, Response, Unreachable
from agentdb.recording.upstreams import Upstream
from agentdb.redact.redactor import MIN_SECRET_CHARS
from agentdb.redact.values import looks_random

_FOR_ONE_HOP = frozenset(
    (
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("proxy-authorization", "proxy-connection", "host", "content-length", "accept-encoding"),
    )
)
_STORED_HEADERS = ("x-should-retry", "retry-after", "retry-after-ms")
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Forwarding:
    """Of one request."""

    def __init__(
        self, program: Program, connections: Connections, client: Client, upstream: Upstream
    ) -> None:
        self.cancel = Cancel()
        self._program = program
        self._connections = connections
        self._client = client
        self._upstream = upstream
        self._stream: Stream | None = None
        self._held = b""  # what the client gets once the call is committed
        self._headers: list[tuple[str, str]] = []

    def pass_through(self, path: str, body: bytes) -> None:
        try:
            with self._request(path, body) as response:
                if not response.has_body:
                    self._client.respond(response.status, _headers_of(response), b"")
                    return
                self._client.begin(response.status, _headers_of(response))
                for chunk in response.chunks():
                    self._client.send(chunk)
                self._client.send(b"", is_last=True)
        except Unreachable as error:
            self._client.respond_with_json(502, self._unreachable(None, error))
        except (BrokeOff, Cancelled):
            self._client.drop()

    def record(self, asked: Asked, path: str, body: bytes) -> None:
        since = time.perf_counter()
        with self._program.paying_for(self._upstream, asked):
            reply, delivery = self._exchange(asked, path, body)
            self._program.add_exchange(self._upstream, asked, reply, delivery, since)
        if delivery.cut in ("client", "upstream"):
            self._client.drop()
        elif self._stream:
            self._client.send(self._held, is_last=True)
        elif self._headers or self._held:
            self._client.respond(delivery.status, self._headers, self._held)
        else:
            self._client.respond_with_json(delivery.status, reply)

    def _exchange(self, asked: Asked, path: str, body: bytes) -> tuple[Json, Delivery]:
        delivery = Delivery()
        cut: Literal["client", "upstream"] | None = None
        try:
            with self._request(path, body) as response:
                self._headers = _headers_of(response)
                kept = {name: value for name, value in self._headers if name in _STORED_HEADERS}
                delivery = Delivery(response.status, kept)
                self._receive(asked, response)
                self.cancel.check()  # a reply that we broke off may seem to just end
        except Unreachable as error:
            return self._unreachable(asked.api, error), Delivery(502)
        except (Cancelled, HungUp):
            cut = "client"
        except BrokeOff as error:
            cut = "upstream"
            self._program.host.notice_once(f"The upstream's reply broke off: {error}.")
        if self._stream:
            return self._streamed(self._stream, replace(delivery, cut=cut))
        if cut or self._client.has_hung_up():
            delivery = replace(delivery, cut=cut or "client")
        stored = self._held
        for key in self._keys() if delivery.status >= 400 else ():  # an error may quote it
            stored = stored.replace(key.encode(), b"[the API key]")
        with suppress(ValueError):
            if isinstance(reply := decoded(stored), dict):
                return reply, delivery
        return {}, replace(delivery, text=None if cut else stored.decode(errors="replace"))

    def _streamed(self, stream: Stream, delivery: Delivery) -> tuple[Json, Delivery]:
        stream.close()
        if stream.has_ended and delivery.cut != "client":  # at most its farewell was lost
            return stream.whole(), replace(delivery, cut=None, error=stream.error)
        cut = delivery.cut or "unfinished"
        return stream.whole(), replace(delivery, cut=cut, pieces=tuple(stream.pieces))

    def _receive(self, asked: Asked, response: Response) -> None:
        chunks = _limited(response, self._program.host.config.limits.reply_bytes)
        first = next(chunks, b"")
        # Servers mislabel their replies, so look.
        is_whole = first.lstrip()[:1] in (b"{", b"[", b"<", b"")
        has_lines = asked.api == "ollama" and asked.wants_a_stream
        if not (response.status < 300 and asked.api in STREAMS) or (is_whole and not has_lines):
            self._held = first + b"".join(chunks)
            return
        self._stream = stream = STREAMS[asked.api]()
        self._client.begin(response.status, self._headers)
        for chunk in chain([first], chunks):
            stream.feed(chunk)
            self._held += chunk
            if not stream.has_ended:
                self._client.send(self._held)
                self._held = b""

    def _request(self, path: str, body: bytes) -> AbstractContextManager[Response]:
        given = self._client.headers
        for key in self._keys():  # a stand-in such as "anything" is a word in others' text too
            if key not in self._program.host.redactor.secrets and looks_random(key):
                self._program.vault.add_key(key)
        headers = {name: value for name, value in given.items() if name not in _FOR_ONE_HOP}
        method, url = self._client.method, self._upstream.address_of(path)
        return self._connections.request(method, url, headers, body, self.cancel)

    def _keys(self) -> list[str]:
        given = self._client.headers
        keys = (given[name].rpartition(" ")[2] for name in _KEY_HEADERS if name in given)
        return [key for key in keys if len(key) >= MIN_SECRET_CHARS]

    def _unreachable(self, api: str | None, error: Exception) -> Json:
        host = self._program.host
        message = self._program.vault.text(f"Cannot connect to {self._upstream.url} ({error}).")
        host.notice_once(message)
        return error_body(api, message)


def _limited(response: Response, most: int) -> Iterator[bytes]:
    size = 0
    for chunk in response.chunks():
        if (size := size + len(chunk)) > most:
            raise BrokeOff(f"it is over the limit of {most:,} bytes (limits.replyBytes)")
        yield chunk


def _headers_of(response: Response) -> list[tuple[str, str]]:
    """For its body as we pass it on, which is decoded."""
    pairs = response.headers
    return [pair for pair in pairs if pair[0] not in _FOR_ONE_HOP and pair[0] != "content-encoding"]
