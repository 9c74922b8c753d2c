"""HTTP clients with the defaults that every outgoing request of ours needs."""

import ipaddress
import os
import ssl
from collections.abc import Iterator
from functools import cache
from urllib.parse import urlsplit

import httpx


class TooLargeError(httpx.HTTPError):
    pass


def client_for(url: str, timeout: float) -> httpx.Client:
    """It follows no redirect, which would carry a key along, and uses no proxy for loopback."""
    parts = urlsplit(url)
    limits = httpx.Timeout(timeout, connect=min(timeout, 10))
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
