"""Pass a request to its upstream and the reply back, and commit the call before its end is seen."""

import time
from contextlib import AbstractContextManager
from typing import Literal
from urllib.parse import parse_qs, urlsplit

import httpx
from msgspec.structs import replace

from agentdb.base.cancel import Cancel, Cancelled
from agentdb.base.http import UNREACHABLE, ConnectionPool, TooLargeError, limited
from agentdb.base.records import Json
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import ProgramRequest
from agentdb.recording.client import Client, HungUp
from agentdb.recording.events import may_spell, shortened, without_spelling
from agentdb.recording.program import Program
from agentdb.recording.receiving import Receiver
from agentdb.recording.upstreams import Upstream
from agentdb.recording.writer import Received
from agentdb.redact.redactor import MIN_SECRET_CHARS
from agentdb.redact.values import looks_random
from agentdb.wire.formats import error_body
from agentdb.wire.replies import ParsedReply

UPLOAD_URL = "x-goog-upload-url"  # where Google's SDK is to send a file. It is stored as a path

_NOT_SENT = (*UNREACHABLE, httpx.InvalidURL, httpx.UnsupportedProtocol)
_FOR_ONE_HOP = frozenset(
    (
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("proxy-authorization", "proxy-connection", "host", "content-length", "accept-encoding"),
    )
)
_STORED_HEADERS = (
    *("x-should-retry", "retry-after", "retry-after-ms", "location"),
    *(UPLOAD_URL, "x-goog-upload-status"),
)
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_WITH_USAGE = b',"stream_options":{"include_usage":true}}'


class Forwarding:
    """Passes one request to the upstream, and records its reply."""

    def __init__(
        self,
        program: Program,
        pool: ConnectionPool,
        client: Client,
        upstream: Upstream,
        request: ProgramRequest,
    ) -> None:
        self.cancel = Cancel()
        self._program = program
        self._pool = pool
        self._client = client
        self._upstream = upstream
        self._request = request
        self._receiver = Receiver(client, request)
        self._headers: list[tuple[str, str]] = []

    def record(self, path: str, body: bytes, mount_url: str) -> None:
        """`mount_url` is the address that the program has for this upstream."""
        since, receiver = time.perf_counter(), self._receiver
        with self._program.paying_for(self._upstream, self._request):
            received = self._as_stored(self._with_usage(path, body) or self._exchange(path, body))
            self._program.add_exchange(self._upstream, self._request, received, since)
        delivery = received.delivery
        if delivery.cut in ("client", "upstream"):
            self._client.drop()
        elif receiver.stream:
            self._client.send(receiver.held, is_last=True)
        elif self._headers or receiver.held:
            headers = [(n, mount_url + v if n == UPLOAD_URL else v) for n, v in self._headers]
            self._client.respond(delivery.status, headers, receiver.held)
        else:
            self._client.respond_with_json(delivery.status, received.body)

    def _with_usage(self, path: str, body: bytes) -> Received | None:
        """Ask for a stream's usage in the program's place. None if it is to go as it is."""
        assert self._program.live is not None
        if not self._program.live.accounts.lacks_usage(self._upstream, self._request):
            return None
        self._receiver.added_usage = True
        received = self._exchange(path, body.rstrip()[:-1] + _WITH_USAGE)
        if (
            received.delivery.status not in (400, 422)
            or b"stream_options" not in self._receiver.held
        ):
            return received
        self._receiver.added_usage, self._receiver.held, self._headers = False, b"", []
        return None

    def _exchange(self, path: str, body: bytes) -> Received:
        delivery, receiver = Delivery(), self._receiver
        cut: Literal["client", "upstream"] | None = None
        try:
            with self._send(path, body) as response:
                self._headers = _headers_of(response, self._upstream)
                kept = {name: value for name, value in self._headers if name in _STORED_HEADERS}
                delivery = Delivery(response.status_code, kept)
                chunks = limited(response, self._program.host.config.limits.reply_bytes)
                receiver.receive(response, chunks, self._headers)
                self.cancel.check()  # a reply that we broke off may seem to just end
        except _NOT_SENT as error:
            return Received(self._unreachable(error), ParsedReply(), Delivery(502))
        except (Cancelled, HungUp):
            cut = "client"
        except httpx.HTTPError as error:
            cut = "upstream"
            setting = " (limits.replyBytes)" if isinstance(error, TooLargeError) else ""
            self._program.host.notice_once(f"The upstream's reply broke off: {error}{setting}.")
        if receiver.stream:
            return receiver.streamed(receiver.stream, replace(delivery, cut=cut))
        if cut or self._client.has_hung_up():
            delivery = replace(delivery, cut=cut or "client")
        stored = receiver.held
        for key in self._keys() if delivery.status >= 400 else ():  # an error may quote it
            stored = stored.replace(key.encode(), b"[the API key]")
        return receiver.whole(stored, delivery)

    def _as_stored(self, received: Received) -> Received:
        body, parsed, delivery = received
        events = delivery.events
        said = [body, *(event.data for event in events)]
        if may_spell(said) and self._program.vault.value(said) != said:
            body = without_spelling(body)
            events = tuple(replace(event, data=without_spelling(event.data)) for event in events)
        return Received(body, parsed, replace(delivery, events=events and shortened(events, body)))

    def _send(self, path: str, body: bytes) -> AbstractContextManager[httpx.Response]:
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
        keys = [given[name].rpartition(" ")[2] for name in _KEY_HEADERS if name in given]
        keys += parse_qs(urlsplit(self._client.path).query).get("key", ())
        return [key for key in keys if len(key) >= MIN_SECRET_CHARS]

    def _unreachable(self, error: Exception) -> Json:
        host = self._program.host
        message = self._program.vault.text(f"Cannot connect to {self._upstream.url} ({error}).")
        host.notice_once(message)
        return error_body(self._request.api, message)


def _headers_of(response: httpx.Response, upstream: Upstream) -> list[tuple[str, str]]:
    """The headers that hold for its body as we pass it on, which is decoded."""
    pairs = (
        (name.decode().lower(), value.decode("latin-1")) for name, value in response.headers.raw
    )
    return [
        (name, upstream.path_in(value) if name == UPLOAD_URL else value)
        for name, value in pairs
        if name not in _FOR_ONE_HOP and name != "content-encoding"
    ]
