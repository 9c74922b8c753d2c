"""The program's end of the relay: read one HTTP request from it, and write the response."""

import select
import socket
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from io import BufferedIOBase

import msgspec

from agentdb.base.records import Json

Headers = Iterable[tuple[str, str]]

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_LONGEST_LINE, _MOST_HEADERS = 65_536, 200


class BadRequest(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HungUp(Exception):
    pass


class Client:
    """One request. Not http.server's parser, which takes a fifth of a whole call's time."""

    def __init__(self, connection: socket.socket, reader: BufferedIOBase) -> None:
        self._connection = connection
        self._reader = reader
        self.method = self.path = ""
        self.headers: dict[str, str] = {}  # with names in lower case
        self.has_begun = False  # the response has
        self.is_done = False  # the connection can take no further request

    def read_head(self) -> None:
        words = self._line().split()
        if len(words) != 3 or words[2] != "HTTP/1.1":
            raise BadRequest(400, "The relay speaks only HTTP/1.1.")
        self.method, self.path, _ = words
        for _ in range(_MOST_HEADERS):
            if not (line := self._line()):
                self.is_done = self.headers.get("connection", "").lower() == "close"
                return
            name, _, value = line.partition(":")
            earlier = self.headers.get(name := name.strip().lower())
            self.headers[name] = f"{earlier}, {value.strip()}" if earlier else value.strip()
        raise BadRequest(431, "The request has too many headers.")

    def read_body(self, most: int) -> bytes:
        if self.headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self._read(self.headers.get("content-length", "0"), 10, most, most)
        body = bytearray()
        while chunk := self._read(self._line().partition(";")[0], 16, most - len(body), most):
            body += chunk
            self._line()
        while self._line():  # trailers
            pass
        return bytes(body)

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
        poll = select.poll()
        try:
            poll.register(self._connection, select.POLLIN)
            flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
            return bool(poll.poll(0)) and not self._connection.recv(1, flags)
        except BlockingIOError:
            return False
        except (OSError, ValueError):
            return True

    def _line(self) -> str:
        line = self._reader.readline(_LONGEST_LINE)
        if len(line) == _LONGEST_LINE:
            raise BadRequest(431, "A line of the request is too long.")
        if not line.endswith(b"\n"):
            raise HungUp
        return line.decode("latin-1").rstrip("\r\n")

    def _read(self, digits: str, base: int, room: int, most: int) -> bytes:
        try:
            size = int(digits, base)
        except ValueError:
            size = -1
        if size < 0:
            raise BadRequest(400, "The length of the request is no number.")
        if size > room:
            self._discard(size)  # or the client would see a broken pipe, and not the reason
            raise BadRequest(
                413, f"The request is over the limit of {most:,} bytes (limits.requestBytes)."
            )
        if len(data := self._reader.read(size)) < size:
            raise HungUp
        return data

    def _discard(self, size: int) -> None:
        self._connection.settimeout(1)
        with suppress(OSError):
            while size > 0 and (data := self._reader.read(min(size, 1 << 20))):
                size -= len(data)

    def _write(self, data: bytes) -> None:
        try:
            self._connection.sendall(data)
        except OSError as error:
            raise HungUp from error


def _head(status: int, headers: Headers) -> bytes:
    lines = [f"HTTP/1.1 {status} {_PHRASES.get(status, 'Unknown')}"]
    lines += (" ".join(f"{name}: {value}".splitlines()) for name, value in headers)
    return "\r\n".join([*lines, "", ""]).encode("latin-1", "replace")
