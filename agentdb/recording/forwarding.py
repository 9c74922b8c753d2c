"""Pass a request to its upstream and the reply back, and commit the call before its end is seen."""

import time
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import Literal

import httpx
from msgspec.structs import replace

from agentdb.base.cancel import Cancel, Cancelled
from agentdb.base.http import UNREACHABLE, ConnectionPool, TooLargeError, limited
from agentdb.base.records import Json
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import ProgramRequest
from agentdb.recording.client import Client, HungUp
from agentdb.recording.program import Program
from agentdb.recording.upstreams import Upstream
from agentdb.recording.writer import Received
from agentdb.redact.redactor import MIN_SECRET_CHARS
from agentdb.redact.values import looks_random
from agentdb.wire.formats import FORMATS, error_body, read_reply
from agentdb.wire.replies import ParsedReply
from agentdb.wire.streams import Stream, decoded, starts_a_document

_NOT_SENT = (*UNREACHABLE, httpx.InvalidURL)
_FOR_ONE_HOP = frozenset(
    (
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("proxy-authorization", "proxy-connection", "host", "content-length", "accept-encoding"),
    )
)
_STORED_HEADERS = ("x-should-retry", "retry-after", "retry-after-ms")
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Forwarding:
    """Passes one request to the upstream, and records its reply."""

    def __init__(
        self, program: Program, pool: ConnectionPool, client: Client, upstream: Upstream
    ) -> None:
        self.cancel = Cancel()
        self._program = program
        self._pool = pool
        self._client = client
        self._upstream = upstream
        self._stream: Stream | None = None
        self._held = b""  # what the client gets once the call is committed
        self._headers: list[tuple[str, str]] = []

    def pass_through(self, path: str, body: bytes) -> None:
        """For a request that is no call of a model, and so is not recorded."""
        try:
            with self._request(path, body) as response:
                if self._client.method == "HEAD" or response.status_code in (204, 304):
                    self._client.respond(response.status_code, _headers_of(response), b"")
                    return
                self._client.begin(response.status_code, _headers_of(response))
                for chunk in response.iter_bytes():
                    self._client.send(chunk)
                self._client.send(b"", is_last=True)
        except _NOT_SENT as error:
            self._client.respond_with_json(502, self._unreachable(None, error))
        except (httpx.HTTPError, Cancelled):
            self._client.drop()

    def record(self, request: ProgramRequest, path: str, body: bytes) -> None:
        since = time.perf_counter()
        with self._program.paying_for(self._upstream, request):
            received = self._exchange(request, path, body)
            self._program.add_exchange(self._upstream, request, received, since)
        delivery = received.delivery
        if delivery.cut in ("client", "upstream"):
            self._client.drop()
        elif self._stream:
            self._client.send(self._held, is_last=True)
        elif self._headers or self._held:
            self._client.respond(delivery.status, self._headers, self._held)
        else:
            self._client.respond_with_json(delivery.status, received.body)

    def _exchange(self, request: ProgramRequest, path: str, body: bytes) -> Received:
        delivery = Delivery()
        cut: Literal["client", "upstream"] | None = None
        try:
            with self._request(path, body) as response:
                self._headers = _headers_of(response)
                kept = {name: value for name, value in self._headers if name in _STORED_HEADERS}
                delivery = Delivery(response.status_code, kept)
                self._receive(request, response)
                self.cancel.check()  # a reply that we broke off may seem to just end
        except _NOT_SENT as error:
            return Received(self._unreachable(request.api, error), ParsedReply(), Delivery(502))
        except (Cancelled, HungUp):
            cut = "client"
        except httpx.HTTPError as error:
            cut = "upstream"
            setting = " (limits.replyBytes)" if isinstance(error, TooLargeError) else ""
            self._program.host.notice_once(f"The upstream's reply broke off: {error}{setting}.")
        if self._stream:
            return self._streamed(self._stream, replace(delivery, cut=cut))
        if cut or self._client.has_hung_up():
            delivery = replace(delivery, cut=cut or "client")
        stored = self._held
        for key in self._keys() if delivery.status >= 400 else ():  # an error may quote it
            stored = stored.replace(key.encode(), b"[the API key]")
        with suppress(ValueError):
            if isinstance(whole := decoded(stored), dict):
                parsed = read_reply(request.api, whole) if delivery.status < 300 else ParsedReply()
                return Received(whole, parsed, delivery)
        text = None if cut else stored.decode(errors="replace")
        return Received({}, ParsedReply(), replace(delivery, text=text))

    def _streamed(self, stream: Stream, delivery: Delivery) -> Received:
        stream.close()
        if stream.has_ended and delivery.cut != "client":  # at most its farewell was lost
            delivery = replace(delivery, cut=None, error=stream.error)
        else:
            pieces = tuple(map(len, stream.texts))
            delivery = replace(delivery, cut=delivery.cut or "unfinished", pieces=pieces)
        return Received(stream.whole(), stream.read(), delivery)

    def _receive(self, request: ProgramRequest, response: httpx.Response) -> None:
        chunks = limited(response, self._program.host.config.limits.reply_bytes)
        first = b""
        while not first.strip() and (chunk := next(chunks, None)):  # some send blanks as they wait
            first += chunk
        format = FORMATS.get(request.api) if response.is_success else None
        has_lines = format and format.stream.has_json_lines and request.wants_a_stream
        if not format or not (has_lines or (first.strip() and not starts_a_document(first))):
            self._held = first + b"".join(chunks)
            return
        self._stream = stream = format.stream()
        self._client.begin(response.status_code, self._headers)
        for chunk in chain([first], chunks):
            stream.feed(chunk)
            self._held += chunk
            if not stream.has_ended:
                self._client.send(self._held)
                self._held = b""

    def _request(self, path: str, body: bytes) -> AbstractContextManager[httpx.Response]:
        given = self._client.headers
        for key in self._keys():  # a stand-in such as "anything" is a word in others' text too
            if key not in self._program.host.redactor.secrets and looks_random(key):
                self._program.vault.add_key(key)
        headers = {name: value for name, value in given.items() if name not in _FOR_ONE_HOP}
        headers["accept-encoding"] = "identity"  # so that each piece comes at once
        method, url = self._client.method, self._upstream.address_of(path)
        # Without a timeout: the program has its own, and hangs up.
        return self._pool.request(method, url, headers, body, self.cancel)

    def _keys(self) -> list[str]:
        given = self._client.headers
        keys = (given[name].rpartition(" ")[2] for name in _KEY_HEADERS if name in given)
        return [key for key in keys if len(key) >= MIN_SECRET_CHARS]

    def _unreachable(self, api: str | None, error: Exception) -> Json:
        host = self._program.host
        message = self._program.vault.text(f"Cannot connect to {self._upstream.url} ({error}).")
        host.notice_once(message)
        return error_body(api, message)


def _headers_of(response: httpx.Response) -> list[tuple[str, str]]:
    """The headers that hold for its body as we pass it on, which is decoded."""
    pairs = (
        (name.decode().lower(), value.decode("latin-1")) for name, value in response.headers.raw
    )
    return [pair for pair in pairs if pair[0] not in _FOR_ONE_HOP and pair[0] != "content-encoding"]
