"""Send one request and feed the answer to its wire format, streamed or not."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
from httpx_sse import EventSource

from agentdb.base.http import TooLargeError, limited
from agentdb.base.records import Json
from agentdb.providers.call import Call
from agentdb.providers.connections import Connections
from agentdb.providers.faults import Fault, classify
from agentdb.providers.wire import Wire


class Transport:
    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._connections = Connections()

    def close(self) -> None:
        self._connections.close()

    def exchange(self, wire: Wire, body: Json, call: Call) -> None:
        route = wire.route
        base, mark, query = route.base_url.partition("?")
        url = f"{base.rstrip('/').removesuffix(wire.path)}{wire.path}{mark}{query}"
        headers = {"content-type": "application/json", **wire.headers()}
        if route.vendor.session_header:
            headers[route.vendor.session_header] = call.request.session
        content = msgspec.json.encode(body)
        try:
            with self._connections.post(
                route.base_url,
                route.timeout,
                call.cancel,
                url=url,
                content=content,
                headers=headers,
            ) as response:
                chunks = limited(response, self._max_reply_bytes)
                if not response.is_success:
                    raise _rejection(response, b"".join(chunks))
                wire.accepted = True
                _read(wire, chunks, call)
                if not wire.finished:
                    call.cancel.check()  # a stream that is broken off may seem to just end
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise Fault("unreachable", f"cannot connect to {base} ({error})") from error
        except httpx.InvalidURL as error:
            raise Fault("invalid", f"the address {base} is not valid ({error})") from error
        except TooLargeError as error:
            raise Fault("outage", f"{error} (limits.replyBytes)", may_retry=False) from error
        except httpx.HTTPError as error:
            if wire.finished:
                return  # only what follows the reply was lost
            if isinstance(error, httpx.ReadTimeout):
                wire.accepted = True  # it may be working on the request still
                raise Fault("outage", f"no answer for {route.timeout:g} seconds") from error
            raise Fault("outage", f"the connection broke ({error})") from error


def _rejection(response: httpx.Response, content: bytes) -> Fault:
    if response.is_redirect:
        target = response.headers.get("location")
        return Fault("outage", f"it redirects to {target}; put that in baseUrl", may_retry=False)
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = content.decode(errors="replace").strip() or response.reason_phrase
    return classify(body, response.status_code, response.headers)


def _read(wire: Wire, chunks: Iterator[bytes], call: Call) -> None:
    for data in _events(chunks):
        if data == "[DONE]":
            wire.finished |= wire.path == "/chat/completions"
            continue
        try:
            text = wire.feed(_decode(data))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Fault("outage", f"the reply is cut or malformed: {data}") from error
        while wire.unreported_thoughts:
            call.on_reasoning(wire.unreported_thoughts.pop(0))
        call.on_text(text)


def _decode(data: str) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)  # it takes half of a surrogate pair, as some streams send


def _events(chunks: Iterator[bytes]) -> Iterator[str]:
    """Server-sent events, JSON lines or one JSON value. Servers mislabel them, so look."""
    first = next((chunk for chunk in chunks if chunk.strip()), b"")
    chunks = itertools.chain([first], chunks)
    if first.lstrip()[:1] not in (b"{", b"[", b"<"):
        content = itertools.chain(chunks, [b"\n\n"])  # the last event may lack its blank line
        stream = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=content)
        yield from (event.data for event in EventSource(stream).iter_sse() if event.data.strip())
        return
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        # A line that opens and closes an object is an event; any other is part of a larger value.
        while b"\n" in chunk and (end := pending.find(b"\n")) >= 0:
            line = pending[:end].strip()
            if line and not (line.startswith(b"{") and line.endswith(b"}")):
                break
            del pending[: end + 1]
            if line:
                yield line.decode(errors="replace")
    if pending.strip():
        yield pending.decode(errors="replace")
