"""Outgoing HTTP: clients with the defaults that we need, and a pool of open connections."""

import ipaddress
import os
import socket
import ssl
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache, lru_cache
from typing import Any
from urllib.parse import urlsplit

import httpx

from agentdb.base.cancel import Cancel

UNREACHABLE = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)  # nothing was sent

_CONNECT_SECONDS = 10
_MOST_IDLE = 256  # for each server
_parsed = lru_cache(httpx.URL)


class TooLargeError(httpx.HTTPError):
    pass


def client_for(url: str, timeout: float | None) -> httpx.Client:
    """It follows no redirect, which would carry a key along, and uses no proxy for loopback."""
    parts = urlsplit(url)
    limits = httpx.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS))
    headers = {"user-agent": "agentdb"}
    if is_loopback(parts.hostname or ""):
        # Loading the certificates takes longer than a local call, and plain http needs none.
        transport = httpx.HTTPTransport(verify=tls_context(is_needed=parts.scheme != "http"))
        return httpx.Client(transport=transport, timeout=limits, headers=headers)
    return httpx.Client(timeout=limits, headers=headers, verify=tls_context(is_needed=True))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def tls_context(*, is_needed: bool) -> ssl.SSLContext:
    return _load_tls(is_needed, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _load_tls(is_needed: bool, *_variables: str | None) -> ssl.SSLContext:
    return httpx.create_ssl_context() if is_needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def limited(response: httpx.Response, max_bytes: int) -> Iterator[bytes]:
    size = 0
    for chunk in response.iter_bytes():
        size += len(chunk)
        if size > max_bytes:
            raise TooLargeError(f"the reply is over the limit of {max_bytes:,} bytes")
        yield chunk


class ConnectionPool:
    """Keeps connections open between requests. Unlike httpx's own, it can cancel one that waits."""

    def __init__(self) -> None:
        self._idle: dict[tuple[object, ...], list[_Connection]] = defaultdict(list)
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().client.close()

    @contextmanager
    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        cancel: Cancel,
        timeout: float | None = None,
    ) -> Iterator[httpx.Response]:
        """Sends only these headers. Raises Cancelled in place of whatever cancelling causes."""
        address = _parsed(url)
        # A forked child needs connections of its own.
        idle = self._idle[os.getpid(), address.scheme, address.netloc, timeout]
        try:
            connection = idle.pop()
        except IndexError:
            connection = _Connection(url, timeout)
        try:
            with (
                cancel.waking(connection.break_off),
                closing(connection.send(method, address, headers, body)) as response,
            ):
                yield response
        except Exception:
            cancel.check()
            raise
        finally:
            if cancel.is_set() or self._is_closed or len(idle) >= _MOST_IDLE:
                connection.client.close()
            else:
                idle.append(connection)


class _Connection:
    """A client that makes one request at a time, so that we know which socket that is on."""

    def __init__(self, url: str, timeout: float | None) -> None:
        try:
            self.client = client_for(url, timeout)
        except (ImportError, ValueError) as error:  # as for SOCKS, without its package
            raise httpx.ProxyError(f"the proxy cannot be used: {error}") from error
        self._extensions = {"trace": self._note_socket, "timeout": self.client.timeout.as_dict()}
        self._socket: socket.socket | None = None
        self._is_broken_off = False

    def send(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes
    ) -> httpx.Response:
        """Not through `client.stream`, whose cookies one run would leave to the next."""
        raw = [
            (name.encode(), value.encode("latin-1", "replace")) for name, value in headers.items()
        ]
        request = httpx.Request(method, url, content=body, headers=raw, extensions=self._extensions)
        return self.client.send(request, stream=True)

    def break_off(self) -> None:
        """Closing the socket would not wake the thread that reads from it."""
        self._is_broken_off = True
        if self._socket:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath any TLS

    def _note_socket(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = info["return_value"].get_extra_info("socket")
            if self._is_broken_off:
                self.break_off()
