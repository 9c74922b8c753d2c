"""Read and write the parts of HTTP/1.1 that requests and responses share.

The standard library's parsers alone took a quarter of the time that a call may gain in the relay.
"""

import select
import socket
from collections.abc import Iterable, Iterator
from io import BufferedIOBase

Headers = Iterable[tuple[str, str]]

_LONGEST_LINE, _MOST_HEADERS = 65_536, 200
_READ_BYTES = 1 << 16


class Malformed(Exception):
    pass


class EndedEarly(Exception):
    pass


def read_head(reader: BufferedIOBase) -> tuple[list[str], list[tuple[str, str]]]:
    """The words of the first line, and the headers with their names in lower case."""
    words, headers = _line(reader).split(maxsplit=2), []
    while line := _line(reader):
        name, _, value = line.partition(":")
        headers.append((name.strip().lower(), value.strip()))
        if len(headers) > _MOST_HEADERS:
            raise Malformed("it has too many headers")
    return words, headers


def has_a_length(headers: dict[str, str]) -> bool:
    return "content-length" in headers or _is_chunked(headers)


def read_body(reader: BufferedIOBase, headers: dict[str, str]) -> Iterator[bytes]:
    """Its pieces, as they arrive."""
    if not _is_chunked(headers):
        yield from _read(reader, headers.get("content-length", "0"), 10)
        return
    while (size := _line(reader).partition(";")[0].strip()).strip("0"):
        yield from _read(reader, size, 16)
        _line(reader)
    while _line(reader):  # trailers
        pass


def read_to_the_end(reader: BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: reader.read1(_READ_BYTES), b"")


def head_of(first_line: str, headers: Headers) -> bytes:
    lines = [first_line, *(f"{name}: {value}" for name, value in headers)]
    one_line_each = (line.replace("\r", " ").replace("\n", " ") for line in lines)
    return "\r\n".join([*one_line_each, "", ""]).encode("latin-1", "replace")


def is_readable(connection: socket.socket) -> bool:
    """Also if the other side has closed it."""
    if not hasattr(select, "poll"):  # Windows
        return bool(select.select([connection], [], [], 0)[0])
    poll = select.poll()  # `select` takes no descriptor above 1023
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _is_chunked(headers: dict[str, str]) -> bool:
    return "chunked" in headers.get("transfer-encoding", "").lower()


def _line(reader: BufferedIOBase) -> str:
    line = reader.readline(_LONGEST_LINE)
    if len(line) == _LONGEST_LINE:
        raise Malformed("a line of it is too long")
    if not line.endswith(b"\n"):
        raise EndedEarly("the connection was closed")
    return line.decode("latin-1").rstrip("\r\n")


def _read(reader: BufferedIOBase, digits: str, base: int) -> Iterator[bytes]:
    try:
        left = int(digits, base)
    except ValueError:
        left = -1
    if left < 0:
        raise Malformed("its length is no number")
    while left:
        if not (piece := reader.read1(min(left, _READ_BYTES))):
            raise EndedEarly("the connection was closed")
        left -= len(piece)
        yield piece
