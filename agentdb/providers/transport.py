"""Post one request to a provider, and feed the answer to the stream that assembles it."""

from collections.abc import Callable

import httpx
import msgspec

from agentdb.base.cancel import Cancel
from agentdb.base.http import UNREACHABLE, ConnectionPool, TooLargeError, limited
from agentdb.base.records import Json
from agentdb.providers.vendors import Route
from agentdb.wire.faults import Fault, classify
from agentdb.wire.formats import FORMATS
from agentdb.wire.streams import Delta, decoded

_HEADERS = {
    "user-agent": "agentdb",
    "accept": "*/*",
    "accept-encoding": "gzip, deflate",
    "content-type": "application/json",
}


class Incoming:
    """What has come back for one request. The caller keeps it, to account for a failure too."""

    def __init__(self, route: Route) -> None:
        self.stream = FORMATS[route.format].stream()
        self.was_accepted = False  # the server took the request, so it may bill for it


class Transport:
    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._pool = ConnectionPool()

    def close(self) -> None:
        self._pool.close()

    def post(
        self,
        route: Route,
        body: Json,
        incoming: Incoming,
        on_deltas: Callable[[list[Delta]], None],
        cancel: Cancel,
        session: str = "",
    ) -> None:
        """Raises a Fault if HTTP fails. What is wrong with the reply itself is for its reader."""
        path, stream = FORMATS[route.format].builder.path, incoming.stream
        base, mark, query = route.base_url.partition("?")
        url = f"{base.rstrip('/').removesuffix(path)}{path}{mark}{query}"
        headers = _HEADERS | headers_for(route)
        if route.vendor.session_header:
            headers[route.vendor.session_header] = session
        content = msgspec.json.encode(body)
        try:
            with self._pool.request(
                "POST", url, headers, content, cancel, route.timeout
            ) as response:
                chunks = limited(response, self._max_reply_bytes)
                if not response.is_success:
                    raise _rejection(response, b"".join(chunks))
                incoming.was_accepted = True
                for chunk in chunks:
                    on_deltas(stream.feed(chunk))
                    if stream.error or stream.unreadable:
                        return
                if not stream.has_ended:
                    cancel.check()  # a stream that is broken off may seem to just end
                on_deltas(stream.close())
        except UNREACHABLE as error:
            raise Fault("unreachable", f"cannot connect to {base} ({error})") from error
        except httpx.InvalidURL as error:
            raise Fault("invalid", f"the address {base} is not valid ({error})") from error
        except TooLargeError as error:
            raise Fault("outage", f"{error} (limits.replyBytes)", may_retry=False) from error
        except httpx.HTTPError as error:
            if stream.has_ended:
                return  # only what follows the reply was lost
            if isinstance(error, httpx.ReadTimeout):
                incoming.was_accepted = True  # it may be working on the request still
                raise Fault("outage", f"no answer for {route.timeout:g} seconds") from error
            raise Fault("outage", f"the connection broke ({error})") from error


def headers_for(route: Route) -> dict[str, str]:
    """The key, and whatever else the route's format requires."""
    headers = FORMATS[route.format].builder.headers(route.key)
    if route.vendor.key_header and headers.pop("authorization", None):
        headers[route.vendor.key_header] = str(route.key)
    return headers


def _rejection(response: httpx.Response, content: bytes) -> Fault:
    if response.is_redirect:
        target = response.headers.get("location")
        return Fault("outage", f"it redirects to {target}; put that in baseUrl", may_retry=False)
    try:
        body = decoded(content)
    except ValueError:
        body = content.decode(errors="replace").strip() or response.reason_phrase
    return classify(body, response.status_code, response.headers)
