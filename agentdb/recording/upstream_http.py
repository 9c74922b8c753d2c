"""Send a request on to an upstream. With httpx, that alone took as long as an SDK's whole call."""

import base64
import http.client
import select
import socket
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from agentdb.base.cancel import Cancel
from agentdb.base.http import is_loopback, tls_context

_CONNECT_SECONDS = 10  # after that, the client has a limit of its own, and hangs up
_READ_BYTES = 1 << 16


class Unreachable(Exception):
    pass


class BrokeOff(Exception):
    pass


class Response:
    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers = [(name.lower(), value) for name, value in response.getheaders()]

    def chunks(self) -> Iterator[bytes]:
        """As they arrive. We ask for no compression, and undo any that comes all the same."""
        is_packed = dict(self.headers).get("content-encoding") in ("gzip", "deflate")
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
        while chunk := self._response.read1(_READ_BYTES):
            if chunk := unpacker.decompress(chunk) if is_packed else chunk:
                yield chunk
        if self._response.length:
            raise BrokeOff("it ended early")


class Connections:
    """They stay open between calls."""

    def __init__(self) -> None:
        self._idle: dict[str, list[http.client.HTTPConnection]] = defaultdict(list)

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
        target = url[url.index(parts.netloc) + len(parts.netloc) :] or "/"
        headers = _login(parts, "authorization") | headers | {"accept-encoding": "identity"}
        if proxy and parts.scheme == "http":
            target = f"http://{parts.netloc.rpartition('@')[2]}{target}"
            headers |= _login(proxy, "proxy-authorization")
        connection = _still_open(idle) or _connected(parts, proxy)
        line, is_reusable = connection.sock, False
        try:
            with cancel.waking(lambda: _break_off(line)):
                connection.request(method, target, body or None, headers)
                with connection.getresponse() as response:
                    yield Response(response)
                    is_reusable = not (response.will_close or response.read(1))
        except (OSError, http.client.HTTPException, zlib.error, BrokeOff) as error:
            cancel.check()
            raise BrokeOff(str(error) or type(error).__name__) from error
        finally:
            if is_reusable and not cancel.is_set():
                idle.append(connection)
            else:
                connection.close()


def _still_open(idle: list[http.client.HTTPConnection]) -> http.client.HTTPConnection | None:
    with suppress(IndexError):
        while True:
            connection, poll = idle.pop(), select.poll()
            poll.register(connection.sock, select.POLLIN)
            if not poll.poll(0):  # else the server has closed it meanwhile
                return connection
            connection.close()
    return None


def _connected(parts: SplitResult, proxy: SplitResult | None) -> http.client.HTTPConnection:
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
    return connection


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
