"""Send a request on to an upstream. With httpx, that alone took as long as an SDK's whole call."""

import base64
import http.client
import socket
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BufferedReader
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from agentdb.base.cancel import Cancel
from agentdb.base.http import is_loopback, tls_context
from agentdb.recording import http_lines
from agentdb.recording.http_lines import EndedEarly, Malformed, is_readable

_CONNECT_SECONDS = 10  # after that, the client has a limit of its own, and hangs up


class Unreachable(Exception):
    pass


class BrokeOff(Exception):
    pass


class _Line(NamedTuple):
    socket: socket.socket
    reader: BufferedReader

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Response:
    def __init__(self, reader: BufferedReader, method: str) -> None:
        self.status = 100
        while self.status < 200:
            words, self.headers = http_lines.read_head(reader)
            if not (len(words) > 1 and words[0].startswith("HTTP/") and words[1].isdecimal()):
                raise Malformed("it is not HTTP")
            self.status = int(words[1])
        self._named = named = dict(self.headers)
        self.has_body = method != "HEAD" and self.status not in (204, 304)
        self._is_kept_open = words[0] == "HTTP/1.1" and named.get("connection") != "close"
        self._pieces = http_lines.read_body(reader, named if self.has_body else {})
        if self.has_body and not http_lines.has_a_length(named):
            self._pieces, self._is_kept_open = http_lines.read_to_the_end(reader), False

    def chunks(self) -> Iterator[bytes]:
        """As they arrive. We ask for no compression, and undo any that comes all the same."""
        if self._named.get("content-encoding") not in ("gzip", "deflate"):
            return self._pieces
        return filter(None, map(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress, self._pieces))

    def leaves_line_free(self) -> bool:
        return self._is_kept_open and next(self._pieces, None) is None


class Connections:
    """They stay open between calls."""

    def __init__(self) -> None:
        self._idle: dict[str, list[_Line]] = defaultdict(list)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    @contextmanager
    def request(
        self, method: str, url: str, headers: dict[str, str], body: bytes, cancel: Cancel
    ) -> Iterator[Response]:
        """Raises Cancelled in place of whatever breaking it off causes."""
        parts = urlsplit(url)
        idle, proxy = (
            self._idle[parts.scheme + parts.netloc],
            _proxy_for(parts.scheme, parts.netloc),
        )
        host = parts.netloc.rpartition("@")[2]
        target = url[url.index(parts.netloc) + len(parts.netloc) :] or "/"
        own = {"host": host, "accept-encoding": "identity"} | _login(parts, "authorization")
        if body or method not in ("GET", "HEAD"):
            own["content-length"] = str(len(body))
        if proxy and parts.scheme == "http":
            target, own = f"http://{host}{target}", own | _login(proxy, "proxy-authorization")
        head = http_lines.head_of(f"{method} {target} HTTP/1.1", (own | headers).items())
        line, is_free = _still_open(idle) or _connected(parts, proxy), False
        try:
            with cancel.waking(lambda: _break_off(line.socket)):
                line.socket.sendall(head + body)
                yield (response := Response(line.reader, method))
                is_free = response.leaves_line_free()
        except (OSError, Malformed, EndedEarly, zlib.error) as error:
            cancel.check()
            raise BrokeOff(str(error)) from error
        finally:
            if is_free and not cancel.is_set():
                idle.append(line)
            else:
                line.close()


def _still_open(idle: list[_Line]) -> _Line | None:
    with suppress(IndexError):
        while is_readable((line := idle.pop()).socket):  # the server has closed it meanwhile
            line.close()
        return line
    return None


def _connected(parts: SplitResult, proxy: SplitResult | None) -> _Line:
    first = proxy or parts
    if proxy and proxy.scheme != "http":
        raise Unreachable(f"a {proxy.scheme} proxy is not supported")
    host, port = str(first.hostname), first.port or (80 if first.scheme == "http" else 443)
    connection = http.client.HTTPConnection(host, port, _CONNECT_SECONDS)
    if parts.scheme == "https":
        context = tls_context(is_needed=True)
        connection = http.client.HTTPSConnection(
            host, port, timeout=_CONNECT_SECONDS, context=context
        )
        if proxy:
            login = _login(proxy, "proxy-authorization")
            connection.set_tunnel(str(parts.hostname), parts.port or 443, login)
    try:
        connection.connect()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise Unreachable(str(error)) from error
    connection.sock.settimeout(None)
    return _Line(connection.sock, connection.sock.makefile("rb"))


@lru_cache
def _proxy_for(scheme: str, netloc: str) -> SplitResult | None:
    host, proxies = str(urlsplit(f"//{netloc}").hostname), getproxies()
    url = proxies.get(scheme) or proxies.get("all")
    if not url or is_loopback(host) or proxy_bypass(host):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


def _login(parts: SplitResult, header: str) -> dict[str, str]:
    if parts.username is None:
        return {}
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _break_off(line: socket.socket) -> None:
    """Closing the socket would not wake the thread that reads from it."""
    with suppress(OSError):
        socket.socket.shutdown(line, socket.SHUT_RDWR)  # beneath any TLS
