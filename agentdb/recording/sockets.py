"""Keep a replay in this process from the network, in a way that can be lifted again."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from agentdb.errors import MismatchError
from agentdb.recording.program import Program
from agentdb.recording.recorder import Recording

_INTERNET = (socket.AF_INET, socket.AF_INET6)


@contextmanager
def only_reaching(program: Program, recording: Recording, ports: Iterable[int]) -> Iterator[None]:
    """The relay, those ports, and the servers that are started inside the block."""
    allowed, listen = {urlsplit(recording.openai_base_url).port, *ports}, socket.socket.listen

    def listening(server: socket.socket, *backlog: int) -> None:
        listen(server, *backlog)
        allowed.update([server.getsockname()[1]] if server.family in _INTERNET else [])

    def guarded(connect: Callable[..., Any]) -> Callable[..., Any]:
        def connecting(client: socket.socket, address: Any) -> Any:
            if client.family in _INTERNET and address[1] not in allowed:
                why = (
                    f"A replay may not reach port {address[1]} of {address[0]}. To allow that, "
                    f"add @pytest.mark.agentdb(allow_ports=[{address[1]}])."
                )
                raise PermissionError(program.stop(MismatchError(why)))
            return connect(client, address)

        return connecting

    connects = {name: guarded(getattr(socket.socket, name)) for name in ("connect", "connect_ex")}
    with patch.multiple(socket.socket, listen=listening, **connects):  # type: ignore[call-overload]
        yield
