"""Connections to providers, kept open between calls and runs. Another thread can break one off."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any

import httpx

from agentdb.base.cancel import Cancel
from agentdb.base.http import client_for

_MOST_IDLE = 256  # for each address
_parsed = lru_cache(httpx.URL)


class _Connection:
    """A client that makes one request at a time, so that we know which socket that is on."""

    def __init__(self, base_url: str, timeout: float) -> None:
        self.client = client_for(base_url, timeout)
        self._headers = dict(self.client.headers)
        self._socket: socket.socket | None = None
        self._is_broken_off = False

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = info["return_value"].get_extra_info("socket")
            if self._is_broken_off:
                self.break_off()

    def post(self, url: str, content: bytes, headers: dict[str, str]) -> httpx.Response:
        """Not through `client.stream`, whose cookies one run would leave to the next."""
        request = httpx.Request(
            "POST",
            _parsed(url),
            content=content,
            headers=self._headers | headers,
            extensions={"trace": self._trace, "timeout": self.client.timeout.as_dict()},
        )
        return self.client.send(request, stream=True)

    def break_off(self) -> None:
        """Closing the socket would not wake the thread that reads from it."""
        self._is_broken_off = True
        if self._socket:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath any TLS


class Connections:
    def __init__(self) -> None:
        self._idle: dict[tuple[int, str, float], list[_Connection]] = defaultdict(list)
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().client.close()

    @contextmanager
    def post(
        self, base_url: str, timeout: float, cancel: Cancel, **request: Any
    ) -> Iterator[httpx.Response]:
        """Raises Cancelled in place of whatever breaking it off causes."""
        idle = self._idle[os.getpid(), base_url, timeout]  # a forked child needs its own
        try:
            connection = idle.pop()
        except IndexError:
            connection = _Connection(base_url, timeout)
        try:
            with (
                cancel.waking(connection.break_off),
                closing(connection.post(**request)) as response,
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
