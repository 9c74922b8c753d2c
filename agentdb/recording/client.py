"""The program's end of the relay: read HTTP requests from one connection, and answer them."""

import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus

import h11
import msgspec

from agentdb.base.records import Json

Headers = Iterable[tuple[str, str]]

_NO_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_READ_BYTES = 1 << 16
_LARGEST_HEAD = 1 << 20


class BadRequest(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HungUp(Exception):
    pass


class Client:
    """One connection of the program. Its attributes are those of the request under way."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._http = h11.Connection(h11.SERVER, _LARGEST_HEAD)
        self.method = self.path = ""
        self.headers: dict[str, str] = {}  # with names in lower case

    @property
    def response_has_begun(self) -> bool:
        return self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE)

    def prepare_for_another(self) -> bool:
        """Returns whether the connection can take another request."""
        if not (self._http.our_state is h11.DONE and self._http.their_state is h11.DONE):
            return False
        self._http.start_next_cycle()
        self.method = ""
        return True

    def read_head(self) -> None:
        request = self._next_event()
        if not isinstance(request, h11.Request):
            raise HungUp
        self.method, self.path, self.headers = request.method.decode(), request.target.decode(), {}
        if request.http_version != b"1.1":  # without chunks, a cut stream would seem complete
            raise BadRequest(400, "The relay speaks only HTTP/1.1.")
        for raw_name, raw_value in request.headers:
            name, value = raw_name.decode(), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value

    def read_body(self, most: int) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[], reason="Continue"))
        body, size = [], 0
        # All is read, or the client would see a broken pipe and not the reason.
        while isinstance(event := self._next_event(), h11.Data):
            if (size := size + len(event.data)) <= most:
                body.append(event.data)
        if size > most:
            raise BadRequest(
                413, f"The request is over the limit of {most:,} bytes (limits.requestBytes)."
            )
        return b"".join(body)

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        head = _head(status, [*headers, ("content-length", str(len(body)))])
        data = [h11.Data(body)] if body and self.method != "HEAD" else []
        self._write(head, *data, h11.EndOfMessage())

    def respond_with_json(self, status: int, body: Json, headers: Headers = ()) -> None:
        headers = [*headers, ("content-type", "application/json")]
        self.respond(status, headers, msgspec.json.encode(body))

    def begin(self, status: int, headers: Headers) -> None:
        """Start a response whose body follows in pieces, by `send`."""
        self._write(_head(status, headers))

    def send(self, data: bytes, *, is_last: bool = False) -> None:
        events: list[h11.Event] = [h11.Data(data)] if data else []
        if is_last:
            events.append(h11.EndOfMessage())
        self._write(*events)

    def drop(self) -> None:
        """Hang up, so that the program sees that its reply is not complete."""
        self._http.send_failed()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def has_hung_up(self) -> bool:
        """Any thread may ask."""
        try:
            if not _NO_WAIT and not select.select([self._socket], [], [], 0)[0]:  # Windows
                return False
            return not self._socket.recv(1, socket.MSG_PEEK | _NO_WAIT)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            return True

    def _next_event(self) -> object:
        has_closed = False
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                data = self._socket.recv(_READ_BYTES)
                has_closed = not data
                self._http.receive_data(data)
        except h11.RemoteProtocolError as error:
            if has_closed:
                raise HungUp from error
            raise BadRequest(400, f"The request cannot be read: {error}.") from None
        return event

    def _write(self, *events: h11.Event) -> None:
        try:
            self._socket.sendall(b"".join(self._http.send(event) or b"" for event in events))
        except OSError as error:
            raise HungUp from error


def _head(status: int, headers: Headers) -> h11.Response:
    raw = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers]
    return h11.Response(status_code=status, headers=raw, reason=_PHRASES.get(status, "Unknown"))
