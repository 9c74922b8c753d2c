"""HTTP clients with the defaults that every outgoing request of ours needs."""

import ipaddress
from collections.abc import Iterator
from urllib.parse import urlsplit

import httpx


class TooLargeError(httpx.HTTPError):
    pass


def client_for(url: str, timeout: float) -> httpx.Client:
    """It follows no redirect, which would carry a key along, and uses no proxy for loopback."""
    parts = urlsplit(url)
    try:
        loopback = ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        loopback = parts.hostname == "localhost"
    limits = httpx.Timeout(timeout, connect=min(timeout, 10))
    headers = {"user-agent": "agentdb"}
    if loopback:
        # Loading the certificates takes longer than a local call, and plain http needs none.
        transport = httpx.HTTPTransport(verify=parts.scheme != "http")
        return httpx.Client(transport=transport, timeout=limits, headers=headers)
    return httpx.Client(timeout=limits, headers=headers)


def limited(response: httpx.Response, max_bytes: int) -> Iterator[bytes]:
    size = 0
    for chunk in response.iter_bytes():
        size += len(chunk)
        if size > max_bytes:
            raise TooLargeError(f"the reply is over the limit of {max_bytes:,} bytes")
        yield chunk
