import socket
from urllib.parse import urlsplit

import pytest

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nUser-Agent: agentdb\r\nContent-Length: 900\r\n\r\n"


@pytest.mark.parametrize("body", [b"", b'{"model'])
def test_a_request_that_a_kill_cuts_short_is_neither_seen_nor_refused(body, server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as client:
        client.sendall(HEAD + body)
        client.shutdown(socket.SHUT_WR)
        assert client.recv(1) == b""
    assert server.seen == server.refused == []
