"""The program's end of the relay: read one HTTP request from it, and write the response."""

import socket
from contextlib import suppress
from http import HTTPStatus
from io import BufferedIOBase

import msgspec

from agentdb.base.records import Json
from agentdb.recording import http_lines
from agentdb.recording.http_lines import Headers

_NO_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class BadRequest(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HungUp(Exception):
    pass


class Client:
    """One request."""

    def __init__(self, connection: socket.socket, reader: BufferedIOBase) -> None:
        self._connection = connection
        self._reader = reader
        self.method = self.path = ""
        self.headers: dict[str, str] = {}  # with names in lower case
        self.has_begun = False  # the response has
        self.is_done = False  # the connection can take no further request

    def read_head(self) -> None:
        words, headers = http_lines.read_head(self._reader)
        if words[2:] != ["HTTP/1.1"]:
            raise BadRequest(400, "The relay speaks only HTTP/1.1.")
        self.method, self.path, _ = words
        for name, value in headers:
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        self.is_done = self.headers.get("connection", "").lower() == "close"

    def read_body(self, most: int) -> bytes:
        if self.headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, size = [], 0
        # All is read, or the client would see a broken pipe and not the reason.
        for piece in http_lines.read_body(self._reader, self.headers):
            if (size := size + len(piece)) <= most:
                body.append(piece)
        if size > most:
            raise BadRequest(
                413, f"The request is over the limit of {most:,} bytes (limits.requestBytes)."
            )
        return b"".join(body)

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        head = _head(status, [*headers, ("content-length", str(len(body)))])
        self.has_begun = True
        self._write(head if self.method == "HEAD" else head + body)

    def respond_with_json(self, status: int, body: Json, headers: Headers = ()) -> None:
        headers = [*headers, ("content-type", "application/json")]
        self.respond(status, headers, msgspec.json.encode(body))

    def begin(self, status: int, headers: Headers) -> None:
        self.has_begun = True
        self._write(_head(status, [*headers, ("transfer-encoding", "chunked")]))

    def send(self, data: bytes, *, is_last: bool = False) -> None:
        chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        self._write(chunk + b"0\r\n\r\n" * is_last)

    def drop(self) -> None:
        self.is_done = True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def has_hung_up(self) -> bool:
        try:
            is_readable = http_lines.is_readable(self._connection)
            return is_readable and not self._connection.recv(1, socket.MSG_PEEK | _NO_WAIT)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            return True

    def _write(self, data: bytes) -> None:
        try:
            self._connection.sendall(data)
        except OSError as error:
            raise HungUp from error


def _head(status: int, headers: Headers) -> bytes:
    return http_lines.head_of(f"HTTP/1.1 {status} {_PHRASES.get(status, 'Unknown')}", headers)
