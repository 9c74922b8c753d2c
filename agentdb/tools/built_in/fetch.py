"""The `fetch_url` tool."""

import ipaddress
import socket
import time
from typing import TYPE_CHECKING

from agentdb.base.files import decode_text
from agentdb.base.passages import Passage, render
from agentdb.host.settings import FetchSettings
from agentdb.tools.caller import CallingRun, built_in
from agentdb.tools.definition import ToolError, ToolResult

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 5


@built_in(protected=True, readonly=True)
def fetch_url(caller: CallingRun, url: str) -> ToolResult:
    """Get a web page or a text file by its http or https URL, with numbered lines."""
    import httpx

    settings = caller.host.config.fetch
    deadline, target = time.monotonic() + settings.timeout_seconds, httpx.URL(url)
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            response, content = _get(target, settings, deadline)
        except httpx.TimeoutException as error:
            raise ToolError(
                f"No full answer in {settings.timeout_seconds:g} s (fetch.timeoutSeconds)."
            ) from error
        if not response.has_redirect_location:
            return ToolResult(render(Passage(url, 1, _readable(response, content))))
        target = target.join(response.headers["location"])  # and checked like the first
    raise ToolError(f"{url} redirects more than {_MAX_REDIRECTS} times.")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        ip = ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def _get(
    url: "httpx.URL", settings: FetchSettings, deadline: float
) -> tuple["httpx.Response", bytes]:
    import httpx

    from agentdb.base.http import TooLargeError, client_for, limited

    if url.scheme not in ("http", "https") or not url.host:
        raise ToolError(f"Refused: {url} is not an http or https URL.")
    name = url.raw_host.decode()
    addresses = [
        str(info[4][0]) for info in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    ]
    if not (settings.allow_private or all(map(is_public, addresses))):
        raise ToolError(f"Refused: {url.host} is a private address (fetch.allowPrivate).")
    # Connect to the address that was checked: a second look-up could give another.
    pinned = url.copy_with(host=min(addresses, key=lambda address: ":" in address))
    headers = {"host": url.netloc.decode(), "accept-encoding": "identity"}
    with (
        client_for(str(pinned), max(deadline - time.monotonic(), 0.001)) as client,
        client.stream(
            "GET", pinned, headers=headers, extensions={"sni_hostname": name}
        ) as response,
    ):
        content = bytearray()
        try:
            for chunk in limited(response, settings.max_bytes):
                content += chunk
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply trickles")
        except TooLargeError as error:
            raise ToolError(f"Refused: {error} (fetch.maxBytes).") from error
    return response, bytes(content)


def _readable(response: "httpx.Response", content: bytes) -> str:
    if not response.is_success:
        raise ToolError(f"The server answered {response.status_code} {response.reason_phrase}.")
    if response.charset_encoding:
        content = content.decode(response.encoding or "utf-8", "replace").encode()
    if (text := decode_text(content)) is None:
        raise ToolError("The content is binary.")
    if "html" not in response.headers.get("content-type", ""):
        return text
    from agentdb.search.formats.html import html_to_text

    doubts: dict[str, None] = {}
    lines = html_to_text(text, doubts.setdefault)[1].split("\n")
    lines += [f"(The page was read, but {'; '.join(doubts)}.)"] if doubts else []
    return "\n".join(filter(None, lines))
